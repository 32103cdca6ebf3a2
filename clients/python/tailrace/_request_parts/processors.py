"""Logits processors: the two interfaces, and how a request names the ones that it wants."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tailrace_rpc.errors import RequestError

if TYPE_CHECKING:
    import torch


class LogitsProcessor(ABC):
    """Edits the logits of each token before it is sampled. Any callable with this signature will do as well."""

    @abstractmethod
    def __call__(
        self,
        req_id: int,
        logits: "torch.Tensor",
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> "torch.Tensor | None":
        """Changes `logits` in place, or returns new ones.

        Args:
            req_id: Differs for each output of each request, so state can be kept by it.
            logits: float32 on the CPU, with the shape [1, 1, vocabulary]. The next token's will overwrite them.
            token_ids: One list, with the prompt and the output so far.
            stream_ptr: Always None.
            client_id: The `request_id` of the request's result.
        """


class BatchedLogitsProcessor(ABC):
    """Like `LogitsProcessor`, with one call for many outputs. Each list has an entry for each of them."""

    @abstractmethod
    def __call__(
        self,
        req_ids: list[int],
        logits: "list[torch.Tensor]",
        token_ids: list[list[list[int]]],
        stream_ptr: int | None,
        client_ids: list[int | None],
    ) -> None:
        """Changes the tensors in place."""


class Processors(NamedTuple):
    """What edits one request's logits."""

    functions: tuple[Callable[..., Any], ...]
    are_batched: bool


def processors_of(own: Any, applies_batched: bool, batched: Callable[..., Any] | None) -> Processors | None:
    """From a request's `logits_processor` and `apply_batched_logits_processor`, and its LLM's batched processor."""
    functions = () if own is None else tuple(own) if isinstance(own, list | tuple) else (own,)
    if not all(map(callable, functions)):
        raise RequestError(f"logits_processor must be a callable or a list of them, not {own!r:.60}")
    if not applies_batched:
        return Processors(functions, are_batched=False) if functions else None
    if functions:
        raise RequestError("logits_processor does not combine with apply_batched_logits_processor")
    if batched is None:
        raise RequestError("apply_batched_logits_processor needs an LLM that was given a batched_logits_processor")
    return Processors((batched,), are_batched=True)
