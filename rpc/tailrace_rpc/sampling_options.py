"""The one table of sampling options: each one's name, default and range, and what it needs of the engine.

The SDK sends the options that are named here, and the worker validates and reads them from here. To add one,
add a field to `tailrace.v1.SamplingParams`, to `SamplingOptions` and to the SDK's `SamplingParams`.
tests/rpc/test_sampling_options.py fails until the three agree.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from tailrace_rpc.capabilities import Capability
from tailrace_rpc.limits import MAX_LOGPROBS, MAX_N, MAX_NGRAM_SIZE
from tailrace_rpc.v1.inference_pb2 import AdditionalModelOutput, GuidedDecodingParams, SamplingParams

HIDDEN_STATES = "hidden_states"  # The one name that `additional_model_outputs` takes.
# An upper bound is a number, or a function of the vocabulary's size.
Bound = float | Callable[[int], float]


@dataclass(frozen=True)
class Rule:
    """What the table says of one option."""

    default: Any
    bounds: tuple[float, Bound] | None  # The least and the most that a number may be. It must also be finite.
    needs: Capability | None  # What the engine must have, for any value but the default.


def _option(default: Any, bounds: tuple[float, Bound] | None = None, needs: Capability | None = None) -> Any:
    metadata = {"rule": Rule(default, bounds, needs)}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


def _last_token_id(vocab_size: int) -> int:
    return vocab_size - 1


def _max_logprobs(vocab_size: int) -> int:
    return min(MAX_LOGPROBS, vocab_size)


@dataclass(kw_only=True, slots=True)
class SamplingOptions:
    """A request's `tailrace.v1.SamplingParams`, with defaults filled in. The proto explains each option."""

    max_tokens: int = _option(32, (1, math.inf))
    n: int = _option(1, (1, MAX_N))
    temperature: float | None = _option(None, (0, math.inf), Capability.SAMPLING)
    top_k: int | None = _option(None, (-1, math.inf), Capability.SAMPLING)
    top_p: float | None = _option(None, (0, 1), Capability.SAMPLING)
    min_p: float = _option(0.0, (0, 1), Capability.SAMPLING)
    seed: int | None = _option(None, needs=Capability.SAMPLING)
    min_tokens: int = _option(0, (0, math.inf), Capability.BANNED_TOKENS)
    repetition_penalty: float = _option(1.0, (1e-6, 1e6), Capability.PENALTIES)
    presence_penalty: float = _option(0.0, (-1e6, 1e6), Capability.PENALTIES)
    frequency_penalty: float = _option(0.0, (-1e6, 1e6), Capability.PENALTIES)
    stop: Sequence[str] = _option(())
    stop_token_ids: Sequence[int] = _option(())
    bad_token_ids: Sequence[int] = _option((), needs=Capability.BANNED_TOKENS)
    end_id: int | None = _option(None, (0, _last_token_id))
    pad_id: int | None = _option(None, (0, _last_token_id))
    logprobs: int | None = _option(None, (0, _max_logprobs), Capability.LOGPROBS)
    prompt_logprobs: int | None = _option(None, (0, _max_logprobs), Capability.PROMPT_LOGPROBS)
    truncate_prompt_tokens: int | None = _option(None, (1, math.inf))
    ignore_eos: bool = _option(False)
    include_stop_str_in_output: bool = _option(False)
    return_context_logits: bool = _option(False, needs=Capability.CONTEXT_LOGITS)
    return_generation_logits: bool = _option(False, needs=Capability.GENERATION_LOGITS)
    detokenize: bool = _option(True)
    add_special_tokens: bool = _option(True)
    skip_special_tokens: bool = _option(True)
    prompt_logits_start: int = _option(0)
    logits_dtype: str = _option("float32")
    guided_decoding: GuidedDecodingParams | None = _option(None, needs=Capability.STEERING)  # noqa: RUF009
    logit_bias: Mapping[int, float] = _option({}, needs=Capability.STEERING)
    embedding_bias: Sequence[float] = _option((), needs=Capability.STEERING)
    allowed_token_ids: Sequence[int] = _option((), needs=Capability.STEERING)
    bad: Sequence[str] = _option((), needs=Capability.STEERING)
    no_repeat_ngram_size: int = _option(0, (0, MAX_NGRAM_SIZE), Capability.STEERING)
    logprobs_mode: str = _option("raw", needs=Capability.PROCESSED_LOGPROBS)
    best_of: int | None = _option(None, (1, MAX_N))
    use_beam_search: bool = _option(False, needs=Capability.BEAM_SEARCH)
    length_penalty: float = _option(0.0, (-10, 10))
    early_stopping: int = _option(1, (0, 2))
    additional_model_outputs: Sequence[AdditionalModelOutput] = _option((), needs=Capability.HIDDEN_STATES)

    @classmethod
    def from_message(cls, message: SamplingParams) -> Self:
        options = cls(**{descriptor.name: value for descriptor, value in message.ListFields()})
        if options.top_k == -1:  # vLLM's other way to say "all tokens". An engine sees only 0.
            options.top_k = 0
        return options

    @property
    def effective_temperature(self) -> float:
        """With no temperature, sampling is greedy unless `top_k` or `top_p` is set, as in TensorRT-LLM."""
        if self.temperature is not None:
            return self.temperature
        return 0.0 if self.top_k is None and self.top_p is None else 1.0

    @property
    def width(self) -> int:
        """How many outputs or beams the best `n` are chosen from."""
        return self.best_of or self.n

    @property
    def ranks_samples(self) -> bool:
        """Whether the client chooses among `best_of` whole outputs."""
        return (self.best_of or 1) > 1 and not self.use_beam_search

    @property
    def return_context_hidden_states(self) -> bool:
        return any(each.gather_context for each in self.additional_model_outputs)

    @property
    def is_greedy(self) -> bool:
        return self.effective_temperature == 0 or self.top_k == 1


def sequence_count(params: SamplingParams) -> int:
    """How many outputs the worker generates: `n`, or `best_of` if the client is to choose among them.

    The worker refuses numbers that are out of range. Until it does, any safe value serves.
    """
    count = params.n if params.use_beam_search else max(params.n, params.best_of)
    return count if 0 < count <= MAX_N else 1


RULES: dict[str, Rule] = {option.name: option.metadata["rule"] for option in fields(SamplingOptions)}
