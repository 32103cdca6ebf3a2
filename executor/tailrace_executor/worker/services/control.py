"""The Control service: loading a model, attaching clients, aborts and shutdown."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator

from grpc import StatusCode

from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_executor.worker.state.attachment import Attachment
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.control.server import caller
from tailrace_rpc.datapath.pipes import FRAME_VERSION, is_address
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import heartbeat_period
from tailrace_rpc.v1 import control_pb2 as pb
from tailrace_shm import offer_descriptor


class ControlService:
    def __init__(self, lifecycle: Lifecycle, key: Key) -> None:
        self._lifecycle = lifecycle
        self._key = key

    def init_worker(self, request: pb.InitWorkerRequest) -> AsyncGenerator[pb.InitWorkerResponse, None]:
        return self._lifecycle.load(request.config)

    async def get_worker_info(self, request: pb.GetWorkerInfoRequest) -> pb.GetWorkerInfoResponse:
        return pb.GetWorkerInfoResponse(info=self._lifecycle.info())

    async def shutdown(self, request: pb.ShutdownRequest) -> pb.ShutdownResponse:
        timeout = request.drain_timeout if request.HasField("drain_timeout") else None
        if timeout is not None and not 0 <= timeout < math.inf:
            raise RequestError(f"drain_timeout must be at least 0 and finite, not {timeout}")
        self._lifecycle.stop(drain=request.drain, timeout=timeout)
        return pb.ShutdownResponse()

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.ResetPrefixCacheResponse:
        lifecycle, done = self._lifecycle, asyncio.Event()
        lifecycle.loop_calls.call_soon(lifecycle.loop.reset_prefix_cache)
        lifecycle.loop_calls.call_soon(lifecycle.from_any_thread(done.set))
        await done.wait()
        return pb.ResetPrefixCacheResponse()

    async def abort(self, request: pb.AbortRequest) -> pb.AbortResponse:
        loop = self._lifecycle.loop
        self._lifecycle.loop_calls.call_soon(lambda: loop.abort(request.attachment_id, request.request_ids[:]))
        for ticket in request.tickets:
            await loop.kv_transfer.leases.release(loop.kv_transfer.tickets.verify(ticket).lease_id)
        return pb.AbortResponse()

    async def attach(self, request: pb.AttachRequest) -> AsyncGenerator[pb.AttachResponse, None]:
        """The client is attached for as long as this stream is open. It carries heartbeats, then why it closed."""
        lifecycle, loop = self._lifecycle, self._lifecycle.loop
        if lifecycle.state != pb.WORKER_STATE_READY:
            raise RequestError("the worker is not taking clients: it is starting or stopping", StatusCode.UNAVAILABLE)
        attached = pb.Attached(info=lifecycle.info())
        dropped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        async with contextlib.AsyncExitStack() as stack:
            if request.HasField("data_path"):
                await stack.enter_async_context(self._data_path(request.data_path, attached, dropped))
            yield pb.AttachResponse(attached=attached)
            period = heartbeat_period(attached.info.limits.stall_timeout)
            while True:
                ends, _ = await asyncio.wait([dropped, lifecycle.ended], timeout=period, return_when="FIRST_COMPLETED")
                if ends:
                    break
                beat = pb.Heartbeat(
                    steps=loop.stats.steps,
                    stalled_seconds=lifecycle.health.stalled_seconds,
                    pids=loop.pids,
                    training=loop.training.state,
                )
                yield pb.AttachResponse(heartbeat=beat)
            yield pb.AttachResponse(closed=ends.pop().result())

    @contextlib.asynccontextmanager
    async def _data_path(
        self, offer: pb.DataPathOffer, attached: pb.Attached, dropped: "asyncio.Future[str]"
    ) -> AsyncIterator[None]:
        """Gives a same-host client its request pipe and its arena, and writes their addresses into `attached`."""
        if offer.frame_version != FRAME_VERSION:
            raise RequestError(
                f"the client's frames are version {offer.frame_version} and the worker's {FRAME_VERSION}",
                StatusCode.FAILED_PRECONDITION,
            )
        if not is_address(offer.result_address) or len(offer.nonce) != 16:
            raise RequestError("result_address must be an abstract Tailrace socket, and nonce 16 bytes")
        lifecycle, loop = self._lifecycle, self._lifecycle.loop
        client = Attachment(loop.context, self._key, offer.result_address, offer.nonce)
        client.is_admin = caller.get().is_admin
        attached.attachment_id, attached.request_address = client.id, client.pipe.address
        attached.upload_offset = client.arena.uploads.start
        lifecycle.loop_calls.call_soon(lambda: loop.attach(client, lifecycle.from_any_thread(dropped.set_result)))
        try:
            async with offer_descriptor(client.arena.descriptor, client.keys.arena) as name:
                attached.arena_address = name
                yield
        finally:
            lifecycle.loop_calls.call_soon(lambda: loop.detach(client))
