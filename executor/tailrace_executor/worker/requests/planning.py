"""Turns a request into a `Plan`: validates it, tokenizes its prompt, and works out all that depends on the prompt."""

from collections.abc import Sequence
from dataclasses import fields, replace
from operator import attrgetter

from grpc import StatusCode

from tailrace_executor.engine import BeamOptions, PromptImage, Sampling
from tailrace_executor.memory import format_bytes
from tailrace_executor.steering.grammar import LazyCompiler
from tailrace_executor.steering.rules import make_rules
from tailrace_executor.worker.disaggregation.tickets import Tickets
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.requests.adapter_names import find_adapter
from tailrace_executor.worker.requests.beam_checks import fit_beams
from tailrace_executor.worker.requests.prompts import Prompts
from tailrace_executor.worker.requests.validation import Validator
from tailrace_executor.worker.state.plan import LogitsPlan, Plan, token_array
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.processes_pb2 import TextJob
from tailrace_rpc.limits import ITEM_BYTES
from tailrace_rpc.logprobs import row_type
from tailrace_rpc.queue_limits import Load
from tailrace_rpc.sampling_options import SamplingOptions
from tailrace_rpc.v1.inference_pb2 import GenerateRequest

# Prompt logprobs of this size or more go through the arena. Smaller ones are cheaper to send in a frame.
_LARGE_LOGPROBS_BYTES = 64 << 10
_PROMPT_TAIL_TOKENS = 8  # Enough context to decode the first generated token as it reads after the prompt.
_SAMPLING_FIELDS = [field.name for field in fields(Sampling) if field.name != "bad_token_ids"]
_sampling_values = attrgetter(*_SAMPLING_FIELDS)
_DEFAULT_SAMPLING_VALUES = _sampling_values(SamplingOptions())
_GREEDY = Sampling()
# The largest requests that take about a millisecond to plan.
_QUICK_TOKEN_IDS, _QUICK_TEXT_TOKENS, _QUICK_MESSAGES = 8192, 512, 16


def is_quick_to_plan(request: GenerateRequest, load: Load) -> bool:
    """Whether the engine loop should plan the request itself, since handing it to a thread would save nothing."""
    if request.images or request.sampling_params.bad or request.sampling_params.HasField("guided_decoding"):
        return False
    if request.HasField("prompt_token_ids"):
        return load.tokens <= _QUICK_TOKEN_IDS
    return load.tokens <= _QUICK_TEXT_TOKENS and len(request.chat.messages) <= _QUICK_MESSAGES


class Planner:
    """Thread-safe."""

    def __init__(self, loaded: LoadedModel, prompts: Prompts, tickets: Tickets) -> None:
        self._validator = Validator(loaded)
        self._prompts = prompts
        self._tickets = tickets
        self._model = loaded.engine.info
        self._end_token_ids = tuple(self._model.end_token_ids)
        if loaded.tokenizer and getattr(self._model, "ends_at_tokenizer_eos", False):
            self._end_token_ids += tuple(
                each for each in loaded.tokenizer.end_token_ids if each < self._model.vocab_size
            )
        self._tokenizer = loaded.tokenizer
        self._grammars = LazyCompiler(loaded.tokenizer, self._model.vocab_size, self._end_token_ids)
        self._lora_dir = loaded.config.lora_config.lora_dir
        self._calls_use_special_tokens = loaded.info.chat_format.uses_special_tokens
        self._can_detokenize = loaded.postprocess_tokenizer is not None
        self._max_logits_bytes = loaded.info.limits.max_logits_bytes

    def plan(
        self, request: GenerateRequest, payloads: Sequence[bytes] = (), *, admin: bool, edits_logits: bool = False
    ) -> Plan:
        """Raises `RequestError` for a request that the worker cannot run. `payloads` are its images' bytes."""
        options = self._validator.validate(request, edits_logits=edits_logits)
        if options.ranks_samples:  # The client keeps the best, by their logprobs.
            options = replace(options, n=options.width, logprobs=options.logprobs or 0)
        adapter = None
        if request.HasField("lora_request"):
            adapter = find_adapter(request.lora_request, self._lora_dir, admin=admin)

        keep = options.truncate_prompt_tokens
        whole_prompt, images = self._prompts.tokenize(
            request, options.add_special_tokens, payloads, must_fit=keep is None
        )
        prompt = whole_prompt[-keep:] if keep else whole_prompt
        self._prompts.check(prompt)

        split = request.disaggregated_params
        if split.context_only:
            # The generation worker emits this token again as its first, and matches the stop strings itself.
            options = replace(options, max_tokens=1, stop=())
        # A prompt that fills the context still gets one token, since the last token needs no position of its own.
        max_tokens = min(options.max_tokens, max(self._prompts.max_total_tokens - len(prompt), 1))
        beam_search = None
        if options.use_beam_search and not split.context_only:  # The generation worker does the whole search.
            beam_search = BeamOptions(options.width, options.length_penalty, options.early_stopping)
            max_tokens = fit_beams(self._model, options, len(prompt), max_tokens)
        stop_token_ids = _distinct(options.stop_token_ids)
        grammar = None if options.guided_decoding is None else self._grammars.compile(request, prompt)
        end_token_ids = _distinct(
            [*stop_token_ids, *self._model_end_tokens(options), *(grammar.end_token_ids if grammar else ())]
        )
        prompt_logits_start = _resolve_position(options.prompt_logits_start, len(prompt))
        return Plan(
            prompt=token_array(prompt),
            images=_after_truncation(images, len(whole_prompt) - len(prompt)),
            returns_prompt=len(prompt) < len(whole_prompt) or not request.HasField("prompt_token_ids"),
            n=options.n,
            max_tokens=max_tokens,
            sampling=_sampling(options),
            bad_token_ids=_distinct(options.bad_token_ids),
            end_token_ids=end_token_ids,
            stop_token_ids=stop_token_ids,
            cache_salt=request.cache_salt,
            adapter=adapter,
            rules=make_rules(options, grammar, self._tokenizer, self._model.vocab_size),
            beam_search=beam_search,
            logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
            prompt_logits_start=prompt_logits_start,
            logits=self._plan_logits(options, len(prompt) - prompt_logits_start, max_tokens, edits_logits),
            text=self._text_job(request, options, end_token_ids, prompt),
            context_only=split.context_only,
            ticket=self._tickets.accept(split.generation_ticket, prompt) if split.generation_ticket else None,
        )

    def _model_end_tokens(self, options: SamplingOptions) -> tuple[int, ...]:
        if options.ignore_eos:
            return ()
        return self._end_token_ids if options.end_id is None else (options.end_id,)

    def _plan_logits(self, options: SamplingOptions, prompt_rows: int, max_tokens: int, editable: bool) -> LogitsPlan:
        plan = LogitsPlan(
            dtype=options.logits_dtype,
            context_rows=prompt_rows if options.return_context_logits else 0,
            generation_rows=max_tokens if options.return_generation_logits else 0,
            editable=editable,
        )
        row_bytes = self._model.vocab_size * ITEM_BYTES[plan.dtype]
        plan.total_bytes = (plan.context_rows + options.n * plan.generation_rows) * row_bytes
        if options.additional_model_outputs:
            plan.context_hidden_rows = prompt_rows if options.return_context_hidden_states else 0
            plan.generation_hidden_rows = max_tokens
            hidden_rows = plan.context_hidden_rows + options.n * max_tokens
            plan.total_bytes += hidden_rows * self._model.hidden_size * ITEM_BYTES[plan.dtype]
        if editable:
            plan.total_bytes += options.n * self._model.vocab_size * ITEM_BYTES["float32"]
        if options.prompt_logprobs is not None:
            logprob_bytes = prompt_rows * row_type(options.prompt_logprobs).itemsize
            if logprob_bytes >= _LARGE_LOGPROBS_BYTES:
                plan.prompt_logprob_rows = prompt_rows
                plan.total_bytes += options.n * logprob_bytes
        if plan.total_bytes > self._max_logits_bytes:
            parts = {
                "logits": plan.context_rows or plan.generation_rows or editable,
                "hidden states": plan.generation_hidden_rows,
                "logprobs": plan.prompt_logprob_rows,
            }
            what = " and ".join(name for name, is_wanted in parts.items() if is_wanted)
            raise RequestError(
                f"the request's {what} may take {format_bytes(plan.total_bytes)}; "
                f"max_logits_bytes is {format_bytes(self._max_logits_bytes)}",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        return plan

    def _text_job(
        self, request: GenerateRequest, options: SamplingOptions, end_token_ids: Sequence[int], prompt: list[int]
    ) -> TextJob | None:
        detokenize = self._can_detokenize and options.detokenize
        if options.stop and not detokenize:
            cause = "detokenize is false" if self._can_detokenize else "skip_tokenizer_init is set"
            raise RequestError(f"stop needs text, and {cause}; use stop_token_ids")
        custom = request.postproc_params if request.HasField("postproc_params") else None
        if not (detokenize or custom):
            return None
        may_call = bool(request.chat.tools_json) and not request.sampling_params.HasField("skip_special_tokens")
        return TextJob(
            detokenize=detokenize,
            custom=custom,
            prompt_length=len(prompt),
            prompt_tail=() if request.HasField("chat") else prompt[-_PROMPT_TAIL_TOKENS:],
            top_logprobs=options.logprobs or 0,
            n=options.n,
            stop=options.stop,
            end_token_ids=end_token_ids,
            min_tokens=options.min_tokens,
            include_stop=options.include_stop_str_in_output,
            skip_special_tokens=options.skip_special_tokens and not (may_call and self._calls_use_special_tokens),
        )


def _sampling(options: SamplingOptions) -> Sampling:
    """The engine's part of the options. Where one is unset, the default of `Sampling` applies."""
    if _sampling_values(options) == _DEFAULT_SAMPLING_VALUES:  # The usual case, which need not build a new object.
        return _GREEDY
    values = {name: value for name in _SAMPLING_FIELDS if (value := getattr(options, name)) is not None}
    values["temperature"] = options.effective_temperature
    return Sampling(**values)


def _after_truncation(images: tuple[PromptImage, ...], dropped: int) -> tuple[PromptImage, ...]:
    if not (images and dropped):
        return images
    if images[0].positions[0] < dropped:
        raise RequestError("truncate_prompt_tokens would cut off some of an image's tokens")
    return tuple(replace(image, positions=[position - dropped for position in image.positions]) for image in images)


def _distinct(token_ids: Sequence[int]) -> Sequence[int]:
    return token_array(set(token_ids)) if token_ids else ()


def _resolve_position(start: int, length: int) -> int:
    """A negative `prompt_logits_start` counts from the end of the prompt."""
    if not -length <= start < length:
        raise RequestError(f"prompt_logits_start must be from {-length} to {length - 1} for this prompt, not {start}")
    return start % length
