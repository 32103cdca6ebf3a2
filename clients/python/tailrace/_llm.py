"""`LLM`, the SDK's entry point."""

import contextlib
import math
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NoReturn, Self, cast, overload

from tailrace._batch import BatchError, run_row, run_rows, stream_rows
from tailrace._config import KvCacheConfig, LoraConfig, check_unsupported, worker_config
from tailrace._connection.launch import launch
from tailrace._connection.link import Link
from tailrace._connection.proxy import Proxy
from tailrace._connection.reconnect import attach
from tailrace._info import WorkerInfo, describe_worker
from tailrace._inputs import (
    Conversation,
    Messages,
    Options,
    Prompt,
    Tools,
    build_request,
    split_inputs,
    with_conversations,
)
from tailrace._lease_room import check_lease_room
from tailrace._params import DisaggregatedParams, LoRARequest, PostprocParams, SamplingParams
from tailrace._request_parts.arguments import FOR_CHAT, FOR_CONNECT, FOR_GENERATE, FOR_LLM, explain_unknown
from tailrace._result_parts.copies import shallow_copy
from tailrace._results import RequestOutput
from tailrace._speculation import DraftTargetDecodingConfig, NGramDecodingConfig
from tailrace._telemetry.feeds import Source
from tailrace._telemetry.monitor import LogReader
from tailrace._tokenizer import TokenizerCache
from tailrace._training.calls import TrainingCalls
from tailrace_rpc.auth.keys import Key, StrPath, load_key
from tailrace_rpc.control import methods
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.control_pb2 import ResetPrefixCacheRequest
from tailrace_rpc.v1.inference_pb2 import DetokenizeRequest, TokenizeRequest
from tailrace_rpc.v1.telemetry_pb2 import Cursor

# One value for all inputs, or a sequence with one for each input.
EachParams = SamplingParams | Sequence[SamplingParams | None] | None
EachPostproc = PostprocParams | Sequence[PostprocParams | None] | None
EachLora = LoRARequest | Sequence[LoRARequest | None] | None
EachDisaggregated = DisaggregatedParams | Sequence[DisaggregatedParams | None] | None
EachSalt = str | Sequence[str | None] | None


class LLM(LogReader, TrainingCalls):
    """Runs a model in a worker process. Many threads and event loops may share one `LLM`.

        with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
            print(llm.generate("Hello,", SamplingParams(max_tokens=16)).outputs[0].text)

    `model` is a Hugging Face name or a folder. The constructor starts the worker, and returns once the model has
    loaded, or raises `LoadError`. To use a worker that is running already, call `LLM.connect`.

    The `tailrace.v1.WorkerConfig` message documents the options, and the default that None stands for. `key_file`
    names a key with which other programs can reach this worker; without it, the key is fresh and private.

    The worker ends at `shutdown()`, at the end of a `with` block, or when this process ends for any reason.
    """

    @explain_unknown(FOR_LLM)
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
        quantization: str | None = None,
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
        max_beam_width: int | None = 1,
        pipeline_parallel_size: int | None = 1,
        device: Any = "auto",
        kernels: str = "auto",
        enforce_eager: bool = False,
        disable_overlap_scheduler: bool = False,
        deterministic: bool = False,
        tool_call_parser: str | None = None,
        guided_decoding_backend: str | None = None,
        batched_logits_processor: Callable[..., Any] | None = None,
        speculative_config: NGramDecodingConfig | DraftTargetDecodingConfig | Mapping[str, Any] | None = None,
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
        max_pixel_bytes: int | None = None,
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
        check_unsupported(arguments)
        self._batched_processor = _checked_processor(batched_logits_processor)
        key = Key.generate() if key_file is None else load_key(key_file)
        with contextlib.ExitStack() as stack:
            if hasattr(tokenizer, "save_pretrained"):  # A tokenizer object reaches the worker as files.
                arguments["tokenizer"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="tailrace-"))
                tokenizer.save_pretrained(arguments["tokenizer"])
            child, channel = launch(worker_config(arguments), key)
        proxy = Proxy(channel, child, "zmq")
        self._init_from_link(Link(proxy), Cursor(instance_id=proxy.info.instance_id), trust_remote_code)
        if hasattr(tokenizer, "save_pretrained"):
            self._tokenizers.put(proxy.info, tokenizer)

    @classmethod
    @explain_unknown(FOR_CONNECT)
    def connect(
        cls,
        address: str,
        *,
        key_file: StrPath | None = None,
        transport: Literal["auto", "zmq", "grpc"] = "auto",
        tls: bool | StrPath = False,
        wait: float = 0,
        reconnect: bool = False,
        reconnect_timeout: float = 60,
        batched_logits_processor: Callable[..., Any] | None = None,
    ) -> Self:
        """Attaches to a running worker, such as `tailrace serve`, or to a router. `shutdown()` then only detaches.

        Args:
            address: The worker's HOST:PORT.
            key_file: A key with the generate scope. By default $TAILRACE_KEY_FILE, or else the user's own key.
            transport: How results come. "auto" is zmq and shared memory on the worker's host, and gRPC elsewhere.
                `info.transport` says which was chosen.
            tls: True to trust the system's certificate authorities, or a file of certificates to trust.
            wait: How many seconds the worker has to come up and load its model.
            reconnect: When the worker goes or detaches this client, fail the requests in flight with
                `EngineDeadError`, and then keep trying to attach to whichever worker is at `address`.
            reconnect_timeout: How many seconds `generate`, `chat`, `generate_iter` and the admin calls wait for
                that, before they raise `EngineDeadError`. Other calls that need the worker raise it at once.
            batched_logits_processor: Edits the logits of requests that set `apply_batched_logits_processor`.
        """
        if transport not in ("auto", "zmq", "grpc"):
            raise ValueError(f"transport must be auto, zmq or grpc, not {transport!r}")
        if not 0 <= reconnect_timeout < math.inf:
            raise ValueError(f"reconnect_timeout must be at least 0 and finite, not {reconnect_timeout}")
        llm = cls.__new__(cls)
        llm._batched_processor = _checked_processor(batched_logits_processor)
        link = attach(address, key_file, transport, tls, wait, reconnect_timeout if reconnect else None)
        llm._init_from_link(link, Cursor(), trust_remote_code=False)
        return llm

    def _init_from_link(self, link: Link, start: Cursor, trust_remote_code: bool) -> None:
        self._link = link
        self._tokenizers = TokenizerCache(trust_remote_code)
        LogReader.__init__(self, partial(_log_source, link), start)
        TrainingCalls.__init__(self, link)
        weakref.finalize(self, link.on_llm_collected).atexit = False

    @property
    def _proxy(self) -> Proxy:
        return self._link.proxy

    @property
    def info(self) -> WorkerInfo:
        """The worker's address, process ids, model, device and limits."""
        proxy = self._proxy
        return describe_worker(proxy.info, proxy.transport.name, proxy.pids, proxy.training)

    @property
    def tokenizer(self) -> Any:
        """The worker's transformers tokenizer, loaded into this process on first use. None if the worker has none."""
        return self._tokenizers.get(self._proxy.info)

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._tokenizers.put(self._proxy.info, tokenizer)

    @tokenizer.deleter
    def tokenizer(self) -> None:
        self._tokenizers.clear()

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

    @explain_unknown(FOR_GENERATE)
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

        Beside `prompt`, a dict may have `"multi_modal_data": {"image": [...]}` and `mm_processor_kwargs`. An image is a
        PIL image, a tensor, an array, a file's bytes, a path or a URL, and the text has a placeholder for each.

        A single prompt that fails raises `RequestError`. If some prompts of a list fail, the others still finish,
        and `BatchError` carries their results.
        """
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params)
        rows, single = split_inputs(inputs)
        return self._run(rows, single, options, use_tqdm)

    @explain_unknown(FOR_GENERATE)
    def generate_iter(
        self,
        inputs: Iterable[Prompt | Messages],
        sampling_params: SamplingParams | Iterable[SamplingParams | None] | None = None,
        *,
        ordered: bool = True,
        max_in_flight: int | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | Iterable[LoRARequest | None] | None = None,
        disaggregated_params: DisaggregatedParams | Iterable[DisaggregatedParams | None] | None = None,
        cache_salt: str | Iterable[str | None] | None = None,
        postproc_params: PostprocParams | Iterable[PostprocParams | None] | None = None,
    ) -> Generator[RequestOutput | RequestError, None, None]:
        """Runs an iterable of inputs, of any length, and yields a `RequestOutput` or a `RequestError` for each.

        An input is a prompt or a conversation, and the two may be mixed. `add_generation_prompt`,
        `chat_template_kwargs`, `tools` and `mm_processor_kwargs` apply to the conversations, as in `chat`.

        Results come in input order, or with `ordered=False` as they finish. Both kinds have the input's index as `row`.
        At most `max_in_flight` inputs are read ahead: by default twice `max_batch_size`, and fewer if their logits
        could exceed `max_logits_bytes`. Closing the generator aborts the requests in flight.
        """
        if isinstance(inputs, str | bytes | Mapping):
            raise TypeError("generate_iter takes an iterable of prompts, not one prompt; call generate(prompt)")
        if max_in_flight is not None and max_in_flight < 1:
            raise ValueError(f"max_in_flight must be at least 1, not {max_in_flight}")
        limits = self._link.live(wait=True).info.limits
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params)
        if isinstance(inputs, Sequence):
            options.check_rows(len(inputs))
        options = options._replace(batched_processor=self._batched_processor)
        settings = Conversation((), add_generation_prompt, chat_template_kwargs, tools, mm_processor_kwargs)
        rows = options.with_rows(with_conversations(inputs, settings))
        max_rows = max_in_flight or 2 * limits.max_batch_size

        # An inner generator lets the checks above run at the call. Its argument keeps the LLM alive while it runs.
        def outcomes(llm: LLM) -> Generator[RequestOutput | RequestError, None, None]:
            yield from stream_rows(llm._link.live(wait=True), rows, ordered=ordered, max_rows=max_rows, lazy=True)

        return outcomes(self)

    @explain_unknown(FOR_GENERATE)
    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        cache_salt: str | None = None,
        streaming: bool = False,
        postproc_params: PostprocParams | None = None,
        *,
        tenant: str | None = None,
    ) -> RequestOutput:
        """Submits one prompt, and returns its unfinished `RequestOutput` at once. No event loop is needed.

        Wait for it with `result()` or `await`. With `streaming=True`, iterate over it with `for` or `async for` to
        get tokens as they come. Requests with different `tenant`s share the worker as different clients do.
        """
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params, tenant)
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
        tools: Tools | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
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
        tools: Tools | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: EachLora = None,
        disaggregated_params: EachDisaggregated = None,
        cache_salt: EachSalt = None,
        postproc_params: EachPostproc = None,
    ) -> list[RequestOutput]: ...

    @explain_unknown(FOR_CHAT)
    def chat(
        self,
        messages: Any,
        sampling_params: EachParams = None,
        use_tqdm: bool = True,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: EachLora = None,
        disaggregated_params: EachDisaggregated = None,
        cache_salt: EachSalt = None,
        postproc_params: EachPostproc = None,
    ) -> RequestOutput | list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, formatted by the model's chat template.

        A conversation is a list of messages such as `{"role": "user", "content": "Hi"}`. `add_generation_prompt`
        and `chat_template_kwargs` go to the template. So do `tools`: dicts in OpenAI's format, or functions with type
        hints and a docstring. An output's `message` has the calls that the model made.

        A message's content may be a list of OpenAI's `text` and `image_url` parts. `mm_processor_kwargs` go to the
        model's image processor.
        """
        single = not (isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple))
        conversations = [messages] if single else messages
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params)
        rows = [
            Conversation(one, add_generation_prompt, chat_template_kwargs, tools, mm_processor_kwargs)
            for one in conversations
        ]
        return self._run(rows, single, options, use_tqdm)

    @explain_unknown(FOR_CHAT)
    def chat_async(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        cache_salt: str | None = None,
        streaming: bool = False,
        postproc_params: PostprocParams | None = None,
        tenant: str | None = None,
    ) -> RequestOutput:
        """Like `generate_async`, for one conversation. See `chat`."""
        options = Options(sampling_params, lora_request, disaggregated_params, cache_salt, postproc_params, tenant)
        return self._submit(
            Conversation(messages, add_generation_prompt, chat_template_kwargs, tools, mm_processor_kwargs),
            options,
            streaming,
        )

    def tokenize(
        self,
        inputs: str | Messages,
        *,
        add_special_tokens: bool = True,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that `generate` would use for a text, or `chat` for a conversation. The worker does it."""
        is_text = isinstance(inputs, str)
        prompt = (
            inputs
            if is_text
            else Conversation(
                cast(Messages, inputs), add_generation_prompt, chat_template_kwargs, tools, mm_processor_kwargs
            )
        )
        built = build_request(prompt, Options(), streaming=False)
        request = TokenizeRequest(prompt=built.prompt) if is_text else TokenizeRequest(chat=built.chat)
        request.add_special_tokens = add_special_tokens
        request.images.extend(built.images)
        request.mm_processor_kwargs_json = built.mm_processor_kwargs_json
        return self._link.live(wait=True).call(methods.TOKENIZE, request).token_ids[:]

    def detokenize(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """The text of some token ids. The worker does it."""
        ids = build_request({"prompt_token_ids": token_ids}, Options(), streaming=False).prompt_token_ids.ids
        request = DetokenizeRequest(token_ids=ids, skip_special_tokens=skip_special_tokens)
        return self._link.live(wait=True).call(methods.DETOKENIZE, request).text

    def reset_prefix_cache(self) -> bool:
        """Empties the worker's prefix cache, for all of its clients. Running requests go on.

        It returns True, as vLLM's does when it succeeds. Without the admin scope, it raises `RequestError`.
        """
        self._link.live(wait=True).call(methods.RESET_PREFIX_CACHE, ResetPrefixCacheRequest())
        return True

    def shutdown(self) -> None:
        """Ends the worker, or detaches from one that this `LLM` did not start.

        Unfinished requests get `EngineDeadError`. Results and tensors stay valid.
        """
        self._link.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "an LLM cannot be pickled or deep-copied; pass its finished results, or have the other process call "
            "LLM.connect(llm.info.address), with the key_file that the worker was given"
        )

    def __copy__(self) -> Self:
        return shallow_copy(self)

    def _submit(self, prompt: Any, options: Options, streaming: bool) -> RequestOutput:
        request = build_request(prompt, options, streaming)
        proxy, options = self._link.proxy, options._replace(batched_processor=self._batched_processor)
        if proxy.ledger.death_reason:  # Only then is `live` needed: `submit` checks for a fork by itself.
            proxy = self._link.live(wait=False)
        state = proxy.new_state(request, options.processors, streaming=streaming)
        proxy.submit([(state, request)])
        return RequestOutput(state, proxy.ledger, proxy.abort)

    def _run(
        self, rows: list[Any], single: bool, options: Options, use_tqdm: bool
    ) -> RequestOutput | list[RequestOutput]:
        options.check_rows(len(rows))
        proxy, options = self._link.live(wait=True), options._replace(batched_processor=self._batched_processor)
        if single:
            return run_row(proxy, *next(options.with_rows(rows)))
        if options.disaggregated_params is not None and len(rows) > 1:
            check_lease_room(proxy, options.with_rows(rows))
        results, errors = run_rows(proxy, len(rows), options.with_rows(rows), use_tqdm)
        if errors:
            raise BatchError(results, errors)
        return cast(list[RequestOutput], results)


def _checked_processor(batched: Callable[..., Any] | None) -> Callable[..., Any] | None:
    if not (batched is None or callable(batched)):
        raise TypeError(f"batched_logits_processor must be callable, not {type(batched).__name__}")
    return batched


def _log_source(link: Link) -> Source:
    proxy = link.live(wait=False)
    return Source(proxy.channel, proxy.raise_call_error)
