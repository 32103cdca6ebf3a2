"""What a post-processor is given. It is called as `function(output, tokenizer, args, state)`."""

from dataclasses import dataclass, field
from typing import Any

from tailrace_rpc.logprobs import Logprob


@dataclass(kw_only=True, slots=True)
class PostprocOutput:
    """One output so far, with the names of `CompletionOutput`. A `_diff` is what is new since the last call."""

    index: int
    text: str = ""
    text_diff: str = ""
    token_ids: list[int] = field(default_factory=list)
    token_ids_diff: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)  # Empty unless asked for.
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass(kw_only=True, slots=True)
class PostprocState:
    """Shared by all the calls for one request."""

    prompt_length: int
    n: int
    streaming: bool
    first_call: bool = True
    data: dict[str, Any] = field(default_factory=dict)  # The post-processor's own.
