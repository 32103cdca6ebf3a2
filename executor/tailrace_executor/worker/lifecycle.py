"""A worker's states: empty, loading, ready, draining, and then its exit.

Everything here runs on the gRPC thread, except `run_main_thread`, `_build_loop` and the engine's `close`.
"""

import asyncio
import contextlib
import faulthandler
import logging
import os
import platform
import secrets
import sys
import threading
import traceback
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from grpc import StatusCode

from tailrace_executor.engine import EngineContext
from tailrace_executor.memory import lasting_objects
from tailrace_executor.worker.config import resolve_config
from tailrace_executor.worker.disaggregation.kv_transfer import check_transfer_settings
from tailrace_executor.worker.health import Health, LoopProgress
from tailrace_executor.worker.identity import Identity
from tailrace_executor.worker.loader import close_engine, load
from tailrace_executor.worker.loop import EngineLoop
from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_executor.worker.telemetry.timeline import Timeline
from tailrace_executor.worker.telemetry.vllm_publisher import Publisher
from tailrace_rpc import VERSION
from tailrace_rpc.errors import EngineDeadError, RequestError, describe
from tailrace_rpc.v1 import control_pb2 as pb

logger = logging.getLogger("tailrace.worker")
# The progress of a shutdown, at the level INFO. `tailrace serve` shows it by default.
shutdown_logger = logging.getLogger("tailrace.worker.shutdown")

_PROGRESS_SECONDS = 0.25
_FAREWELL_SECONDS = 1.0  # After a drain's time is up, for clients to learn that their requests have failed.
_CLOSE_SECONDS = 10.0  # For the engine's close(), unless stall_timeout is shorter.
_HURRIED_CLOSE_SECONDS = 1.0  # What is left of that time after one more signal.
_EXIT_SECONDS = 3.0  # From the end of that time until the process is gone.


class Lifecycle:
    def __init__(self, identity: Identity, drain_timeout: float) -> None:
        self.instance_id = secrets.token_hex(16)
        self.identity = identity
        self.state = pb.WORKER_STATE_EMPTY
        self.loop_calls = LoopCalls()
        self._progress = LoopProgress()
        self.health = Health(self._progress)
        self._aio = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._aio.create_future()  # Resolves to why the worker ends.
        self.exit_status = 0
        self._drain_timeout = drain_timeout
        self.open_calls: set[asyncio.Future[None]] = set()  # One for each open Generate call. A drain waits for them.
        self._drain_over = asyncio.Event()
        self._stop_waiting_for_close: Callable[[], object] | None = None  # Set once close() has been called.
        self._loop: EngineLoop | None = None
        self._stage = ""
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def loop(self) -> EngineLoop:
        if self._loop is None:
            doing = "is loading its model" if self.state == pb.WORKER_STATE_LOADING else "has no model"
            raise RequestError(f"the worker {doing}", StatusCode.UNAVAILABLE)
        return self._loop

    @property
    def stopping(self) -> bool:
        return self.state == pb.WORKER_STATE_DRAINING

    def info(self) -> pb.WorkerInfo:
        info = pb.WorkerInfo(instance_id=self.instance_id, state=self.state, address=self.identity.address)
        info.versions.update(tailrace=VERSION, python=platform.python_version())
        if self._loop:
            info.MergeFrom(self._loop.loaded.info)
            info.training.CopyFrom(self._loop.training.state)
        info.pids.extend(self._loop.pids if self._loop else [os.getpid()])
        return info

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """Starts a task and keeps a reference to it, which asyncio does not."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def from_any_thread(self, callback: Callable[..., object]) -> Callable[..., None]:
        """Wraps a callback so that any thread may call it, and it runs on the gRPC thread."""

        def call_on_grpc_thread(*arguments: object) -> None:
            self._aio.call_soon_threadsafe(callback, *arguments)

        return call_on_grpc_thread

    def run_main_thread(self) -> None:
        """Waits for a model to load, then runs the engine loop. It returns only if that fails."""
        try:
            while self._loop is None:
                self.loop_calls.run_pending()
            self._loop.run()
        except EngineDeadError as error:
            self.from_any_thread(self.end)(str(error), 1)
        except BaseException as error:
            logger.critical("the engine loop failed", exc_info=True)
            self.from_any_thread(self.end)(f"its engine failed with {describe(error)}", 1)

    async def load(self, config: pb.WorkerConfig) -> AsyncGenerator[pb.InitWorkerResponse, None]:
        """Yields progress, then the outcome. The load goes on even if the caller stops listening."""
        if self.state != pb.WORKER_STATE_EMPTY:
            raise RequestError("the worker has a model already, or is loading one", StatusCode.FAILED_PRECONDITION)
        self.state, self._stage, began = pb.WORKER_STATE_LOADING, "starting", self._aio.time()
        loading = self.spawn(self._load(config))
        while not loading.done():
            progress = pb.LoadProgress(stage=self._stage, elapsed_seconds=self._aio.time() - began)
            yield pb.InitWorkerResponse(progress=progress)
            await asyncio.wait([loading], timeout=_PROGRESS_SECONDS)
        yield loading.result()

    def stop(self, *, drain: bool, timeout: float | None = None) -> None:
        """Begins to shut down. A later call can shorten the drain, but not extend it."""
        seconds = (self._drain_timeout if timeout is None else timeout) if drain else 0
        self._aio.call_later(seconds, self._drain_over.set)
        if not self.stopping:
            self.state = pb.WORKER_STATE_DRAINING
            self.spawn(self._stop(seconds))
        elif self._stop_waiting_for_close and not drain:
            self._aio.call_later(_HURRIED_CLOSE_SECONDS, self._stop_waiting_for_close)

    def end(self, reason: str, exit_status: int) -> None:
        if not self.ended.done():
            logger.log(logging.ERROR if exit_status and self._loop else logging.INFO, "the worker ends: %s", reason)
            if self.stopping and not exit_status:
                shutdown_logger.info("the worker has stopped")
            self.exit_status = exit_status
            self.ended.set_result(reason)

    async def _load(self, given: pb.WorkerConfig) -> pb.InitWorkerResponse:
        try:
            await asyncio.wrap_future(self.loop_calls.submit(lambda: self._build_loop(given)))
        except Exception as error:
            if self.state == pb.WORKER_STATE_LOADING:
                self.state = pb.WORKER_STATE_EMPTY
            trace = "".join(traceback.format_exception(error))
            return pb.InitWorkerResponse(failure=pb.LoadFailure(message=describe(error), traceback=trace))
        if self.state == pb.WORKER_STATE_LOADING:
            self.state = pb.WORKER_STATE_READY
            await self.health.set_ready(True)
        self.spawn(self.health.watch(self.loop.loaded.config.stall_timeout))
        return pb.InitWorkerResponse(ready=self.info())

    def _build_loop(self, given: pb.WorkerConfig) -> None:
        """Loads the model, on the main thread. A failure undoes everything, so that another load can follow."""

        def report(stage: str) -> None:
            self._stage = stage

        config, identity = resolve_config(given), self.identity
        check_transfer_settings(config, identity)
        with lasting_objects(), contextlib.ExitStack() as undo:
            # The publisher binds first, so that a port in use is found before a long load.
            publisher = undo.enter_context(Publisher(config, identity.trusted_network))
            timeline = undo.enter_context(contextlib.closing(Timeline(config.trace)))
            context = EngineContext(
                report=report,
                progress=self._progress.advance,
                trace=timeline.tracer.wrap if timeline.tracer.enabled else None,
                fail=self.from_any_thread(lambda cause: self.end(cause, 1)),
                wake=self.loop_calls.wake,
                launch=identity.launch,
            )
            loop = EngineLoop(load(config, context, undo), identity, self.loop_calls, self._progress, timeline)
            publisher.start(loop.events, loop.loaded.info)
            undo.pop_all()
        self._loop = loop

    async def _stop(self, drain_seconds: float) -> None:
        """Always ends the worker, whatever fails."""
        try:
            await self.health.set_ready(False)
            failure = None
            if loop := self._loop:
                try:
                    await self._drain(loop, drain_seconds)
                finally:
                    failure = await self._close_engine(loop)
        except Exception as error:
            logger.critical("the shutdown failed", exc_info=True)
            failure = f"its shutdown failed with {describe(error)}"
        self.end(failure or "it was shut down", 1 if failure else 0)

    async def _drain(self, loop: EngineLoop, seconds: float) -> None:
        refusal = RequestError("the worker is shutting down", StatusCode.UNAVAILABLE)
        self.loop_calls.call_soon(lambda: loop.refuse_new_requests(refusal))
        shutdown_logger.info("draining %s, for at most %g s", _requests(loop.num_requests), seconds)
        await self._until_idle(loop, self._drain_over.wait())
        if unfinished := loop.num_requests:
            shutdown_logger.info("the drain is over: failing %s", _requests(unfinished))
        self.loop_calls.call_soon(lambda: loop.fail_everything(refusal))
        await self._until_idle(loop, asyncio.sleep(_FAREWELL_SECONDS))

    async def _close_engine(self, loop: EngineLoop) -> str | None:
        """Calls the engine's close() on a thread of its own. If it raises or hangs, logs where, and returns why."""
        outcomes: asyncio.Queue[BaseException | None] = asyncio.Queue()
        report = self.from_any_thread(outcomes.put_nowait)

        def close() -> None:
            try:
                close_engine(loop.loaded.engine)
            except BaseException as error:  # Even SystemExit.
                report(error)
            else:
                report(None)

        seconds = min(_CLOSE_SECONDS, loop.loaded.config.stall_timeout)
        # Native code that hangs while it holds the GIL stops every Python thread. faulthandler's thread needs no GIL:
        # it prints all stacks, and exits with status 1.
        faulthandler.dump_traceback_later(seconds + _EXIT_SECONDS, exit=True, file=2)
        thread, hang = threading.Thread(target=close, name="tailrace-close", daemon=True), TimeoutError()
        self._stop_waiting_for_close = lambda: outcomes.put_nowait(hang)
        self._aio.call_later(seconds, self._stop_waiting_for_close)
        thread.start()
        outcome = await outcomes.get()
        if outcome is hang:
            frame = sys._current_frames().get(thread.ident or 0)
            stack = "".join(traceback.format_stack(frame)) if frame else ""
            logger.critical("the engine's close() hangs\nTraceback (most recent call last):\n%s", stack.rstrip())
            return "its engine's close() did not return in time"
        if outcome is not None:
            logger.critical("the engine's close() failed", exc_info=outcome)
            return f"its engine's close() failed with {describe(outcome)}"
        return None

    async def _until_idle(self, loop: EngineLoop, deadline: Coroutine[Any, Any, Any]) -> None:
        async def idle() -> None:
            settled = asyncio.Event()
            self.loop_calls.call_soon(lambda: loop.when_idle(self.from_any_thread(settled.set)))
            await settled.wait()
            if open_calls := self.open_calls | loop.kv_transfer.service.active_moves:
                await asyncio.wait(open_calls)

        done, _ = await asyncio.wait([self.spawn(idle()), self.spawn(deadline)], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()  # Raises if the wait failed.


def _requests(count: int) -> str:
    return f"{count} request" + ("" if count == 1 else "s")
