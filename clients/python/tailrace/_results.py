"""`RequestOutput`: the caller's view of a request's state in the ledger, and the ways to wait for it.

Outside an iteration, a view shows everything that has arrived. Each step of an iteration freezes the view, so that
its text, tokens, logprobs and logits agree with each other while the state keeps growing.
"""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

from tailrace._result_parts.completion import START, CompletionOutput, Progress
from tailrace._result_parts.copies import request_to_pickle, shallow_copy
from tailrace._result_parts.json_data import json_error, json_logits
from tailrace._result_parts.ledger import AttachmentLedger
from tailrace._result_parts.reply import Reply
from tailrace._result_parts.tensors import LogprobTensors, logits_tensor
from tailrace._result_parts.timings import Timings, timings_of
from tailrace_rpc.datapath.ledger import RequestState, Waiter

if TYPE_CHECKING:
    import torch

__all__ = ["CompletionOutput", "LogprobTensors", "RequestOutput", "Timings"]

for _class in (CompletionOutput, LogprobTensors, Timings):
    _class.__module__ = __name__  # A pickle names a class's module. This keeps it loadable if the class moves.


class RequestOutput:
    """A request and its results so far. `outputs` has a `CompletionOutput` for each of its `n` outputs.

    Wait for the end with `result()` or `await`. Stream with `for` or `async for`: each step yields this same object,
    frozen until the next step, and a slow reader gets larger steps. Only one consumer at a time may iterate.
    Cancelling an `await` or an `async for` aborts the request; a `break` does not.

    Once it has finished, it can be pickled and deep-copied. The copy has its own tensors, and no tie to the worker.
    """

    def __init__(
        self, state: RequestState, ledger: AttachmentLedger, abort: Callable[[list[RequestState]], None]
    ) -> None:
        self.outputs = [
            CompletionOutput(index, each, ledger.vocab_size, ledger.hidden_size)
            for index, each in enumerate(state.outputs)
        ]
        if state.is_chat and ledger.response_template_json:
            for output, each in zip(self.outputs, state.outputs, strict=True):
                output._reply = Reply(state, each, ledger.response_template_json, ledger.vocabulary)
        self.row: int | None = None  # The request's index among the inputs of `generate` or `generate_iter`.
        self._state = state
        self._earlier_requests = ledger.earlier_requests
        # These two are None in a copy, which has finished and so has nothing to wait for or to abort.
        self._ledger: AttachmentLedger | None = ledger
        self._abort: Callable[[list[RequestState]], None] | None = abort
        self._yielded = [START] * len(self.outputs)  # Each output's progress at the last step yielded.
        self._mid_stream = False  # Frozen at a step that is not the last.
        self._exhausted = False

    @property
    def request_id(self) -> int:
        """The request's number, unique within its `LLM`."""
        return self._earlier_requests + self._state.id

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
    def weight_version(self) -> int | None:
        """The version of the weights that made the latest token, or None before the first.

        The loaded weights are version 0. See also `CompletionOutput.weight_versions`.
        """
        latest, replaced = set(), set()
        for output in self.outputs:
            if versions := [version for _, _, version in output._output.version_runs(0, output.length)]:
                latest.add(versions[-1])
                replaced |= set(versions) - {versions[-1]}
        # Outputs end at different times. A trainer may go back to a lower number, so the highest is only a last resort.
        return max(latest - replaced or latest, default=None)

    @property
    def context_logits(self) -> "torch.Tensor | None":
        """The prompt's logits from position `prompt_logits_start` on, as [positions, vocabulary].

        None unless asked for, and until the whole prompt has been computed.
        """
        state = self._state
        if state.context_logits is None or state.cached_tokens is None:
            return None
        return logits_tensor(state.context_logits, state.context_logits.max_rows)

    @property
    def timings(self) -> Timings:
        """The seconds from submission until the request left the queue, had its first token, and finished."""
        return timings_of(self._state)

    def to_dict(self, *, logits: bool = False) -> dict[str, Any]:
        """The request and its outputs so far, as data that JSON can hold.

        Logits take megabytes for each token, so they and hidden states are left out unless `logits` is true. Bytes
        become `{"base64": ...}`, and a logprob or logit that is not finite becomes None.
        """
        error = self._state.error
        data: dict[str, Any] = {
            "request_id": self.request_id,
            "row": self.row,
            "prompt": self.prompt,
            "prompt_token_ids": self.prompt_token_ids,
            "cached_tokens": self.cached_tokens,
            "weight_version": self.weight_version,
            "finished": self.finished,
            "error": json_error(error()) if error else None,
            "timings": asdict(self.timings),
            "outputs": [output.to_dict(logits=logits) for output in self.outputs],
        }
        if logits:
            data["context_logits"] = json_logits(self.context_logits)
        return data

    def abort(self) -> None:
        """Cancels the request, without waiting. Its unfinished outputs end with the reason "cancelled".

        For a context-only request, even a finished one, this also ends the lease on its KV blocks. On a
        pickled or deep-copied result, it does nothing.
        """
        if self._abort:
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

    async def text_stream(self) -> AsyncIterator[str]:
        """Yields the new text of a streaming request with one output, and nothing else. It costs less than steps do.

        It goes on from the last step, if there was one, and ends with the request.
        """
        state, loop = self._state, asyncio.get_running_loop()
        if len(state.outputs) > 1 or not state.streaming:
            raise ValueError("text_stream needs streaming=True and n=1")
        texts, waiters, count = state.outputs[0].texts, state.on_update, self._yielded[0].texts
        lock = self._ledger.lock if self._ledger else contextlib.nullcontext()
        self._unfreeze()
        try:
            while not (state.done and count == len(texts)):
                with lock:
                    if update := count == len(texts) and not state.done and loop.create_future():
                        waiters.append(update)
                await (update or asyncio.sleep(0))  # A consumer slower than the stream must still let its loop run.
                if new := texts[count:]:
                    count += len(new)
                    yield "".join(new)
        except asyncio.CancelledError:
            self.abort()
            raise
        finally:
            self._yielded = [self._yielded[0]._replace(texts=count)]
        self._result_or_raise()

    def __getstate__(self) -> dict[str, Any]:
        if not self.finished:
            raise TypeError(
                f"request {self.request_id} cannot be pickled or deep-copied, because it has not finished; "
                "wait for it with result() or await, or take to_dict() for what it has so far"
            )
        outputs = [output._to_pickle() for output in self.outputs]
        for output in outputs[1:]:  # The prompt's rows are stored once.
            output._output.context_hidden_states = outputs[0]._output.context_hidden_states
        state = request_to_pickle(self._state)
        return {**vars(self), "outputs": outputs, "_state": state, "_ledger": None, "_abort": None}

    def __copy__(self) -> Self:
        return shallow_copy(self)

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

    def _latest_progress(self) -> list[Progress]:
        return [output._latest for output in self.outputs]

    def _advance(self, stop: type[Exception]) -> "RequestOutput":
        """Freezes the outputs at the iteration's next step. After the last step, raises `stop`."""
        if self._exhausted:
            raise stop
        state = self._state
        # A finished state no longer changes, so reading it needs no lock.
        with contextlib.nullcontext() if state.done or not self._ledger else self._ledger.lock:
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

    def _register(self, waiters: list[Waiter], ready: Callable[[], bool], waiter: Waiter) -> bool:
        """Adds `waiter` to `waiters`, unless `ready()` is true already. Returns whether to wait."""
        assert self._ledger
        self._ledger.check_process()
        with self._ledger.lock:
            if waiting := not ready():
                waiters.append(waiter)
        return waiting

    def _wait(self, waiters: list[Waiter], ready: Callable[[], bool], timeout: float | None) -> None:
        while not ready():
            wakeup = threading.Lock()
            wakeup.acquire()
            seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
            try:
                if self._register(waiters, ready, wakeup.release) and not wakeup.acquire(timeout=seconds):
                    raise TimeoutError(f"request {self.request_id} did not finish within {timeout} s")
            except BaseException:
                _forget(waiters, wakeup.release)
                raise

    async def _wait_async(self, waiters: list[Waiter], ready: Callable[[], bool]) -> None:
        try:
            if ready() and not self._state.done:  # A consumer slower than the stream must still let its loop run.
                await asyncio.sleep(0)
            while not ready():
                future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                try:
                    if self._register(waiters, ready, future):
                        await future
                except BaseException:
                    _forget(waiters, future)
                    raise
            if self._ledger and self._ledger.vocabulary.is_fetching:  # Reading logprobs would block the event loop.
                await self._ledger.vocabulary.wait_async(self._state)
        except asyncio.CancelledError:
            self.abort()
            raise


def _forget(waiters: list[Waiter], waiter: Waiter) -> None:
    """For a wait that was given up. The ledger removes a waiter that it wakes."""
    with contextlib.suppress(ValueError):
        waiters.remove(waiter)


class _AsyncSteps:
    """The iterator of an `async for`. Unlike an async generator, it is finalized as soon as the loop is left."""

    def __init__(self, output: RequestOutput) -> None:
        self._output = output

    def __aiter__(self) -> "_AsyncSteps":
        return self

    async def __anext__(self) -> RequestOutput:
        return await self._output.__anext__()
