"""The methods of the Control service that a training loop calls: weight updates, pauses and sleep.

gRPC cancels a handler whose caller has gone. Each one therefore queues its clean-up for the engine loop in a `finally`
block, where it follows whatever the handler had queued before.
"""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from grpc import StatusCode

from tailrace_executor.engine import Capability, SleepPart, WeightTensor
from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_executor.worker.loop import EngineLoop
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.errors import RequestError
from tailrace_rpc.training import MAX_WEIGHT_VERSION, PAUSE_MODES, staging_key
from tailrace_rpc.v1 import control_pb2 as pb
from tailrace_shm import offer_descriptor

T = TypeVar("T")

_PARTS = {"kv_cache": SleepPart.KV_CACHE, "model": SleepPart.WEIGHTS, "model_weights": SleepPart.WEIGHTS}


class TrainingService:
    def __init__(self, lifecycle: Lifecycle, key: Key) -> None:
        self._lifecycle = lifecycle
        self._loop_calls = lifecycle.loop_calls
        self._key = key
        self._turn = asyncio.Lock()  # Calls take effect one at a time.

    async def stage_weights(self, request: pb.StageWeightsRequest) -> AsyncGenerator[pb.StageWeightsResponse, None]:
        loop, staging_id = self._loop_for("a weight update"), secrets.token_hex(16)
        config = loop.loaded.config
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._loop_calls.call_soon, lambda: loop.stagings.abandon(staging_id))
            staging = await self._try(lambda: loop.stagings.open(staging_id, request.attachment_id))
            response = pb.StageWeightsResponse(
                staging_id=staging_id,
                max_bytes=staging.max_bytes,
                transfer_backend=config.transfer_backend,
                transfer_host=config.transfer_host,
                transfer_timeout=config.transfer_timeout,
            )
            if area := staging.area:
                descriptor = os.dup(area.descriptor)  # The engine loop may close the area while this stream is open.
                stack.callback(os.close, descriptor)
                offer = offer_descriptor(descriptor, staging_key(self._key, staging_id))
                response.area_id, response.area_address = area.id, await stack.enter_async_context(offer)
            yield response
            await asyncio.wait([self._lifecycle.ended])

    async def update_weights(self, request: pb.UpdateWeightsRequest) -> pb.UpdateWeightsResponse:
        loop, mode = self._loop_for("a weight update"), _mode(request.mode, pb.PAUSE_MODE_WAIT)
        controls = loop.training
        await self._until_received(request.after)
        async with self._source(request) as source, self._turn:
            given = request.HasField("weight_version")
            version = request.weight_version if given else controls.state.weight_version + 1
            if version > MAX_WEIGHT_VERSION:
                raise RequestError(f"weight_version must be at most {MAX_WEIGHT_VERSION}, not {version}")
            checked = await self._try(lambda: controls.check(source))
            state = await self._with_engine_stopped(mode, lambda: controls.update(checked, version))
        return pb.UpdateWeightsResponse(state=state)

    async def pause_generation(self, request: pb.PauseGenerationRequest) -> pb.PauseGenerationResponse:
        controls, mode = self._loop_for("a pause").training, _mode(request.mode, pb.PAUSE_MODE_ABORT)
        await self._until_received(request.after)
        if mode == pb.PAUSE_MODE_ABORT and self._turn.locked():  # The call ahead may be waiting for these requests.
            self._loop_calls.call_soon(controls.abort_requests)
        async with self._turn:
            return pb.PauseGenerationResponse(state=await self._with_engine_stopped(mode, controls.pause))

    async def resume_generation(self, request: pb.ResumeGenerationRequest) -> pb.ResumeGenerationResponse:
        controls = self._loop_for("a pause").training
        async with self._turn:
            await self._change(controls.resume)
            return pb.ResumeGenerationResponse(state=controls.state)

    async def sleep(self, request: pb.SleepRequest) -> pb.SleepResponse:
        controls, mode = self._loop_for("sleep").training, _mode(request.mode, pb.PAUSE_MODE_WAIT)
        parts = _parts(request.tags)
        await self._until_received(request.after)
        async with self._turn:
            return pb.SleepResponse(state=await self._with_engine_stopped(mode, lambda: controls.sleep(parts)))

    async def wake_up(self, request: pb.WakeUpRequest) -> pb.WakeUpResponse:
        controls, parts = self._loop_for("sleep").training, _parts(request.tags)
        async with self._turn:
            await self._change(lambda: controls.wake_up(parts))
            return pb.WakeUpResponse(state=controls.state)

    def _loop_for(self, what: str) -> EngineLoop:
        loop = self._lifecycle.loop
        if Capability.WEIGHT_UPDATES not in loop.loaded.capabilities:
            cause = f"{what} needs the capability {Capability.WEIGHT_UPDATES}, which this worker's engine lacks"
            raise RequestError(cause, StatusCode.FAILED_PRECONDITION)
        if self._lifecycle.stopping:
            raise RequestError("the worker is shutting down", StatusCode.UNAVAILABLE)
        return loop

    @contextlib.asynccontextmanager
    async def _source(self, request: pb.UpdateWeightsRequest) -> AsyncIterator[Sequence[WeightTensor] | str]:
        """The argument of the engine's `check_weights`. Its memory stays as it is while the context lasts."""
        if request.folder:
            yield request.folder
            return
        if not request.HasField("staged"):
            raise RequestError("an update needs a folder or staged tensors")
        stagings, staging_id = self._lifecycle.loop.stagings, request.staged.staging_id
        taken, keep_area = self._loop_calls.submit(lambda: stagings.take(staging_id)), True
        try:
            if not await asyncio.wrap_future(taken):
                raise RequestError("the staging is unknown, closed or used already", StatusCode.FAILED_PRECONDITION)
            yield await self._try(lambda: stagings.tensors(request.staged))
        except asyncio.CancelledError:
            keep_area = False
            raise
        finally:
            self._loop_calls.call_soon(
                lambda: stagings.finish(staging_id, keep_area=keep_area) if taken.result() else None
            )

    async def _with_engine_stopped(self, mode: int, change: Callable[[], None]) -> pb.TrainingState:
        controls = self._lifecycle.loop.training
        try:
            await self._change(lambda: controls.begin(mode))
            await self._until(controls.has_no_requests_to_wait_for)
            await self._change(controls.stop_engine)
            await self._until(controls.is_settled)
            await self._change(change)
            await self._until(lambda: True)  # For one step, which logs the engine's KV events.
            return controls.state
        finally:
            self._loop_calls.call_soon(controls.end)

    async def _until_received(self, last: pb.LastRequest) -> None:
        if last.request_id:
            await self._until(lambda: self._lifecycle.loop.has_received(last.attachment_id, last.request_id))

    async def _until(self, condition: Callable[[], bool]) -> None:
        met = Future[None]()
        self._loop_calls.call_soon(lambda: self._lifecycle.loop.when(condition, met))
        await asyncio.wrap_future(met)

    async def _try(self, call: Callable[[], T]) -> T:
        """Runs a call on the engine loop. It leaves the engine as it is, so any exception fails the call alone."""
        return await asyncio.wrap_future(self._loop_calls.submit(call))

    async def _change(self, call: Callable[[], None]) -> None:
        """Here any exception but a RequestError ends the worker, since the engine may be half changed."""
        await asyncio.wrap_future(self._loop_calls.submit(call, expected=RequestError))


def _mode(given: int, default: int) -> int:
    if given and given not in PAUSE_MODES.values():
        raise RequestError(f"mode must be wait, abort or keep, and {given} is none of them")
    return given or default


def _parts(tags: Iterable[str]) -> set[SleepPart]:
    if unknown := [tag for tag in tags if tag not in _PARTS]:
        raise RequestError(f"unknown tag {unknown[0][:100]!r}; the tags are {', '.join(_PARTS)}")
    return {_PARTS[tag] for tag in tags} or set(SleepPart)
