"""`LLM`, the SDK's entry point."""

import contextlib
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self, cast, overload

from tailrace._batch import BatchError, run_rows, stream_rows
from tailrace._config import KvCacheConfig, LoraConfig, worker_config
from tailrace._connection.launch import connect_channel, launch
from tailrace._connection.proxy import Proxy
from tailrace._info import WorkerInfo, describe_worker
from tailrace._inputs import Conversation, Messages, Options, Prompt, build_request, split_inputs, with_conversations
from tailrace._params import DisaggregatedParams, LoRARequest, PostprocParams, SamplingParams
from tailrace._results import RequestOutput
from tailrace._telemetry.monitor import LogReader
from tailrace_rpc.auth.keys import Key, StrPath, load_key
from tailrace_rpc.datapath.ledger import RequestState
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.telemetry_pb2 import Cursor

# One value for all inputs, or a sequence with one for each input.
EachParams = SamplingParams | Sequence[SamplingParams | None] | None
EachPostproc = PostprocParams | Sequence[PostprocParams | None] | None
EachLora = LoRARequest | Sequence[LoRARequest | None] | None
EachDisaggregated = DisaggregatedParams | Sequence[DisaggregatedParams | None] | None
EachSalt = str | Sequence[str | None] | None


class LLM(LogReader):
    """Runs a model in a worker process. Many threads and event loops may share one `LLM`.

        with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
            print(llm.generate("Hello,", SamplingParams(max_tokens=16)).outputs[0].text)

    `model` is a Hugging Face name or a folder. The constructor starts the worker, and returns once the model has
    loaded, or raises `LoadError`. To use a worker that is running already, call `LLM.connect`.

    The `tailrace.v1.WorkerConfig` message documents the options, and the default that None stands for. `key_file`
    names a key with which other programs can reach this worker; without it, the key is fresh and private.

    The worker ends at `shutdown()`, at the end of a `with` block, or when this process ends for any reason.
    """

    def __init__(
        self,
        model: StrPath,
        tokenizer: Any = None,
        skip_tokenizer_init: bool = False,
        trust_remote_code: bool = False,
        tensor_parallel_size: int = 1,
        dtype: Any = "auto",
        revision: str | None = None,
        *,
        max_batch_size: int | None = None,
        max_num_tokens: int | None = None,
        max_seq_len: int | None = None,
        max_input_len: int | None = None,
        kv_cache_config: KvCacheConfig | Mapping[str, Any] | None = None,
        enable_chunked_prefill: bool = True,
        enable_iter_perf_stats: bool = True,
        enable_iter_req_stats: bool = False,
        iter_stats_max_iterations: int | None = None,
        num_postprocess_workers: int = 0,
        postprocess_tokenizer_dir: StrPath | None = None,
        enable_lora: bool = True,
        lora_config: LoraConfig | Mapping[str, Any] | None = None,
        backend: str = "pytorch",
        device: Any = "auto",
        kernels: str = "auto",
        engine: str | None = None,
        key_file: StrPath | None = None,
        post_processors: Mapping[str, str | Callable[..., Any]] | None = None,
        trace: StrPath | None = None,
        max_queued_requests: int | None = None,
        max_queued_outputs: int | None = None,
        max_queued_tokens: int | None = None,
        max_total_queued_requests: int | None = None,
        max_total_queued_outputs: int | None = None,
        max_total_queued_tokens: int | None = None,
        max_logits_bytes: int | None = None,
        max_unread_bytes: int | None = None,
        stall_timeout: float | None = None,
        kv_events_endpoint: str | None = None,
        kv_events_replay_endpoint: str | None = None,
        kv_events_topic: str | None = None,
        transfer_backend: str = "torch",
        transfer_host: str | None = None,
        transfer_timeout: float | None = None,
        transfer_tls_ca: StrPath | None = None,
        lease_timeout: float | None = None,
    ) -> None:
        arguments = dict(locals())  # This must come first, while the arguments are the only locals.
        if backend != "pytorch":
            raise ValueError(f"backend={backend!r} is not supported; it can only be 'pytorch'")
        key = Key.generate() if key_file is None else load_key(key_file)
        with contextlib.ExitStack() as stack:
            if hasattr(tokenizer, "save_pretrained"):  # A tokenizer object reaches the worker as files.
                arguments["tokenizer"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-"))
                tokenizer.save_pretrained(arguments["tokenizer"])
                self.__dict__["tokenizer"] = tokenizer  # Fills the cached property.
            child, channel = launch(worker_config(arguments), key)
        proxy = Proxy(channel, child, "zmq")
        self._init_from_proxy(proxy, Cursor(instance_id=proxy.info.instance_id), trust_remote_code)

    @classmethod
    def connect(
        cls,
        address: str,
        *,
        key_file: StrPath | None = None,
        transport: Literal["auto", "zmq", "grpc"] = "auto",
        tls: bool | StrPath = False,
        wait: float = 0,
    ) -> Self:
        """Attaches to a running worker, such as `tailrace serve`. `shutdown()` then only detaches.

        Args:
            address: The worker's HOST:PORT.
            key_file: A key with the generate scope. By default $TAILRACE_KEY_FILE, or else the user's own key.
            transport: How results come. "auto" is zmq and shared memory on the worker's host, and gRPC elsewhere.
                `info.transport` says which was chosen.
            tls: True to trust the system's certificate authorities, or a file of certificates to trust.
            wait: How many seconds the worker has to come up and load its model.
        """
        if transport not in ("auto", "zmq", "grpc"):
            raise ValueError(f"transport must be auto, zmq or grpc, not {transport!r}")
        key = load_key(key_file)
        key.derive(["generate"])  # Raises KeyFileError if the key lacks that scope.
        llm = cls.__new__(cls)
        proxy = Proxy(connect_channel(address, key, tls, wait), None, transport)
        llm._init_from_proxy(proxy, Cursor(), trust_remote_code=False)
        return llm

    def _init_from_proxy(self, proxy: Proxy, start: Cursor, trust_remote_code: bool) -> None:
        self._proxy = proxy
        self._trust_remote_code = trust_remote_code
        LogReader.__init__(self, proxy.channel, start, proxy.ledger.check_alive, proxy.raise_call_error)
        weakref.finalize(self, setattr, proxy, "llm_was_collected", True).atexit = False

    @property
    def info(self) -> WorkerInfo:
        """The worker's address, process ids, model, device and limits."""
        return describe_worker(self._proxy.info, self._proxy.transport.name, self._proxy.pids)

    @cached_property
    def tokenizer(self) -> Any:
        """The worker's transformers tokenizer, loaded into this process on first use. None if the worker has none."""
        info = self._proxy.info
        if not info.tokenizer:
            return None
        from transformers import AutoTokenizer

        revision = info.revision if info.revision and info.tokenizer == info.model else None
        return AutoTokenizer.from_pretrained(
            info.tokenizer, revision=revision, trust_remote_code=self._trust_remote_code
        )

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        inputs: Prompt,
        sampling_params: EachParams = None,
        use_tqdm: bool = True,
        lora_request: EachLora = None,
        disaggregated_params: EachDisaggregated = None,
        cache_salt: EachSalt = None,
        postproc_params: EachPostproc = None,
    ) -> RequestOutput: ...

    @overload
    def generate(
        self,
        inputs: Sequence[Prompt],
        sampling_params: EachParams = None,
        use_tqdm: bool = True,
        lora_request: EachLora = None,
        disaggregated_params: EachDisaggregated = None,
        cache_salt: EachSalt = None,
        postproc_params: EachPostproc = None,
    ) -> list[RequestOutput]: ...

    def generate(
        self,
        inputs: Prompt | Sequence[Prompt],
        sampling_params: EachParams = None,
        use_tqdm: bool = True,
        lora_request: EachLora = None,
        disaggregated_params: EachDisaggregated = None,
        cache_salt: EachSalt = None,
        postproc_params: EachPostproc = None,
    ) -> RequestOutput | list[RequestOutput]:
        """Runs one prompt, or a list of them, and waits. Returns a `RequestOutput`, or a list of them in order.

        A prompt is a string, a list of token ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`. With a list of
        prompts, `use_tqdm` shows a progress bar, and each other argument may be a list with an entry for each
        prompt. Only requests with the same `cache_salt` share cached KV blocks. Ctrl-C aborts the requests.

        A single prompt that fails raises `RequestError`. If some prompts of a list fail, the others still finish,
        and `BatchError` carries their results.
        """
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params)
        rows, single = split_inputs(inputs)
        return self._run(rows, single, options, use_tqdm)

    def generate_iter(
        self,
        inputs: Iterable[Prompt | Messages],
        sampling_params: SamplingParams | Iterable[SamplingParams | None] | None = None,
        *,
        ordered: bool = True,
        max_in_flight: int | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | Iterable[LoRARequest | None] | None = None,
        disaggregated_params: DisaggregatedParams | Iterable[DisaggregatedParams | None] | None = None,
        cache_salt: str | Iterable[str | None] | None = None,
        postproc_params: PostprocParams | Iterable[PostprocParams | None] | None = None,
    ) -> Generator[RequestOutput | RequestError, None, None]:
        """Runs an iterable of inputs, of any length, and yields a `RequestOutput` or a `RequestError` for each.

        An input is a prompt or a conversation, and the two may be mixed. `add_generation_prompt` and
        `chat_template_kwargs` apply to the conversations, as in `chat`.

        Results come in input order, or with `ordered=False` as they finish. Both kinds have the input's index as `row`.
        At most `max_in_flight` inputs are read ahead: by default twice `max_batch_size`, and fewer if their logits
        could exceed `max_logits_bytes`. Closing the generator aborts the requests in flight.
        """
        if isinstance(inputs, str | bytes | Mapping):
            raise TypeError("generate_iter takes an iterable of prompts, not one prompt; call generate(prompt)")
        if max_in_flight is not None and max_in_flight < 1:
            raise ValueError(f"max_in_flight must be at least 1, not {max_in_flight}")
        self._proxy.ledger.check_alive()
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params)
        if isinstance(inputs, Sequence):
            options.check_rows(len(inputs))
        rows = options.with_rows(with_conversations(inputs, add_generation_prompt, chat_template_kwargs))
        max_rows = max_in_flight or 2 * self._proxy.info.limits.max_batch_size

        # An inner generator lets the checks above run at the call. Its argument keeps the LLM alive while it runs.
        def outcomes(llm: LLM) -> Generator[RequestOutput | RequestError, None, None]:
            yield from stream_rows(llm._proxy, rows, ordered=ordered, max_rows=max_rows, lazy=True)

        return outcomes(self)

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        cache_salt: str | None = None,
        streaming: bool = False,
        postproc_params: PostprocParams | None = None,
    ) -> RequestOutput:
        """Submits one prompt, and returns its unfinished `RequestOutput` at once. No event loop is needed.

        Wait for it with `result()` or `await`. With `streaming=True`, iterate over it with `for` or `async for` to
        get tokens as they come.
        """
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params)
        return self._submit(inputs, options, streaming)

    @overload
    def chat(
        self,
        messages: Messages,
        sampling_params: EachParams = None,
        use_tqdm: bool = True,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: EachLora = None,
        disaggregated_params: EachDisaggregated = None,
        cache_salt: EachSalt = None,
        postproc_params: EachPostproc = None,
    ) -> RequestOutput: ...

    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        sampling_params: EachParams = None,
        use_tqdm: bool = True,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: EachLora = None,
        disaggregated_params: EachDisaggregated = None,
        cache_salt: EachSalt = None,
        postproc_params: EachPostproc = None,
    ) -> list[RequestOutput]: ...

    def chat(
        self,
        messages: Any,
        sampling_params: EachParams = None,
        use_tqdm: bool = True,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: EachLora = None,
        disaggregated_params: EachDisaggregated = None,
        cache_salt: EachSalt = None,
        postproc_params: EachPostproc = None,
    ) -> RequestOutput | list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, formatted by the model's chat template.

        A conversation is a list of messages such as `{"role": "user", "content": "Hi"}`. `add_generation_prompt`
        and `chat_template_kwargs` go to the template.
        """
        single = not (isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple))
        conversations = [messages] if single else messages
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params)
        rows = [Conversation(one, add_generation_prompt, chat_template_kwargs) for one in conversations]
        return self._run(rows, single, options, use_tqdm)

    def chat_async(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        cache_salt: str | None = None,
        streaming: bool = False,
        postproc_params: PostprocParams | None = None,
    ) -> RequestOutput:
        """Like `generate_async`, for one conversation. See `chat`."""
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params)
        return self._submit(Conversation(messages, add_generation_prompt, chat_template_kwargs), options, streaming)

    def shutdown(self) -> None:
        """Ends the worker, or detaches from one that this `LLM` did not start.

        Unfinished requests get `EngineDeadError`. Results and tensors stay valid.
        """
        self._proxy.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _submit(self, prompt: Any, options: Options, streaming: bool) -> RequestOutput:
        request = build_request(prompt, options, streaming)
        state = RequestState(request, streaming)
        self._proxy.submit([(state, request)])
        return RequestOutput(state, self._proxy.ledger, self._proxy.abort)

    def _run(
        self, rows: list[Any], single: bool, options: Options, use_tqdm: bool
    ) -> RequestOutput | list[RequestOutput]:
        options.check_rows(len(rows))
        self._proxy.ledger.check_alive()
        results, errors = run_rows(self._proxy, len(rows), options.with_rows(rows), use_tqdm and not single)
        if errors:
            raise errors.pop(0) if single else BatchError(results, errors)
        outputs = cast(list[RequestOutput], results)
        return outputs[0] if single else outputs
