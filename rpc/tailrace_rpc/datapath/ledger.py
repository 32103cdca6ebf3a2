"""The state of one client's unfinished requests, and the waking of those who wait for them.

Invariants:
- A request's state only grows, under the ledger's lock, and is fixed once `done` is set.
- `done` is set once. Whatever arrives for the request afterwards is dropped.
- Nothing here forms a reference cycle, so logits are released as soon as the caller lets go.
"""

import asyncio
import contextlib
import copy
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from tailrace_rpc.errors import EngineDeadError, TailraceError
from tailrace_rpc.limits import INDEX_BITS, ITEM_BYTES, MAX_LOGPROBS, MAX_N
from tailrace_rpc.logprobs import LogprobTable
from tailrace_rpc.v1.inference_pb2 import FINISH_REASON_CANCELLED, Finish, GenerateRequest, PostprocResult

# A future for a coroutine, or a function that must not block. Each is woken once.
Waiter = asyncio.Future[None] | Callable[[], object]
# Each waiter raises an exception of its own: a shared one would collect every caller's frames.
ErrorFactory = Callable[[], TailraceError]


class Memory(Protocol):
    def mark_filled(self, size: int) -> None: ...
    def view(self, size: int) -> Any: ...


class LogitsBuffer:
    """Room for up to `max_rows` rows of logits."""

    def __init__(self, allocate: Callable[[int], Memory], max_rows: int, columns: int, dtype: str) -> None:
        if dtype not in ITEM_BYTES:
            raise ValueError(f"logits cannot have the type {dtype!r}")
        self.max_rows, self.columns, self.dtype = max_rows, columns, dtype
        self.row_bytes = columns * ITEM_BYTES[dtype]
        self.memory = allocate(max_rows * self.row_bytes)
        self.tensor: Any = None  # The latest that the SDK has made of it.


class OutputState:
    """What has arrived of one output."""

    __slots__ = (
        "finish",
        "logits",
        "logits_dtype",
        "logprobs",
        "on_news",
        "prompt_logprobs",
        "results",
        "texts",
        "tokens",
    )

    def __init__(self, on_news: list[Waiter], logits_dtype: str) -> None:
        self.logits_dtype = logits_dtype  # Empty unless they were asked for.
        self.on_news = on_news  # Its request's list.
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self.results: list[PostprocResult] = []
        self.logprobs: LogprobTable | None = None
        self.prompt_logprobs: LogprobTable | None = None
        self.logits: LogitsBuffer | None = None
        self.finish: Finish | None = None

    def add_result(self, result: PostprocResult) -> None:
        self.results.append(copy.deepcopy(result))  # The original would keep its whole frame alive.

    def add_scores(self, rows: bytes, *, prompt: bool) -> None:
        if (own := self.prompt_logprobs if prompt else self.logprobs) is not None:
            own.add(rows)


class RequestState:
    def __init__(self, request: GenerateRequest, streaming: bool) -> None:
        params = request.sampling_params
        self.id = 0
        self.streaming = streaming
        self.unwatched = False  # The caller gets to see it only once it is done.
        self.from_admin = False  # Set by the worker's Inference service, for a call with admin rights.
        self.context_only = request.disaggregated_params.context_only
        self.prompt = request.prompt if request.HasField("prompt") else None
        self.prompt_token_ids = list(request.prompt_token_ids.ids)
        self.on_news: list[Waiter] = []
        self.on_done: list[Waiter] = []
        # Options out of range are the worker's to refuse.
        dtype = params.logits_dtype if params.logits_dtype in ITEM_BYTES else "float32"
        self.outputs = [
            OutputState(self.on_news, dtype if params.return_generation_logits else "")
            for _ in range(params.n if 0 < params.n <= MAX_N else 1)
        ]
        for name in ("logprobs", "prompt_logprobs"):
            for output in self.outputs if params.HasField(name) else ():
                setattr(output, name, LogprobTable(min(max(getattr(params, name), 0), MAX_LOGPROBS)))
        self.unfinished = len(self.outputs)
        self.sender: int | None = None  # Known once the worker has accepted it.
        self.cached_tokens: int | None = None  # Known once the prompt has been computed.
        self.context_logits: LogitsBuffer | None = None
        self.aborted = False
        self.error: ErrorFactory | None = None
        self.done = False


class Ledger:
    """Change it under `lock`, then call `wake`, which wakes each event loop once however many wait on it."""

    def __init__(self) -> None:
        self.requests: dict[int, RequestState] = {}
        self.outputs: dict[int, OutputState] = {}  # Unfinished outputs, by output id.
        self.vocab_size = 0  # The worker's, once attached.
        self.death: str | None = None
        self.lock = threading.RLock()  # A signal handler may call in while its thread holds this.
        self._pid = os.getpid()
        self.last_id = 0
        self._due: list[Waiter] = []

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._pid

    @property
    def held_here(self) -> bool:
        held: bool = self.lock._is_owned()  # type: ignore[attr-defined]
        return held

    def check_process(self) -> None:
        """Comes before taking the lock, which a forked child may have inherited held."""
        if self.inherited:
            raise TailraceError("this LLM belongs to the process that forked this one; make a new one here")

    def check_alive(self) -> None:
        self.check_process()
        if self.death:
            raise EngineDeadError(self.death)

    def open(self, state: RequestState) -> None:
        self.check_alive()
        self.last_id = state.id = self.last_id + 1
        self.requests[state.id] = state
        for index, output in enumerate(state.outputs):
            self.outputs[state.id << INDEX_BITS | index] = output

    def cancel(self, state: RequestState) -> None:
        """Ends, here and now, the outputs that have not ended."""
        for index in range(len(state.outputs)):
            self.end_output(state.id << INDEX_BITS | index, Finish(reason=FINISH_REASON_CANCELLED))

    def announce(self, waiters: list[Waiter]) -> None:
        self._due += waiters
        waiters.clear()

    def end_output(self, output_id: int, finish: Finish) -> RequestState | None:
        """Returns the request if this was its last output."""
        if (output := self.outputs.pop(output_id, None)) is None:
            return None
        output.finish = Finish()
        output.finish.CopyFrom(finish)
        state = self.requests[output_id >> INDEX_BITS]
        self.announce(state.on_news)
        state.unfinished -= 1
        if state.unfinished:
            return None
        self.close(state)
        return state

    def close(self, state: RequestState, error: ErrorFactory | None = None) -> None:
        del self.requests[state.id]
        for index, output in enumerate(state.outputs):
            self.outputs.pop(state.id << INDEX_BITS | index, None)
            if output.logits:
                output.logits.memory.mark_filled(len(output.tokens) * output.logits.row_bytes)
        if state.context_logits and state.cached_tokens is not None:
            state.context_logits.memory.mark_filled(state.context_logits.max_rows * state.context_logits.row_bytes)
        state.error, state.done = error, True
        self.announce(state.on_news)
        self.announce(state.on_done)

    def fail_all(self) -> None:
        """After the worker's death."""
        with self.lock:
            for state in list(self.requests.values()):
                self.close(state, partial(EngineDeadError, self.death))
        self.wake()

    def wake(self) -> None:
        """Called without the lock, after changes."""
        if not self._due:
            return
        with self.lock:
            due, self._due = self._due, []
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for waiter in due:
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
