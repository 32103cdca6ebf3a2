"""The checks of a request that need no tokenizer. Every error names the field and its limit."""

import math
from collections.abc import Sequence

from grpc import StatusCode

from tailrace_executor.engine import Capability
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.requests.beam_checks import check_beams_and_best_of
from tailrace_executor.worker.requests.prompts import check_token_ids, parse_json
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import ITEM_BYTES, MAX_STOP_BYTES, MAX_STOP_STRINGS
from tailrace_rpc.sampling_options import HIDDEN_STATES, RULES, SamplingOptions
from tailrace_rpc.v1.inference_pb2 import DisaggregatedParams, GenerateRequest, PostprocParams
from tailrace_rpc.wire import check_request_size


class Validator:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._vocab_size = loaded.engine.info.vocab_size
        self._capabilities = loaded.capabilities
        self._post_processors = list(loaded.info.post_processors)

    def validate(self, request: GenerateRequest, *, edits_logits: bool = False) -> SamplingOptions:
        """Returns the request's sampling options, or raises `RequestError`."""
        check_request_size(request)
        options = SamplingOptions.from_message(request.sampling_params)
        for field, value in request.sampling_params.ListFields():
            self._check_bounds(field.name, value)
            self._check_capability(field.name, value, options)
        self._check_options(options)
        check_beams_and_best_of(request, options, edits_logits=edits_logits)
        if options.ranks_samples:
            self._require(Capability.LOGPROBS, "best_of")
        if edits_logits:
            self._require(Capability.LOGITS_EDITS, "logits_processor")
        if request.images and request.HasField("disaggregated_params"):
            raise _conflict("a prompt with images", "disaggregated_params")
        if request.HasField("lora_request"):
            self._check_adapters_are_possible(request)
        if request.HasField("disaggregated_params"):
            self._check_split(request.disaggregated_params, options)
        if request.HasField("postproc_params"):
            self._check_post_processor(request.postproc_params)
        return options

    def _check_bounds(self, name: str, value: float) -> None:
        if (bounds := RULES[name].bounds) is None:
            return
        least, most = bounds
        if callable(most):
            most = most(self._vocab_size)
        if not (least <= value <= most and math.isfinite(value)):
            allowed = f"at least {least} and finite" if most == math.inf else f"from {least} to {most}"
            raise RequestError(f"{name} must be {allowed}, not {value}")

    def _check_capability(self, name: str, value: object, options: SamplingOptions) -> None:
        """An option needs its capability only where it would change the result."""
        rule = RULES[name]
        if rule.needs is None or value == rule.default or (rule.needs is Capability.SAMPLING and options.is_greedy):
            return
        self._require(rule.needs, name)

    def _require(self, capability: Capability, field: str) -> None:
        if capability not in self._capabilities:
            raise _conflict(field, f"this worker's engine, which lacks the capability {capability}")

    def _check_options(self, options: SamplingOptions) -> None:
        if options.min_tokens > options.max_tokens:
            raise RequestError(
                f"min_tokens must be at most max_tokens ({options.max_tokens}), not {options.min_tokens}"
            )
        if options.logits_dtype not in ITEM_BYTES:
            raise RequestError(f"logits_dtype must be one of {', '.join(ITEM_BYTES)}, not {options.logits_dtype!r:.40}")
        for output in options.additional_model_outputs:
            if output.name != HIDDEN_STATES:
                raise RequestError(f"additional_model_outputs takes only {HIDDEN_STATES!r}, not {output.name!r:.40}")
        if options.prompt_logits_start and not (
            options.return_context_logits or options.prompt_logprobs is not None or options.return_context_hidden_states
        ):
            raise RequestError(
                "prompt_logits_start needs return_context_logits or prompt_logprobs, or the prompt's hidden states"
            )
        check_token_ids("stop_token_ids", options.stop_token_ids, self._vocab_size)
        check_token_ids("bad_token_ids", options.bad_token_ids, self._vocab_size)
        check_token_ids("allowed_token_ids", options.allowed_token_ids, self._vocab_size)
        check_token_ids("logit_bias", list(options.logit_bias), self._vocab_size)
        if options.logprobs_mode not in ("raw", "processed"):
            raise RequestError(f"logprobs_mode must be raw or processed, not {options.logprobs_mode!r:.40}")
        _check_stop_strings(options.stop)

    def _check_adapters_are_possible(self, request: GenerateRequest) -> None:
        config = self._loaded.config
        if not config.enable_lora:
            raise _conflict("lora_request", "enable_lora=False")
        if request.HasField("disaggregated_params"):
            raise _conflict("lora_request", "disaggregated_params")
        if config.tensor_parallel_size > 1:
            raise _conflict("lora_request", "tensor_parallel_size above 1")
        self._require(Capability.ADAPTERS, "lora_request")

    def _check_split(self, params: DisaggregatedParams, options: SamplingOptions) -> None:
        if not (params.context_only or params.generation_ticket):
            raise RequestError("disaggregated_params needs context_only or a generation_ticket")
        if Capability.KV_TRANSFER not in self._capabilities and self._loaded.config.tensor_parallel_size > 1:
            raise _conflict("disaggregated_params", "tensor_parallel_size above 1")
        self._require(Capability.KV_TRANSFER, "disaggregated_params")
        if options.additional_model_outputs:
            raise _conflict("additional_model_outputs", "disaggregated_params")
        if options.n > 1:
            raise RequestError(f"with disaggregated_params n must be 1, not {options.n}")
        if params.generation_ticket and (options.return_context_logits or options.prompt_logprobs is not None):
            name = "return_context_logits" if options.return_context_logits else "prompt_logprobs"
            raise RequestError(f"a generation-only request computes no prompt: ask the context worker for {name}")

    def _check_post_processor(self, params: PostprocParams) -> None:
        if params.name not in self._post_processors:
            raise RequestError(f"postproc_params names {params.name!r}; post_processors has {self._post_processors}")
        parse_json("args_json", params.args_json or "null")


def _check_stop_strings(stops: Sequence[str]) -> None:
    if len(stops) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(stops)} strings; max_stop_strings is {MAX_STOP_STRINGS}")
    for stop in stops:
        if not 0 < (size := len(stop.encode())) <= MAX_STOP_BYTES:
            raise RequestError(f"a stop string must have from 1 to {MAX_STOP_BYTES} bytes, not {size}")


def _conflict(field: str, other: str) -> RequestError:
    return RequestError(f"{field} does not combine with {other}", StatusCode.FAILED_PRECONDITION)
