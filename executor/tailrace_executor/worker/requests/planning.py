"""Checks a request, and fills in its defaults. Every error names the field and its limit."""

import math
from dataclasses import dataclass
from typing import Any

from grpc import StatusCode

from tailrace_executor.engine import AdapterSource, Sampling
from tailrace_executor.memory import format_bytes
from tailrace_executor.worker.disaggregation.tickets import Tickets
from tailrace_executor.worker.loader import Loaded
from tailrace_executor.worker.requests.adapter_names import find_adapter
from tailrace_executor.worker.requests.prompts import Prompts, parse_json
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.processes_pb2 import TextJob
from tailrace_rpc.internal.v1.ticket_pb2 import Ticket
from tailrace_rpc.limits import ITEM_BYTES, MAX_LOGPROBS, MAX_N, MAX_STOP_BYTES, MAX_STOP_STRINGS
from tailrace_rpc.logprobs import row_type
from tailrace_rpc.v1.inference_pb2 import GenerateRequest
from tailrace_rpc.wire import check_request_size

_DEFAULT_MAX_TOKENS = 32
_LARGE_LOGPROBS_BYTES = 64 << 10  # Fewer cost less in a frame than in a region of their own.


@dataclass(slots=True)
class Plan:
    """A request that can run, with every default filled in."""

    prompt: list[int]
    prompt_is_news: bool  # The client does not have these ids.
    n: int
    max_tokens: int
    sampling: Sampling
    end_token_ids: frozenset[int]
    stop_token_ids: frozenset[int]  # The request's own, among end_token_ids.
    cache_salt: str
    logprobs: int | None
    prompt_logprobs: int | None
    prompt_logits_start: int
    context_rows: int  # Rows to reserve in the arena; 0 where none go there.
    generation_rows: int
    logprob_rows: int
    logits_dtype: str
    logits_bytes: int
    text: TextJob | None
    context_only: bool
    ticket: Ticket | None
    adapter: AdapterSource | None


class Intake:
    def __init__(self, loaded: Loaded, tickets: Tickets) -> None:
        self._loaded = loaded
        self._tickets = tickets
        self.prompts = Prompts(loaded)
        self._has_decoder = loaded.decoder is not None
        self._post_processors = list(loaded.info.post_processors)
        self._model = model = loaded.engine.info
        self._max_logits_bytes = loaded.info.limits.max_logits_bytes
        most_logprobs, last_token = min(MAX_LOGPROBS, model.vocab_size), model.vocab_size - 1
        self._ranges: dict[str, tuple[float, float]] = {
            "max_tokens": (1, math.inf),
            "n": (1, MAX_N),
            "temperature": (0, math.inf),
            "top_k": (0, math.inf),
            "top_p": (0, 1),
            "min_p": (0, 1),
            "min_tokens": (0, math.inf),
            "repetition_penalty": (1e-6, 1e6),
            "presence_penalty": (-1e6, 1e6),
            "frequency_penalty": (-1e6, 1e6),
            "end_id": (0, last_token),
            "pad_id": (0, last_token),
            "logprobs": (0, most_logprobs),
            "prompt_logprobs": (0, most_logprobs),
            "truncate_prompt_tokens": (1, math.inf),
        }

    def plan(self, request: GenerateRequest, *, admin: bool) -> Plan:
        check_request_size(request)
        adapter = find_adapter(self._loaded, request, admin=admin)
        given: dict[str, Any] = {field.name: value for field, value in request.sampling_params.ListFields()}
        self._check_options(given)
        prompt = self.prompts.tokenize(
            request, given.get("add_special_tokens", True), must_fit="truncate_prompt_tokens" not in given
        )
        whole_length = len(prompt)
        prompt = prompt[-given.get("truncate_prompt_tokens", whole_length) :]
        self.prompts.check(prompt)
        half = self._half(request, given)
        if context_only := half == "context_only":  # The generation worker sees this token too, and stops at it.
            given = {name: value for name, value in given.items() if name != "stop"} | {"max_tokens": 1}
        ticket = request.disaggregated_params.generation_ticket

        n = given.get("n", 1)
        # A prompt that fills the context still gets one token, which needs no position of its own.
        max_tokens = min(given.get("max_tokens", _DEFAULT_MAX_TOKENS), max(self.prompts.max_total - len(prompt), 1))
        stop_token_ids = frozenset(given.get("stop_token_ids", ()))
        model_ends = (given["end_id"],) if "end_id" in given else self._model.end_token_ids
        end_token_ids = stop_token_ids.union(() if "ignore_eos" in given else model_ends)
        start, dtype = _prompt_logits_start(given, len(prompt)), given.get("logits_dtype", "float32")
        context_rows = len(prompt) - start if "return_context_logits" in given else 0
        generation_rows = max_tokens if "return_generation_logits" in given else 0
        logits_bytes = (context_rows + n * generation_rows) * self._model.vocab_size * ITEM_BYTES[dtype]
        logprob_bytes = (len(prompt) - start) * row_type(given.get("prompt_logprobs", 0)).itemsize
        if large := "prompt_logprobs" in given and logprob_bytes >= _LARGE_LOGPROBS_BYTES:
            logits_bytes += n * logprob_bytes
        if logits_bytes > self._max_logits_bytes:
            raise RequestError(
                f"the request's logits{' and logprobs' * large} may take {format_bytes(logits_bytes)}; "
                f"max_logits_bytes is {format_bytes(self._max_logits_bytes)}",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        return Plan(
            prompt=prompt,
            prompt_is_news=len(prompt) < whole_length or not request.HasField("prompt_token_ids"),
            n=n,
            max_tokens=max_tokens,
            sampling=_sampling(given),
            end_token_ids=end_token_ids,
            stop_token_ids=stop_token_ids,
            cache_salt=request.cache_salt,
            logprobs=given.get("logprobs"),
            prompt_logprobs=given.get("prompt_logprobs"),
            context_rows=context_rows,
            generation_rows=generation_rows,
            logprob_rows=len(prompt) - start if large else 0,
            prompt_logits_start=start,
            logits_dtype=dtype,
            logits_bytes=logits_bytes,
            adapter=adapter,
            text=self._text_job(request, given, end_token_ids, len(prompt)),
            context_only=context_only,
            ticket=self._tickets.accept(ticket, prompt) if half == "generation_ticket" else None,
        )

    def _half(self, request: GenerateRequest, given: dict[str, Any]) -> str | None:
        """Which half of a split request this is, if any."""
        if not request.HasField("disaggregated_params"):
            return None
        half = request.disaggregated_params.WhichOneof("half")
        if not (half and getattr(request.disaggregated_params, half)):
            raise RequestError("disaggregated_params needs context_only or a generation_ticket")
        if not self._model.fingerprint:
            what = "tensor_parallel_size above 1" if self._model.other_pids else "this worker's engine"
            raise RequestError(f"disaggregated_params does not combine with {what}", StatusCode.FAILED_PRECONDITION)
        if given.get("n", 1) > 1:
            raise RequestError(f"with disaggregated_params n must be 1, not {given['n']}")
        for name in ("return_context_logits", "prompt_logprobs") if half == "generation_ticket" else ():
            if name in given:
                raise RequestError(f"a generation-only request computes no prompt: ask the context worker for {name}")
        return half

    def _check_options(self, given: dict[str, Any]) -> None:
        for name in given.keys() & self._ranges.keys():
            (least, most), value = self._ranges[name], given[name]
            if not (least <= value <= most and math.isfinite(value)):
                allowed = f"at least {least} and finite" if most == math.inf else f"from {least} to {most}"
                raise RequestError(f"{name} must be {allowed}, not {value}")
        if given.get("min_tokens", 0) > (max_tokens := given.get("max_tokens", _DEFAULT_MAX_TOKENS)):
            raise RequestError(f"min_tokens must be at most max_tokens ({max_tokens}), not {given['min_tokens']}")
        if (dtype := given.get("logits_dtype", "float32")) not in ITEM_BYTES:
            raise RequestError(f"logits_dtype must be one of {', '.join(ITEM_BYTES)}, not {dtype!r:.40}")
        for name in ("stop_token_ids", "bad_token_ids"):
            self.prompts.check_token_ids(name, given.get(name, ()))
        stops = given.get("stop", ())
        if len(stops) > MAX_STOP_STRINGS:
            raise RequestError(f"stop has {len(stops)} strings; max_stop_strings is {MAX_STOP_STRINGS}")
        for stop in stops:
            if not 0 < (size := len(stop.encode())) <= MAX_STOP_BYTES:
                raise RequestError(f"a stop string must have from 1 to {MAX_STOP_BYTES} bytes, not {size}")

    def _text_job(
        self, request: GenerateRequest, given: dict[str, Any], end_token_ids: frozenset[int], prompt_length: int
    ) -> TextJob | None:
        detokenize = self._has_decoder and given.get("detokenize", True)
        if "stop" in given and not detokenize:
            cause = "detokenize is false" if self._has_decoder else "skip_tokenizer_init is set"
            raise RequestError(f"stop needs text, and {cause}; use stop_token_ids")
        custom = request.postproc_params if request.HasField("postproc_params") else None
        if custom:
            if custom.name not in self._post_processors:
                raise RequestError(
                    f"postproc_params names {custom.name!r}; post_processors has {self._post_processors}"
                )
            parse_json("args_json", custom.args_json or "null")
        elif not detokenize:
            return None
        return TextJob(
            detokenize=detokenize,
            custom=custom,
            prompt_length=prompt_length,
            top_logprobs=given.get("logprobs", 0),
            n=given.get("n", 1),
            stop=given.get("stop", ()),
            end_token_ids=end_token_ids,
            min_tokens=given.get("min_tokens", 0),
            include_stop="include_stop_str_in_output" in given,
            skip_special_tokens=given.get("skip_special_tokens", True),
        )


_GREEDY = Sampling()


def _sampling(given: dict[str, Any]) -> Sampling:
    options = {name: given[name] for name in given.keys() & Sampling.__dataclass_fields__.keys()}
    if "top_k" in options or "top_p" in options:
        options.setdefault("temperature", 1.0)
    if "bad_token_ids" in options:
        options["bad_token_ids"] = tuple(set(options["bad_token_ids"]))
    return Sampling(**options) if options else _GREEDY


def _prompt_logits_start(given: dict[str, Any], length: int) -> int:
    start: int = given.get("prompt_logits_start", 0)
    if start and not given.keys() & {"return_context_logits", "prompt_logprobs"}:
        raise RequestError("prompt_logits_start needs return_context_logits or prompt_logprobs")
    if not -length <= start < length:
        raise RequestError(f"prompt_logits_start must be from {-length} to {length - 1} for this prompt, not {start}")
    return start % length
