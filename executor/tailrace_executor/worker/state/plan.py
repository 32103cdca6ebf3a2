"""A request in the form that the worker runs: valid, tokenized, and with every default filled in."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace_executor.engine import AdapterSource, BeamOptions, PromptImage, Sampling
from tailrace_executor.steering.rules import Rules
from tailrace_rpc.internal.v1.processes_pb2 import TextJob
from tailrace_rpc.internal.v1.ticket_pb2 import Ticket


@dataclass(kw_only=True, slots=True)
class LogitsPlan:
    """The room that a request needs in its client's arena. A count of 0 rows means that it needs no such region."""

    dtype: str = "float32"
    context_rows: int = 0
    generation_rows: int = 0  # For each output.
    context_hidden_rows: int = 0
    generation_hidden_rows: int = 0  # For each output.
    prompt_logprob_rows: int = 0  # For each output. Small prompt logprobs travel in frames, and need none.
    editable: bool = False  # Each output has one more row, of float32, for the caller's logits processors.
    total_bytes: int = 0


def token_array(ids: Iterable[int] = ()) -> "array[int]":
    """Four bytes for each id, where a list takes forty."""
    return array("i", ids)


@dataclass(kw_only=True, slots=True)
class Plan:
    """It is compact, since a worker may hold many thousands. The defaults are those of `UNPLANNED`."""

    prompt: "array[int]" = field(default_factory=token_array)
    images: tuple[PromptImage, ...] = ()  # Emptied when the request ends.
    returns_prompt: bool = False  # The worker tokenized or truncated the prompt, so the client is sent the ids.
    n: int = 0  # How many outputs to generate. With `best_of`, the client keeps only some.
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)  # Without its `bad_token_ids`.
    bad_token_ids: Sequence[int] = ()
    end_token_ids: Sequence[int] = ()  # Every token that ends an output.
    stop_token_ids: Sequence[int] = ()  # Those of `end_token_ids` that the request named. They become a `stop_reason`.
    cache_salt: str = ""
    adapter: AdapterSource | None = None
    rules: Rules | None = None
    beam_search: BeamOptions | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logits_start: int = 0  # Never negative.
    logits: LogitsPlan = field(default_factory=LogitsPlan)
    text: TextJob | None = None  # None where the postprocessor has nothing to do but send the tokens.
    context_only: bool = False  # The first half of a split request.
    ticket: Ticket | None = None  # Set for the second half.


UNPLANNED = Plan()  # Stands in for the plan of a request that has only just arrived.


class SequenceInputs(NamedTuple):
    """The large parts of a plan, in the types that an engine takes. A request's sequences share one."""

    prompt: list[int]
    sampling: Sampling
    end_token_ids: frozenset[int]
