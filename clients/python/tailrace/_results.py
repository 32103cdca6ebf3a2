"""`RequestOutput` and `CompletionOutput`: the caller's views of a request's state in the ledger.

Outside an iteration, a view shows everything that has arrived. Each step of an iteration freezes the view, so that
its text, tokens, logprobs and logits agree with each other while the state keeps growing.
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


class _Progress(NamedTuple):
    """The lengths of an `OutputState`'s lists at some moment, and its finish if it had ended by then."""

    tokens: int
    texts: int
    results: int
    finish: Finish | None


_START = _Progress(0, 0, 0, None)


def _tensor(buffer: LogitsBuffer, rows: int) -> "torch.Tensor":
    """A zero-copy tensor of the buffer's first `rows` rows. Its storage covers only those rows."""
    import torch

    tensor: torch.Tensor | None = buffer.tensor
    if tensor is None or len(tensor) != rows:
        dtype = getattr(torch, buffer.dtype)
        if not rows:
            return torch.empty(0, buffer.columns, dtype=dtype)
        memory = buffer.memory.view(rows * buffer.row_bytes)
        tensor = buffer.tensor = torch.frombuffer(memory, dtype=dtype).view(rows, buffer.columns)
    return tensor


class LogprobTensors(NamedTuple):
    """Logprobs as tensors, with one row for each position. No two of the tensors share memory.

    `token_ids`, `logprobs` and `ranks` have the shape [rows], and describe the actual tokens. `top_token_ids` and
    `top_logprobs` have the shape [rows, k], and describe the k likeliest tokens, likeliest first. Ids and ranks are
    int32, and logprobs are float32.
    """

    token_ids: "torch.Tensor"
    logprobs: "torch.Tensor"
    ranks: "torch.Tensor"
    top_token_ids: "torch.Tensor"
    top_logprobs: "torch.Tensor"


def _logprob_tensors(rows: LogprobRows) -> LogprobTensors:
    import torch

    ids, values = rows["token_ids"], rows["values"]
    parts = (ids[:, 0], values[:, 0], rows["rank"], ids[:, 1:], values[:, 1:])
    return LogprobTensors(*(torch.from_numpy(part.copy()) for part in parts))


class CompletionOutput:
    """One of a request's `n` outputs.

    While you iterate over the `RequestOutput`, `text_diff`, `token_ids_diff` and `logprobs_diff` hold what the
    latest step added. Logits and logprobs are the model's own, before temperature and penalties.
    """

    def __init__(self, index: int, output: OutputState, ledger: Ledger) -> None:
        self.index = index
        self._output = output
        self._ledger = ledger
        self._frozen: _Progress | None = None  # What the current step of an iteration shows.
        self._before = _START  # Where the `_diff` properties start.
        self._split: DisaggregatedParams | None = None  # Cached, because callers change its `request_type` in place.

    @property
    def text(self) -> str:
        """The generated text so far, without the prompt."""
        return "".join(self._output.texts[: self._shown.texts])

    @property
    def text_diff(self) -> str:
        return "".join(self._output.texts[self._before.texts : self._shown.texts])

    @property
    def token_ids(self) -> list[int]:
        """The generated tokens so far, without the prompt."""
        return self._output.tokens[: self.length]

    @property
    def token_ids_diff(self) -> list[int]:
        return self._output.tokens[self._before.tokens : self.length]

    @property
    def length(self) -> int:
        """The number of generated tokens."""
        return self._shown.tokens

    @property
    def finish_reason(self) -> str | None:
        """Why the output ended: "stop", "length", "cancelled", or "not_finished" for a context-only request.

        None until the output ends, and after a failure.
        """
        finish = self._shown.finish
        return FINISH_REASONS[finish.reason] if finish else None

    @property
    def stop_reason(self) -> int | str | None:
        """The entry of `stop` or `stop_token_ids` that ended the output."""
        return stop_reason(self._shown.finish)

    @property
    def disaggregated_params(self) -> DisaggregatedParams | None:
        """After a context-only request, the ticket to pass to the generation-only request. Otherwise None."""
        if self._split is None and (finish := self._shown.finish) and finish.ticket:
            self._split = DisaggregatedParams("context_only", finish.ticket)
        return self._split

    @property
    def postprocess_result(self) -> Any:
        """What the request's custom post-processor last returned.

        During an iteration, it is None in a step that brought no new result for this output.
        """
        count = self._shown.results
        is_new = count > (self._before.results if self._frozen else 0)
        return unpack_result(self._output.results[count - 1]) if is_new else None

    @property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        """For each generated token, a dict by token id of that token and the likeliest ones. None unless asked for."""
        table = self._output.logprobs
        return None if table is None else table.dicts(0, self.length)

    @property
    def logprobs_diff(self) -> list[dict[int, Logprob]] | None:
        table = self._output.logprobs
        return None if table is None else table.dicts(self._before.tokens, self.length)

    @property
    def logprob_tensors(self) -> LogprobTensors | None:
        """`logprobs` as tensors, which take far less memory than dicts."""
        table = self._output.logprobs
        return None if table is None else _logprob_tensors(table.rows(0, self.length))

    @property
    def prompt_logprobs(self) -> list[dict[int, Logprob]] | None:
        """Like `logprobs`, for the prompt. None unless asked for, and empty until the first token has arrived.

        Entry i scores prompt token `prompt_logits_start` + i + 1. The last entry scores the first generated token.
        """
        table = self._output.prompt_logprobs
        return None if table is None else table.dicts(0, len(table) if self.length else 0)

    @property
    def prompt_logprob_tensors(self) -> LogprobTensors | None:
        """`prompt_logprobs` as tensors, which take far less memory than dicts."""
        table = self._output.prompt_logprobs
        return None if table is None else _logprob_tensors(table.rows(0, len(table) if self.length else 0))

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of the generated tokens' logprobs. None unless `logprobs` was asked for."""
        table = self._output.logprobs
        return None if table is None else math.fsum(table.rows(0, self.length)["values"][:, 0].tolist())

    @property
    def generation_logits(self) -> "torch.Tensor | None":
        """The logits from which each token was chosen, as [tokens, vocabulary]. None unless asked for.

        You may keep the tensor, even after `shutdown()`, and write to it.
        """
        if self._output.logits:
            return _tensor(self._output.logits, self.length)
        if not self._output.logits_dtype:
            return None
        import torch

        # There is no buffer, because the worker has not accepted the request.
        return torch.empty(0, self._ledger.vocab_size, dtype=getattr(torch, self._output.logits_dtype))

    def __repr__(self) -> str:
        shown = f"text={self.text!r}, token_ids={self.token_ids}, finish_reason={self.finish_reason!r}"
        return f"CompletionOutput(index={self.index}, {shown})"

    @property
    def _shown(self) -> _Progress:
        return self._frozen or self._latest

    @property
    def _latest(self) -> _Progress:
        output = self._output
        return _Progress(len(output.tokens), len(output.texts), len(output.results), output.finish)


class RequestOutput:
    """A request and its results so far. `outputs` has a `CompletionOutput` for each of its `n` outputs.

    Wait for the end with `result()` or `await`. Stream with `for` or `async for`: each step yields this same object,
    frozen until the next step, and a slow reader gets larger steps. Only one consumer at a time may iterate.
    Cancelling an `await` or an `async for` aborts the request; a `break` does not.
    """

    def __init__(self, state: RequestState, ledger: Ledger, abort: Callable[[list[RequestState]], None]) -> None:
        self.outputs = [CompletionOutput(index, output, ledger) for index, output in enumerate(state.outputs)]
        self.row: int | None = None  # The request's index among the inputs of `generate` or `generate_iter`.
        self._state = state
        self._ledger = ledger
        self._abort = abort
        self._yielded = [_START] * len(self.outputs)  # Each output's progress at the last step yielded.
        self._mid_stream = False  # Frozen at a step that is not the last.
        self._exhausted = False

    @property
    def request_id(self) -> int:
        """The request's number, unique within its `LLM`."""
        return self._state.id

    @property
    def prompt(self) -> str | None:
        """The prompt, if it was given as text."""
        return self._state.prompt

    @property
    def prompt_token_ids(self) -> list[int]:
        """The prompt's tokens. For a text prompt or a chat, this is empty until the worker has tokenized it."""
        return list(self._state.prompt_token_ids)

    @property
    def finished(self) -> bool:
        """Whether the request has ended. During an iteration, this is true only at the last step."""
        return self._state.done and not self._mid_stream

    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that came from the prefix cache."""
        return self._state.cached_tokens or 0

    @property
    def decoding_iter(self) -> int:
        """The number of tokens in the longest output."""
        return max(output.length for output in self.outputs)

    @property
    def context_logits(self) -> "torch.Tensor | None":
        """The prompt's logits from position `prompt_logits_start` on, as [positions, vocabulary].

        None unless asked for, and until the whole prompt has been computed.
        """
        state = self._state
        if state.context_logits is None or state.cached_tokens is None:
            return None
        return _tensor(state.context_logits, state.context_logits.max_rows)

    def abort(self) -> None:
        """Cancels the request, without waiting. Its unfinished outputs end with the reason "cancelled".

        For a context-only request, even a finished one, this also ends the lease on its KV blocks.
        """
        self._abort([self._state])

    def aborted(self) -> bool:
        """Whether the request was aborted before it had finished."""
        return self._state.aborted

    def result(self, timeout: float | None = None) -> "RequestOutput":
        """Waits until the request ends, and returns this object, or raises the request's error.

        After `timeout` seconds it raises `TimeoutError`, and the request keeps running.
        """
        self._wait(self._state.on_done, self._is_done, timeout)
        return self._result_or_raise()

    async def aresult(self) -> "RequestOutput":
        """Like `result`, for a coroutine. Cancelling the wait aborts the request."""
        await self._wait_async(self._state.on_done, self._is_done)
        return self._result_or_raise()

    def __await__(self) -> Generator[Any, None, "RequestOutput"]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator["RequestOutput"]:
        try:
            while step := next(self, None):
                yield step
        finally:
            self._unfreeze()

    def __next__(self) -> "RequestOutput":
        self._wait(self._step_waiters, self._has_step, None)
        return self._advance(StopIteration)

    def __aiter__(self) -> AsyncIterator["RequestOutput"]:
        steps = _AsyncSteps(self)
        weakref.finalize(steps, self._on_async_for_exit, asyncio.current_task()).atexit = False
        return steps

    async def __anext__(self) -> "RequestOutput":
        await self._wait_async(self._step_waiters, self._has_step)
        return self._advance(StopAsyncIteration)

    def __repr__(self) -> str:
        shown = f"prompt={self.prompt!r}, outputs={self.outputs}, finished={self.finished}"
        return f"RequestOutput(request_id={self.request_id}, {shown})"

    @property
    def _step_waiters(self) -> list[Waiter]:
        return self._state.on_update if self._state.streaming else self._state.on_done

    def _is_done(self) -> bool:
        return self._state.done

    def _has_step(self) -> bool:
        return self._state.done or (self._state.streaming and self._latest_progress() != self._yielded)

    def _latest_progress(self) -> list[_Progress]:
        return [output._latest for output in self.outputs]

    def _advance(self, stop: type[Exception]) -> "RequestOutput":
        """Freezes the outputs at the iteration's next step. After the last step, raises `stop`."""
        if self._exhausted:
            raise stop
        state = self._state
        # A finished state no longer changes, so reading it needs no lock.
        with contextlib.nullcontext() if state.done else self._ledger.lock:
            progress, done = self._latest_progress(), state.done
        for index, (now, before) in enumerate(zip(progress, self._yielded, strict=True)):
            # A custom post-processor's results cannot be joined as text can, so each gets a step of its own.
            if now.results > before.results + 1:
                progress[index] = now._replace(results=before.results + 1, finish=None)
                done = False
        if done and state.error and (progress == self._yielded or not state.streaming):
            self._result_or_raise()  # Raises. A stream has yielded everything that came before the failure.
        for output, before, now in zip(self.outputs, self._yielded, progress, strict=True):
            output._before, output._frozen = before, now
        self._yielded = progress
        self._exhausted = done and not state.error
        self._mid_stream = not self._exhausted
        return self

    def _unfreeze(self) -> None:
        if self._mid_stream:
            self._mid_stream = False
            for output, yielded in zip(self.outputs, self._yielded, strict=True):
                output._before, output._frozen = yielded, None

    def _result_or_raise(self) -> "RequestOutput":
        self._unfreeze()
        if self._state.error:
            raise self._state.error()
        return self

    def _on_async_for_exit(self, task: "asyncio.Task[Any] | None") -> None:
        """Runs when an `async for` drops its iterator: the only sign of a cancellation inside the loop's body."""
        self._unfreeze()
        if task and task.cancelling() and not self._state.done:
            # This is a finalizer, which must take no lock, so the event loop does the abort.
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(self.abort)

    @contextlib.contextmanager
    def _registered(self, waiters: list[Waiter], ready: Callable[[], bool], waiter: Waiter) -> Iterator[bool]:
        """Keeps `waiter` in `waiters` during the block, unless `ready()` is true already. Yields whether to wait."""
        self._ledger.check_process()
        with self._ledger.lock:
            if waiting := not ready():
                waiters.append(waiter)
        try:
            yield waiting
        finally:
            with contextlib.suppress(ValueError):
                waiters.remove(waiter)

    def _wait(self, waiters: list[Waiter], ready: Callable[[], bool], timeout: float | None) -> None:
        while not ready():
            wakeup = threading.Lock()
            wakeup.acquire()
            seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
            with self._registered(waiters, ready, wakeup.release) as waiting:
                if waiting and not wakeup.acquire(timeout=seconds):
                    raise TimeoutError(f"request {self.request_id} did not finish within {timeout} s")

    async def _wait_async(self, waiters: list[Waiter], ready: Callable[[], bool]) -> None:
        try:
            if ready() and not self._state.done:  # A consumer slower than the stream must still let its loop run.
                await asyncio.sleep(0)
            while not ready():
                future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                with self._registered(waiters, ready, future) as waiting:
                    if waiting:
                        await future
        except asyncio.CancelledError:
            self.abort()
            raise


class _AsyncSteps:
    """The iterator of an `async for`. Unlike an async generator, it is finalized as soon as the loop is left."""

    def __init__(self, output: RequestOutput) -> None:
        self._output = output

    def __aiter__(self) -> "_AsyncSteps":
        return self

    async def __anext__(self) -> RequestOutput:
        return await self._output.__anext__()
