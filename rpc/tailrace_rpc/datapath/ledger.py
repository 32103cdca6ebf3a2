"""The ledger: the state of one client's unfinished requests, and the threads and coroutines that wait for them.

Invariants:
- A request's state only grows, under the ledger's lock, and is fixed once `done` is set.
- `done` is set once. Whatever arrives for the request afterwards is dropped.
- Nothing here forms a reference cycle, so logits are released as soon as the caller drops its last reference.
"""

import asyncio
import contextlib
import copy
import os
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, Protocol

from tailrace_rpc.errors import EngineDeadError, TailraceError
from tailrace_rpc.limits import ITEM_BYTES, MAX_LOGPROBS, MAX_N
from tailrace_rpc.logprobs import LogprobTable
from tailrace_rpc.output_ids import make_output_id, request_id_of
from tailrace_rpc.v1.inference_pb2 import (
    FINISH_REASON_CANCELLED,
    Finish,
    GenerateRequest,
    PostprocResult,
    SamplingParams,
)

# A future for a coroutine, or a function that must not block. Each is woken once.
Waiter = asyncio.Future[None] | Callable[[], object]
# Every waiter gets a new exception, because a shared one would collect all the callers' tracebacks.
ErrorFactory = Callable[[], TailraceError]


class Memory(Protocol):
    """Where logits live: a region of the arena, or private memory when results come over gRPC."""

    def mark_filled(self, size: int) -> None: ...
    def view(self, size: int) -> Any: ...


Matrix = Literal["logits", "hidden_states"]  # Also the fields of GenerateResponse that take a LogitsChunk.


class LogitsBuffer:
    """Room for up to `max_rows` rows of logits, or of hidden states."""

    def __init__(self, allocate: Callable[[int], Memory], max_rows: int, columns: int, dtype: str) -> None:
        if dtype not in ITEM_BYTES:
            raise ValueError(f"logits cannot have the type {dtype!r}")
        self.max_rows, self.columns, self.dtype = max_rows, columns, dtype
        self.row_bytes = columns * ITEM_BYTES[dtype]
        self.memory = allocate(max_rows * self.row_bytes)
        self.tensor: Any = None  # The SDK's latest torch view of `memory`, cached until the row count changes.

    def mark_filled(self, rows: int) -> None:
        self.memory.mark_filled(rows * self.row_bytes)


class OutputState:
    """Everything that has arrived so far for one of a request's `n` outputs."""

    __slots__ = (
        "context_hidden_states",
        "editable_logits",
        "finish",
        "hidden_dtype",
        "hidden_states",
        "logits",
        "logits_dtype",
        "logprobs",
        "on_update",
        "prompt_logprobs",
        "results",
        "texts",
        "tokens",
        "version_changes",
    )

    def __init__(self, on_update: list[Waiter], logits_dtype: str) -> None:
        self.logits_dtype = logits_dtype  # Empty unless the request asked for generation logits.
        self.on_update = on_update  # The same list as `RequestState.on_update`.
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self.results: list[PostprocResult] = []  # What the request's custom post-processor returned.
        self.logprobs: LogprobTable | None = None
        self.prompt_logprobs: LogprobTable | None = None
        self.logits: LogitsBuffer | None = None
        self.editable_logits: LogitsBuffer | None = None  # The one row that logits processors are given.
        self.hidden_dtype = ""  # Empty unless the request asked for hidden states.
        self.hidden_states: LogitsBuffer | None = None
        self.context_hidden_states: LogitsBuffer | None = None  # The request's, from when they are whole.
        # The index of each token whose weight version differs from the one before, and that version. It starts at 0.
        self.version_changes: tuple[tuple[int, int], ...] = ()
        self.finish: Finish | None = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle from an earlier release lacks the newer slots."""
        OutputState.__init__(self, [], "")
        for name, value in state[1].items():
            setattr(self, name, value)

    def expect_version(self, version: int) -> None:
        """Call this before adding tokens that this version of the weights made."""
        if version != (self.version_changes[-1][1] if self.version_changes else 0):
            self.version_changes += ((len(self.tokens), version),)

    def version_runs(self, first: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Divides the tokens from `first` to `stop` by weight version, and gives each run's start, stop and version."""
        version = 0
        for start, next_version in (*self.version_changes, (stop, 0)):
            if first < (end := min(start, stop)):
                yield first, end, version
                first = end
            version = next_version

    def add_result(self, result: PostprocResult) -> None:
        self.results.append(copy.deepcopy(result))  # The original would keep its whole frame alive.

    def add_scores(self, rows: bytes, *, prompt: bool) -> None:
        table = self.prompt_logprobs if prompt else self.logprobs
        if table is not None:
            table.add(rows)


class RequestState:
    def __init__(self, request: GenerateRequest, streaming: bool) -> None:
        params = request.sampling_params
        self.id = 0  # Assigned by `Ledger.open`.
        self.streaming = streaming
        self.unwatched = False  # True if the caller sees only the final result, so the worker may hold tokens back.
        # The worker's Inference service sets these two, which are described in `Submission`.
        self.from_admin = False
        self.connection = ""
        self.is_chat, self.tools_json = request.HasField("chat"), request.chat.tools_json
        self.context_only = request.disaggregated_params.context_only
        self.prompt = request.prompt if request.HasField("prompt") else None
        self.prompt_token_ids = array("i", request.prompt_token_ids.ids[:])  # A tenth of the size of a list.
        self.on_update: list[Waiter] = []  # Woken by a new token, or by the end of an output or of the request.
        self.on_done: list[Waiter] = []
        # The worker refuses options that are out of range. Until it does, any safe value serves here.
        self.outputs = [new_output(params, self.on_update) for _ in range(params.n if 0 < params.n <= MAX_N else 1)]
        # What the worker's results are added to. They are the outputs, unless `best_of.py` is to choose among more.
        self.candidates = self.outputs
        self.choose_outputs: Callable[[RequestState], None] | None = None  # Called when all of them have ended.
        self.processors: object = None  # The SDK's logits processors for this request, if it has any.
        self.unfinished = 0  # Of `candidates`, from when the request is opened.
        self.sender: int | None = None  # The id of the postprocessor that sends its frames. Known once accepted.
        self.cached_tokens: int | None = None  # Known once the prompt has been computed.
        self.context_logits: LogitsBuffer | None = None
        self.context_hidden_states: LogitsBuffer | None = None
        self.aborted = False
        self.error: ErrorFactory | None = None
        self.done = False
        # These three are on this process's monotonic clock.
        self.submitted_at = time.monotonic()
        self.first_token_at: float | None = None
        self.finished_at: float | None = None
        self.prefill_seconds = 0.0  # From leaving the worker's queue to the first token, as the worker measured it.

    def mark_prefilled(self, cached_tokens: int, prefill_seconds: float) -> None:
        """The worker says this at once, even where it holds the tokens themselves back."""
        self.prefill_seconds, self.first_token_at = prefill_seconds, time.monotonic()
        self.cached_tokens = cached_tokens
        if self.context_hidden_states:
            for output in self.outputs:
                output.context_hidden_states = self.context_hidden_states

    def buffer(self, matrix: Matrix, index: int | None) -> LogitsBuffer | None:
        """That of output `index`, or of the prompt for None."""
        if index is None:
            return self.context_logits if matrix == "logits" else self.context_hidden_states
        output = self.outputs[index]
        return output.logits if matrix == "logits" else output.hidden_states


def new_output(params: SamplingParams, on_update: list[Waiter]) -> OutputState:
    dtype = params.logits_dtype if params.logits_dtype in ITEM_BYTES else "float32"
    output = OutputState(on_update, dtype if params.return_generation_logits else "")
    if params.additional_model_outputs:
        output.hidden_dtype = dtype
    if params.HasField("logprobs"):
        output.logprobs = _logprob_table(params.logprobs)
    if params.HasField("prompt_logprobs"):
        output.prompt_logprobs = _logprob_table(params.prompt_logprobs)
    return output


def _logprob_table(top: int) -> LogprobTable:
    return LogprobTable(min(max(top, 0), MAX_LOGPROBS))


class Ledger:
    """Make changes while holding `lock`, then release it and call `wake` to notify the waiters."""

    def __init__(self) -> None:
        self.requests: dict[int, RequestState] = {}
        self.outputs: dict[int, OutputState] = {}  # Unfinished outputs, by output id.
        self.vocab_size = self.hidden_size = 0  # Set once the client has attached.
        self.death_reason: str | None = None  # Once set, new requests fail with this as an EngineDeadError.
        self.lock = threading.RLock()  # A signal handler may call in while its thread holds the lock.
        self._pid = os.getpid()
        self.last_id = 0
        self._to_wake: list[Waiter] = []

    @property
    def is_in_forked_child(self) -> bool:
        return os.getpid() != self._pid

    @property
    def is_locked_by_this_thread(self) -> bool:
        held: bool = self.lock._is_owned()  # type: ignore[attr-defined]
        return held

    def check_process(self) -> None:
        """Call this before taking the lock: a forked child may have inherited the lock in its locked state."""
        if self.is_in_forked_child:
            raise TailraceError("this LLM belongs to the process that forked this one; make a new one here")

    def check_alive(self) -> None:
        self.check_process()
        if self.death_reason:
            raise EngineDeadError(self.death_reason)

    def open(self, state: RequestState) -> None:
        """Gives the request the next id, and starts to track it."""
        self.check_alive()
        self.last_id = state.id = self.last_id + 1
        self.requests[state.id] = state
        state.unfinished = len(state.candidates)
        for index, output in enumerate(state.candidates):
            self.outputs[make_output_id(state.id, index)] = output

    def cancel(self, state: RequestState) -> None:
        """Ends the request's unfinished outputs as cancelled, without waiting for the worker."""
        for index in range(len(state.candidates)):
            self.end_output(make_output_id(state.id, index), Finish(reason=FINISH_REASON_CANCELLED))

    def queue_wakeups(self, waiters: list[Waiter]) -> None:
        """Empties `waiters` into the list that the next `wake` notifies."""
        self._to_wake += waiters
        waiters.clear()

    def end_output(self, output_id: int, finish: Finish) -> RequestState | None:
        """If this was the request's last unfinished output, closes the request and returns it."""
        if (output := self.outputs.pop(output_id, None)) is None:
            return None
        output.finish = Finish()
        output.finish.CopyFrom(finish)
        state = self.requests[request_id_of(output_id)]
        self.queue_wakeups(state.on_update)
        state.unfinished -= 1
        if state.unfinished:
            return None
        self.close(state)
        return state

    def close(self, state: RequestState, error: ErrorFactory | None = None) -> None:
        """Ends the request, as failed if `error` is given, and stops tracking it."""
        del self.requests[state.id]
        for index, output in enumerate(state.candidates):
            self.outputs.pop(make_output_id(state.id, index), None)
            output.editable_logits = None
            for buffer in (output.logits, output.hidden_states):
                if buffer:
                    buffer.mark_filled(len(output.tokens))
        for buffer in (state.context_logits, state.context_hidden_states):
            if buffer and state.cached_tokens is not None:
                buffer.mark_filled(buffer.max_rows)
        if state.choose_outputs and not error:
            state.choose_outputs(state)
        state.candidates, state.processors = state.outputs, None
        state.finished_at, state.error, state.done = time.monotonic(), error, True
        self.queue_wakeups(state.on_update)
        self.queue_wakeups(state.on_done)

    def fail_all(self) -> None:
        """Fails every unfinished request with `death_reason`."""
        with self.lock:
            for state in list(self.requests.values()):
                self.close(state, partial(EngineDeadError, self.death_reason))
        self.wake()

    def wake(self) -> None:
        """Notifies the queued waiters, with one call into each event loop. Call it without holding the lock."""
        if not self._to_wake:
            return
        with self.lock:
            waiters, self._to_wake = self._to_wake, []
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for waiter in waiters:
            if isinstance(waiter, asyncio.Future):
                by_loop.setdefault(waiter.get_loop(), []).append(waiter)
            else:
                waiter()
        for loop, futures in by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
