"""A request's options, and their messages. The worker checks their ranges, so every client gets the same checks."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from google.protobuf.message import Message

from tailrace._guided import GuidedDecodingParams, write_guided_decoding
from tailrace._request_parts.arguments import FOR_SAMPLING, explain_unknown_fields
from tailrace_rpc.auth.keys import StrPath
from tailrace_rpc.errors import RequestError
from tailrace_rpc.sampling_options import RULES, SamplingOptions
from tailrace_rpc.v1 import inference_pb2

_NO_LIMIT = 2**31 - 1
_EARLY_STOPPING: dict[bool | str, int] = {False: 0, True: 1, "never": 2}  # By transformers' values.
_has_warned_of_greedy_n = False


class LogprobMode(StrEnum):
    """TensorRT-LLM's names for the values of `SamplingParams.logprobs_mode`."""

    RAW = "raw"
    PROCESSED = "processed"


@dataclass(frozen=True)
class AdditionalModelOutput:
    """An entry of `SamplingParams.additional_model_outputs`. The only `name` is "hidden_states".

    It has a row for each generated token. `gather_context` adds the prompt's rows, whose positions then cannot come
    from the prefix cache.
    """

    name: str
    gather_context: bool = False


@explain_unknown_fields(FOR_SAMPLING)
@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to choose tokens, when to stop, and what to return. It is copied when a request is submitted.

    Sampling is greedy when `temperature`, `top_k` and `top_p` are all None, or `temperature` is 0.

    Attributes:
        max_tokens: The most tokens to generate for each output. None goes on to the end of the context.
        n: How many outputs to generate.
        temperature, top_k, top_p, min_p: Applied in this order. A `top_k` of 0 or -1 keeps all tokens.
        seed: Makes the request's sampling repeatable, whatever else is in the batch.
        min_tokens: No end token or stop string ends an output before it has this many tokens.
        repetition_penalty: Above 1, discourages tokens that are in the prompt or the output.
        presence_penalty, frequency_penalty: Subtracted from the logit of a token that is in the output: once, or
            once for each occurrence.
        stop, stop_token_ids: Strings and tokens that end an output, besides the model's end tokens.
        bad_token_ids: Tokens that are never chosen.
        end_id: Replaces the model's end tokens.
        pad_id: Only checked against the vocabulary, since batches are never padded.
        logprobs: Return the logprob of each generated token, and of this many of the likeliest tokens.
        prompt_logprobs: The same, for each position of the prompt.
        truncate_prompt_tokens: Keep only this many tokens from the end of the prompt.
        prompt_logits_start: The first prompt position with logits, logprobs and hidden states. A negative value
            counts from the end. Earlier positions may come from the prefix cache.
        logits_dtype: The type of returned logits and hidden states: float32 (the default), float16 or bfloat16.
        ignore_eos: Go on past the model's end tokens.
        include_stop_str_in_output: Keep the text of the stop string or token that ended the output.
        return_context_logits: Return the prompt's logits, as `RequestOutput.context_logits`.
        return_generation_logits: Return each generated token's logits, as `CompletionOutput.generation_logits`.
        additional_model_outputs: `["hidden_states"]` returns the output head's input, as a `CompletionOutput`'s
            `additional_context_outputs` and `additional_generation_outputs`. An `AdditionalModelOutput` in place of
            the name can leave the prompt's rows out.
        detokenize: Return text as well as token ids.
        add_special_tokens: Let the tokenizer add its special tokens to a text prompt.
        skip_special_tokens: Leave special tokens out of the text.
        guided_decoding: Allows only outputs of some form, such as a JSON schema's.
        logit_bias, embedding_bias: Added to the logits: by token id, or as a number for every token.
        allowed_token_ids: The only tokens that may be chosen.
        bad: Strings that are never completed.
        no_repeat_ngram_size: No run of this many tokens comes twice in the prompt and the output.
        logprobs_mode: "processed" gives the logprobs of what was sampled from, after temperature and all the rest.
        best_of: Generate this many outputs, or search with this many beams, and return the best `n`.
        use_beam_search: Choose tokens by beam search.
        length_penalty: The best outputs are those with the highest sum of logprobs, divided by length to this power.
        early_stopping: When a beam search that has `best_of` finished outputs stops. 1 or True: at once. 0 or False:
            once no beam would beat them at its present length. 2 or "never": once none could at any length.
        logits_processor: A `LogitsProcessor`, or a list of them. They run in this process, and are not copied.
        apply_batched_logits_processor: Use the `LLM`'s `batched_logits_processor`.
    """

    max_tokens: int | None = 32
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad_token_ids: list[int] | None = None
    end_id: int | None = None
    pad_id: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logits_start: int | None = None
    logits_dtype: Any = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    additional_model_outputs: Sequence[str | AdditionalModelOutput] | None = None
    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    guided_decoding: GuidedDecodingParams | None = None
    logit_bias: Mapping[int, float] | None = None
    embedding_bias: Any = None
    allowed_token_ids: list[int] | None = None
    bad: str | list[str] | None = None
    no_repeat_ngram_size: int | None = None
    logprobs_mode: str = "raw"
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float | None = None
    early_stopping: int | str | None = None
    logits_processor: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    apply_batched_logits_processor: bool = False

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle from an earlier release lacks the newer options."""
        SamplingParams.__init__(self, **state[1])


@dataclass(frozen=True)
class PostprocParams:
    """Picks a custom post-processor for a request, by its name in `LLM(post_processors=...)`.

    `args` is passed to the function, and can be anything that JSON can hold.
    """

    name: str
    args: Any = None


@dataclass(frozen=True)
class LoRARequest:
    """Picks a LoRA adapter for a request.

    `lora_name` alone picks one of the adapters in the worker's `LoraConfig.lora_dir`. `lora_path`, a folder or a
    Hugging Face name, picks any adapter, and needs a key with the admin scope. The worker tells adapters apart by
    their files, so `lora_int_id` is only for the caller's own use.
    """

    lora_name: str
    lora_int_id: int = 0
    lora_path: StrPath = ""


def adapter_path(path: StrPath | None) -> str:
    """Makes a local folder's path absolute, since the worker may have another working directory."""
    path = os.path.expanduser(path or "")
    return os.path.abspath(path) if os.path.isdir(path) else path


@dataclass(slots=True)
class DisaggregatedParams:
    """Runs a request's prefill on one `LLM`, and its decoding on another that has the same key.

    Send the prompt to the context worker with `request_type="context_only"`. Take `outputs[0].disaggregated_params`
    from the result, set its `request_type` to "generation_only", and send it with the same prompt to the generation
    worker. `opaque_state` is the ticket with which that worker pulls the prompt's KV blocks.
    """

    request_type: str
    opaque_state: bytes | None = None


def write_disaggregated_params(params: DisaggregatedParams, message: inference_pb2.DisaggregatedParams) -> None:
    if params.request_type == "generation_only":
        if not params.opaque_state:
            raise ValueError("it has no ticket; take it from outputs[0].disaggregated_params of a context-only request")
        message.generation_ticket = params.opaque_state
    elif params.request_type != "context_only":
        raise ValueError(f"request_type must be context_only or generation_only, not {params.request_type!r}")
    elif params.opaque_state:
        raise ValueError('it has a ticket already; set request_type = "generation_only" to use that')
    else:
        message.context_only = True


# The SDK's default for each option that the worker takes. An option at its default is left out of the message.
_DEFAULTS = {name: SamplingParams.__dataclass_fields__[name].default for name in RULES}


def write_sampling_params(params: SamplingParams, message: inference_pb2.SamplingParams) -> None:
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling_params must be a tailrace.SamplingParams, not {type(params).__name__}")
    values: dict[str, Any] = {}
    for name, default in _DEFAULTS.items():
        value = getattr(params, name)
        if value is not default:
            values[name] = value
    for name in ("stop", "bad"):
        if isinstance(values.get(name), str):
            values[name] = [values[name]]
    if hasattr(params.embedding_bias, "tolist"):  # A tensor or an array.
        values["embedding_bias"] = params.embedding_bias.tolist()
    if isinstance(values.get("logprobs_mode"), str):  # vLLM's names have this ending.
        values["logprobs_mode"] = params.logprobs_mode.removesuffix("_logprobs")
    if (guide := values.pop("guided_decoding", None)) is not None:
        try:
            write_guided_decoding(guide, message.guided_decoding)
        except (TypeError, ValueError) as error:
            raise RequestError(f"guided_decoding is not valid: {error}") from None
    if (outputs := values.pop("additional_model_outputs", None)) is not None:
        _write_additional_outputs(outputs, message)
    if params.logits_dtype is not None:  # It may be torch's own object.
        values["logits_dtype"] = str(params.logits_dtype).removeprefix("torch.")
    if isinstance(params.early_stopping, bool | str):
        if params.early_stopping not in _EARLY_STOPPING:
            raise RequestError(f"early_stopping must be True, False or 'never', not {params.early_stopping!r:.40}")
        values["early_stopping"] = _EARLY_STOPPING[params.early_stopping]
    if params.max_tokens is None:
        values["max_tokens"] = _NO_LIMIT
    for name in ("logprobs", "prompt_logprobs"):  # Older scripts pass True and False.
        if isinstance(values.get(name), bool):
            values[name] = 0 if values[name] else None
    if isinstance(params.seed, int) and -(2**63) <= params.seed < 0:  # The field is unsigned.
        values["seed"] = params.seed + 2**64
    try:
        write_fields(message, values)
    except ValueError as error:
        raise RequestError(str(error)) from None
    if "allowed_token_ids" in values and not message.allowed_token_ids:
        raise RequestError("allowed_token_ids is empty, which would allow no token")
    if "top_k" in values and message.top_k == -1:  # It means the same as 0, which older workers take too.
        message.top_k = 0
    if ("n" in values or "best_of" in values) and not _has_warned_of_greedy_n:
        _warn_of_greedy_n(message)


def _write_additional_outputs(outputs: object, message: inference_pb2.SamplingParams) -> None:
    for each in outputs if isinstance(outputs, list | tuple) else [outputs]:
        output = AdditionalModelOutput(each, gather_context=True) if isinstance(each, str) else each
        if not (isinstance(output, AdditionalModelOutput) and isinstance(output.name, str)):
            raise RequestError(f"additional_model_outputs takes names and AdditionalModelOutputs, not {each!r:.60}")
        try:
            message.additional_model_outputs.add(name=output.name, gather_context=output.gather_context)
        except (TypeError, ValueError) as error:
            raise RequestError(f"additional_model_outputs cannot have {each!r:.80}: {error}") from None


def _warn_of_greedy_n(message: inference_pb2.SamplingParams) -> None:
    """Warns once in a process, and points at the caller's line."""
    global _has_warned_of_greedy_n
    name, count = ("best_of", message.best_of) if message.best_of else ("n", message.n)
    if count <= 1 or message.use_beam_search or not SamplingOptions.from_message(message).is_greedy:
        return
    _has_warned_of_greedy_n = True
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tailrace.", "tqdm.")):
        level, frame = level + 1, frame.f_back
    advice = "set a temperature above 0, and no top_k of 1, to get different ones"
    warnings.warn(f"{name}={count} with greedy sampling gives identical outputs; {advice}", stacklevel=level)


def write_fields(message: Message, values: Mapping[str, Any]) -> None:
    """Sets the values that are not None. A ValueError names the field that cannot hold its value."""
    for name, value in values.items():
        if value is None:
            continue
        try:
            if not message.DESCRIPTOR.fields_by_name[name].is_repeated:
                setattr(message, name, value)
            elif isinstance(getattr(message, name), Mapping):
                getattr(message, name).update(value)
            elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
                getattr(message, name).extend(value)
            else:
                raise TypeError("a list is needed")
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{name} cannot be {value!r:.60}: {error}") from None
