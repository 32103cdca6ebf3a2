"""A request in the form that the worker runs: valid, tokenized, and with every default filled in."""

from dataclasses import dataclass

from tailrace_executor.engine import AdapterSource, Sampling
from tailrace_rpc.internal.v1.processes_pb2 import TextJob
from tailrace_rpc.internal.v1.ticket_pb2 import Ticket


@dataclass(kw_only=True, slots=True)
class LogitsPlan:
    """The room that a request needs in its client's arena. A count of 0 rows means that it needs no such region."""

    dtype: str = "float32"
    context_rows: int = 0
    generation_rows: int = 0  # For each output.
    prompt_logprob_rows: int = 0  # For each output. Small prompt logprobs travel in frames, and need none.
    total_bytes: int = 0


@dataclass(kw_only=True, slots=True)
class Plan:
    prompt: list[int]
    returns_prompt: bool  # The worker tokenized or truncated the prompt, so the client is sent the ids.
    n: int
    max_tokens: int
    sampling: Sampling
    end_token_ids: frozenset[int]  # Every token that ends an output.
    stop_token_ids: frozenset[int]  # Those of `end_token_ids` that the request named. They become a `stop_reason`.
    cache_salt: str
    adapter: AdapterSource | None
    logprobs: int | None
    prompt_logprobs: int | None
    prompt_logits_start: int  # Never negative.
    logits: LogitsPlan
    text: TextJob | None  # None where the postprocessor has nothing to do but send the tokens.
    context_only: bool  # The first half of a split request.
    ticket: Ticket | None  # Set for the second half.
