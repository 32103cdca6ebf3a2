"""What the caller holds: views of a request's state.

Until it is iterated, a view shows all that has arrived. Iterating freezes it at each step, so that
text, tokens, logprobs and logits agree with each other while more arrives behind them.
"""

import asyncio
import contextlib
import math
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from tailrace._params import DisaggregatedParams
from tailrace_rpc.datapath.ledger import Ledger, LogitsBuffer, OutputState, RequestState, Waiter
from tailrace_rpc.logprobs import Logprob, LogprobRows
from tailrace_rpc.v1.inference_pb2 import Finish
from tailrace_rpc.wire import FINISH_REASONS, stop_reason, unpack_result

if TYPE_CHECKING:
    import torch


class _Mark(NamedTuple):
    """How much of an output there was at some moment."""

    tokens: int
    texts: int
    results: int
    finish: Finish | None


_START = _Mark(0, 0, 0, None)


def _tensor(matrix: LogitsBuffer, rows: int) -> "torch.Tensor":
    """The first rows, with no copy, and with storage of just that size."""
    import torch

    tensor: torch.Tensor | None = matrix.tensor
    if tensor is None or len(tensor) != rows:
        dtype = getattr(torch, matrix.dtype)
        if not rows:
            return torch.empty(0, matrix.columns, dtype=dtype)
        memory = matrix.memory.view(rows * matrix.row_bytes)
        tensor = matrix.tensor = torch.frombuffer(memory, dtype=dtype).view(rows, matrix.columns)
    return tensor


class LogprobTensors(NamedTuple):
    """One row for each position. Ids and ranks are int32, logprobs float32; each tensor has memory of its own."""

    token_ids: "torch.Tensor"  # [rows]: the actual tokens.
    logprobs: "torch.Tensor"
    ranks: "torch.Tensor"
    top_token_ids: "torch.Tensor"  # [rows, k]: the likeliest, in falling order.
    top_logprobs: "torch.Tensor"


def _logprob_tensors(rows: LogprobRows) -> LogprobTensors:
    import torch

    ids, values = rows["token_ids"], rows["values"]
    parts = (ids[:, 0], values[:, 0], rows["rank"], ids[:, 1:], values[:, 1:])
    return LogprobTensors(*(torch.from_numpy(part.copy()) for part in parts))


class CompletionOutput:
    """One of a request's `n` outputs. A `_diff` holds what the latest step of an iteration added."""

    def __init__(self, index: int, output: OutputState, ledger: Ledger) -> None:
        self.index = index
        self._output = output
        self._ledger = ledger
        self._frozen: _Mark | None = None
        self._before = _START
        self._split: DisaggregatedParams | None = None

    @property
    def text(self) -> str:
        return "".join(self._output.texts[: self._shown.texts])

    @property
    def text_diff(self) -> str:
        return "".join(self._output.texts[self._before.texts : self._shown.texts])

    @property
    def token_ids(self) -> list[int]:
        return self._output.tokens[: self.length]

    @property
    def token_ids_diff(self) -> list[int]:
        return self._output.tokens[self._before.tokens : self.length]

    @property
    def length(self) -> int:
        return self._shown.tokens

    @property
    def finish_reason(self) -> str | None:
        """One of "stop", "length", "cancelled" and "not_finished"; None until the end, and after a failure."""
        finish = self._shown.finish
        return FINISH_REASONS[finish.reason] if finish else None

    @property
    def stop_reason(self) -> int | str | None:
        """The entry of `stop` or `stop_token_ids` that ended the output."""
        return stop_reason(self._shown.finish)

    @property
    def disaggregated_params(self) -> DisaggregatedParams | None:
        """After a context-only request: what the generation-only one needs."""
        if self._split is None and (finish := self._shown.finish) and finish.ticket:
            self._split = DisaggregatedParams("context_only", finish.ticket)
        return self._split

    @property
    def postprocess_result(self) -> Any:
        """What the request's post-processor last returned; in a step of an iteration, None if that is not new."""
        count = self._shown.results
        is_new = count > (self._before.results if self._frozen else 0)
        return unpack_result(self._output.results[count - 1]) if is_new else None

    @property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        """For each token, it and the likeliest ones. None unless asked for."""
        table = self._output.logprobs
        return None if table is None else table.dicts(0, self.length)

    @property
    def logprobs_diff(self) -> list[dict[int, Logprob]] | None:
        table = self._output.logprobs
        return None if table is None else table.dicts(self._before.tokens, self.length)

    @property
    def logprob_tensors(self) -> LogprobTensors | None:
        """`logprobs` without the dicts."""
        table = self._output.logprobs
        return None if table is None else _logprob_tensors(table.rows(0, self.length))

    @property
    def prompt_logprobs(self) -> list[dict[int, Logprob]] | None:
        """Entry i scores prompt token `prompt_logits_start` + i + 1, and the last entry the first generated token."""
        table = self._output.prompt_logprobs
        return None if table is None else table.dicts(0, len(table) if self.length else 0)

    @property
    def prompt_logprob_tensors(self) -> LogprobTensors | None:
        """`prompt_logprobs` without the dicts."""
        table = self._output.prompt_logprobs
        return None if table is None else _logprob_tensors(table.rows(0, len(table) if self.length else 0))

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum over the generated tokens. None unless `logprobs` was asked for."""
        table = self._output.logprobs
        return None if table is None else math.fsum(table.rows(0, self.length)["values"][:, 0].tolist())

    @property
    def generation_logits(self) -> "torch.Tensor | None":
        """[tokens, vocabulary], the caller's to keep and to change. None unless asked for."""
        if self._output.logits:
            return _tensor(self._output.logits, self.length)
        if not self._output.logits_dtype:
            return None
        import torch

        # The worker has yet to take the request, or never did.
        return torch.empty(0, self._ledger.vocab_size, dtype=getattr(torch, self._output.logits_dtype))

    def __repr__(self) -> str:
        shown = f"text={self.text!r}, token_ids={self.token_ids}, finish_reason={self.finish_reason!r}"
        return f"CompletionOutput(index={self.index}, {shown})"

    @property
    def _shown(self) -> _Mark:
        return self._frozen or self._latest

    @property
    def _latest(self) -> _Mark:
        output = self._output
        return _Mark(len(output.tokens), len(output.texts), len(output.results), output.finish)


class RequestOutput:
    """A request, finished or not. Wait with `result()` or `await`; follow with `for` or `async for`.

    Each step of an iteration yields this same object. One consumer at a time may iterate it.
    """

    def __init__(self, state: RequestState, ledger: Ledger, abort: Callable[[list[RequestState]], None]) -> None:
        self.outputs = [CompletionOutput(index, output, ledger) for index, output in enumerate(state.outputs)]
        self.row: int | None = None  # Its place among the inputs of `generate` or `generate_iter`.
        self._state = state
        self._ledger = ledger
        self._abort = abort
        self._yielded = [_START] * len(self.outputs)
        self._mid_stream = False  # Frozen at a step that is not the last.
        self._exhausted = False

    @property
    def request_id(self) -> int:
        return self._state.id

    @property
    def prompt(self) -> str | None:
        """The prompt, if it was given as text."""
        return self._state.prompt

    @property
    def prompt_token_ids(self) -> list[int]:
        """For text or a chat, empty until the worker has tokenized it."""
        return list(self._state.prompt_token_ids)

    @property
    def finished(self) -> bool:
        return self._state.done and not self._mid_stream

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that came from the prefix cache."""
        return self._state.cached_tokens or 0

    @property
    def decoding_iter(self) -> int:
        return max(output.length for output in self.outputs)

    @property
    def context_logits(self) -> "torch.Tensor | None":
        """[prompt tokens from `prompt_logits_start` on, vocabulary]. None unless asked for, and until computed."""
        state = self._state
        if state.context_logits is None or state.cached_tokens is None:
            return None
        return _tensor(state.context_logits, state.context_logits.max_rows)

    def abort(self) -> None:
        """Returns at once. Outputs that have not ended yet end as "cancelled", and a ticket's lease ends."""
        self._abort([self._state])

    def aborted(self) -> bool:
        return self._state.aborted

    def result(self, timeout: float | None = None) -> "RequestOutput":
        """Waits for the end. After a `TimeoutError` the request goes on."""
        self._block(self._state.on_done, self._is_done, timeout)
        return self._conclude()

    async def aresult(self) -> "RequestOutput":
        """Waits for the end. Cancelling the wait aborts the request."""
        await self._suspend(self._state.on_done, self._is_done)
        return self._conclude()

    def __await__(self) -> Generator[Any, None, "RequestOutput"]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator["RequestOutput"]:
        try:
            while step := next(self, None):
                yield step
        finally:
            self._thaw()

    def __next__(self) -> "RequestOutput":
        self._block(self._step_waiters, self._has_step, None)
        return self._step(StopIteration)

    def __aiter__(self) -> AsyncIterator["RequestOutput"]:
        steps = _AsyncSteps(self)
        weakref.finalize(steps, self._left_loop, asyncio.current_task()).atexit = False
        return steps

    async def __anext__(self) -> "RequestOutput":
        await self._suspend(self._step_waiters, self._has_step)
        return self._step(StopAsyncIteration)

    def __repr__(self) -> str:
        shown = f"prompt={self.prompt!r}, outputs={self.outputs}, finished={self.finished}"
        return f"RequestOutput(request_id={self.request_id}, {shown})"

    @property
    def _step_waiters(self) -> list[Waiter]:
        return self._state.on_news if self._state.streaming else self._state.on_done

    def _is_done(self) -> bool:
        return self._state.done

    def _has_step(self) -> bool:
        return self._state.done or (self._state.streaming and self._marks() != self._yielded)

    def _marks(self) -> list[_Mark]:
        return [output._latest for output in self.outputs]

    def _step(self, stop: type[Exception]) -> "RequestOutput":
        if self._exhausted:
            raise stop
        state = self._state
        with contextlib.nullcontext() if state.done else self._ledger.lock:
            marks, done = self._marks(), state.done
        for index, (mark, before) in enumerate(zip(marks, self._yielded, strict=True)):
            if mark.results > before.results + 1:  # Results do not join as text does: each gets a step.
                marks[index], done = mark._replace(results=before.results + 1, finish=None), False
        if done and state.error and (marks == self._yielded or not state.streaming):
            self._conclude()  # What came before the failure has been yielded.
        for output, before, mark in zip(self.outputs, self._yielded, marks, strict=True):
            output._before, output._frozen = before, mark
        self._yielded = marks
        self._exhausted = done and not state.error
        self._mid_stream = not self._exhausted
        return self

    def _thaw(self) -> None:
        if self._mid_stream:
            self._mid_stream = False
            for output, mark in zip(self.outputs, self._yielded, strict=True):
                output._before, output._frozen = mark, None

    def _conclude(self) -> "RequestOutput":
        self._thaw()
        if self._state.error:
            raise self._state.error()
        return self

    def _left_loop(self, task: "asyncio.Task[Any] | None") -> None:
        """An `async for` has dropped its iterator. A cancellation in the loop's body shows only here."""
        self._thaw()
        if task and task.cancelling() and not self._state.done:
            with contextlib.suppress(RuntimeError):  # A finalizer takes no lock, so the loop does it.
                task.get_loop().call_soon_threadsafe(self.abort)

    @contextlib.contextmanager
    def _listening(self, waiters: list[Waiter], ready: Callable[[], bool], waiter: Waiter) -> Iterator[bool]:
        """Yields whether there is still something to wait for."""
        self._ledger.check_process()
        with self._ledger.lock:
            if waiting := not ready():
                waiters.append(waiter)
        try:
            yield waiting
        finally:
            with contextlib.suppress(ValueError):
                waiters.remove(waiter)

    def _block(self, waiters: list[Waiter], ready: Callable[[], bool], timeout: float | None) -> None:
        while not ready():
            gate = threading.Lock()
            gate.acquire()
            seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
            with self._listening(waiters, ready, gate.release) as waiting:
                if waiting and not gate.acquire(timeout=seconds):
                    raise TimeoutError(f"request {self.request_id} did not finish within {timeout} s")

    async def _suspend(self, waiters: list[Waiter], ready: Callable[[], bool]) -> None:
        try:
            if ready() and not self._state.done:  # A consumer slower than the stream must still let its loop run.
                await asyncio.sleep(0)
            while not ready():
                future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                with self._listening(waiters, ready, future) as waiting:
                    if waiting:
                        await future
        except asyncio.CancelledError:
            self.abort()
            raise


class _AsyncSteps:
    """A plain object, unlike an async generator, is dropped at the moment that its loop is left."""

    def __init__(self, output: RequestOutput) -> None:
        self._output = output

    def __aiter__(self) -> "_AsyncSteps":
        return self

    async def __anext__(self) -> RequestOutput:
        return await self._output.__anext__()
