"""The arguments of a custom post-processor, which is called as `function(output, tokenizer, args, state)`."""

from dataclasses import dataclass, field
from typing import Any

from tailrace_rpc.logprobs import Logprob


@dataclass(kw_only=True, slots=True)
class PostprocOutput:
    """One output so far, as a custom post-processor sees it. The fields are named as in `CompletionOutput`.

    `text_diff` and `token_ids_diff` hold what is new since the last call for this output.
    """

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
    """State that all calls of a custom post-processor for one request share. Keep your own values in `data`."""

    prompt_length: int
    n: int
    streaming: bool
    first_call: bool = True
    data: dict[str, Any] = field(default_factory=dict)
