"""A request's options, and their messages. Ranges are the worker's to check, for every language alike."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from tailrace_rpc.auth.keys import StrPath
from tailrace_rpc.errors import RequestError
from tailrace_rpc.sampling_options import RULES
from tailrace_rpc.v1 import inference_pb2

_NO_LIMIT = 2**31 - 1


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to choose tokens, when to stop, and what to return. It is copied when a request is submitted.

    Sampling is greedy when `temperature`, `top_k` and `top_p` are all None, or `temperature` is 0.
    `max_tokens=None` goes on to the end of the context.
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
    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    # Scripts for TensorRT-LLM often pass these. Any value but the default is refused.
    use_beam_search: bool = False
    length_penalty: None = None
    logits_processor: None = None
    guided_decoding: None = None

    def __post_init__(self) -> None:
        if refusal := _refusal(self):
            raise ValueError(refusal)


@dataclass(frozen=True)
class PostprocParams:
    """Picks one of the `LLM`'s `post_processors` by name. `args` is anything that JSON can hold."""

    name: str
    args: Any = None


@dataclass(frozen=True)
class LoRARequest:
    """Picks an adapter: by name among the worker's `lora_dir`, or with the admin scope by folder or Hugging Face name.

    The worker tells adapters apart by their files, so `lora_int_id` is for the caller's own use.
    """

    lora_name: str
    lora_int_id: int = 0
    lora_path: StrPath = ""


def adapter_path(path: StrPath | None) -> str:
    """The worker's current folder need not be the caller's."""
    path = os.path.expanduser(path or "")
    return os.path.abspath(path) if os.path.isdir(path) else path


@dataclass(slots=True)
class DisaggregatedParams:
    """Runs one half of a request: "context_only" on one `LLM`, then "generation_only" on another with the same key.

    Take the second half's from `outputs[0].disaggregated_params` of the first. `opaque_state` is its ticket.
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


def _refusal(params: SamplingParams) -> str | None:
    if params.use_beam_search or params.length_penalty is not None:
        return "beam search (use_beam_search, length_penalty) is not supported"
    for name in ("logits_processor", "guided_decoding"):
        if getattr(params, name) is not None:
            return f"{name} is not supported"
    return None


def write_sampling_params(params: SamplingParams, message: inference_pb2.SamplingParams) -> None:
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling_params must be a tailrace.SamplingParams, not {type(params).__name__}")
    if refusal := _refusal(params):
        raise RequestError(refusal)
    values = {name: value for name, default in _DEFAULTS.items() if (value := getattr(params, name)) is not default}
    if isinstance(params.stop, str):
        values["stop"] = [params.stop]
    if params.logits_dtype is not None:  # It may be torch's own object.
        values["logits_dtype"] = str(params.logits_dtype).removeprefix("torch.")
    if params.max_tokens is None:
        values["max_tokens"] = _NO_LIMIT
    for name in ("logprobs", "prompt_logprobs"):  # Older scripts pass True and False.
        if isinstance(values.get(name), bool):
            values[name] = 0 if values[name] else None
    if isinstance(params.seed, int) and -(2**63) <= params.seed < 0:
        values["seed"] = params.seed + 2**64
    try:
        write_fields(message, values)
    except ValueError as error:
        raise RequestError(str(error)) from None


def write_fields(message: Message, values: Mapping[str, Any]) -> None:
    """Sets the values that are not None. A ValueError names the field that cannot hold its value."""
    for name, value in values.items():
        if value is None:
            continue
        try:
            if not message.DESCRIPTOR.fields_by_name[name].is_repeated:
                setattr(message, name, value)
            elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
                getattr(message, name).extend(value)
            else:
                raise TypeError("a list is needed")
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{name} cannot be {value!r:.60}: {error}") from None
