"""Prepares a finished request's state for pickling or deep copying, by leaving out all that ties it to a worker.

The states made here still view the original's logits. Those bytes are copied once, by the pickling or the deep copy.
"""

import copy
from functools import partial
from typing import Any, Self, TypeVar

from tailrace_rpc.datapath.ledger import LogitsBuffer, OutputState, RequestState
from tailrace_rpc.v1.inference_pb2 import GenerateRequest

T = TypeVar("T")

_REQUEST_FIELDS = (
    *("id", "prompt", "prompt_token_ids", "cached_tokens", "aborted", "done"),
    *("submitted_at", "first_token_at", "finished_at", "prefill_seconds"),
)
_OUTPUT_FIELDS = (
    "tokens",
    "texts",
    "results",
    "logprobs",
    "prompt_logprobs",
    "finish",
    "hidden_dtype",
    "version_changes",
)


class _PlainMemory:
    """Logits in any buffer. A pickle or a deep copy of it has them in a bytearray of its own."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def mark_filled(self, size: int) -> None:
        pass

    def view(self, size: int) -> memoryview:
        return memoryview(self._data)[:size]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (bytearray(self._data),)

    def __deepcopy__(self, memo: object) -> Self:
        return type(self)(bytearray(self._data))


def request_to_pickle(state: RequestState) -> RequestState:
    """It has no outputs, because each `CompletionOutput` brings its own."""
    plain = RequestState(GenerateRequest(), state.streaming)
    plain.outputs = []
    for name in _REQUEST_FIELDS:
        setattr(plain, name, getattr(state, name))
    if state.error:
        plain.error = partial(copy.copy, state.error())
    if state.context_logits and state.cached_tokens is not None:
        plain.context_logits = _logits_to_pickle(state.context_logits, state.context_logits.max_rows)
    return plain


def output_to_pickle(output: OutputState) -> OutputState:
    plain = OutputState([], output.logits_dtype)
    for name in _OUTPUT_FIELDS:
        setattr(plain, name, getattr(output, name))
    if output.logits:
        plain.logits = _logits_to_pickle(output.logits, len(output.tokens))
    if output.hidden_states:
        plain.hidden_states = _logits_to_pickle(output.hidden_states, len(output.tokens))
    if context := output.context_hidden_states:
        plain.context_hidden_states = _logits_to_pickle(context, context.max_rows)
    return plain


def shallow_copy(view: T) -> T:
    """What `copy.copy` gives for a class with no `__getstate__`: one more view of the same state."""
    other = object.__new__(type(view))
    vars(other).update(vars(view))
    return other


def _logits_to_pickle(buffer: LogitsBuffer, rows: int) -> LogitsBuffer:
    def filled(size: int) -> _PlainMemory:
        if isinstance(buffer.memory, _PlainMemory):  # Outputs that share it then share its copy too.
            return buffer.memory
        return _PlainMemory(buffer.memory.view(size) if size else b"")

    return LogitsBuffer(filled, rows, buffer.columns, buffer.dtype)
