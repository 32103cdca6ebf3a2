"""The Inference service: Generate and Tokenize.

Generate uses the same data path as a same-host SDK client. The service holds the client's end of one attachment,
called the gateway, and all Generate calls share it.
"""

import asyncio
import contextlib
import functools
import os
import secrets
from collections.abc import AsyncGenerator, Iterator

from grpc import StatusCode

from tailrace_executor.memory import format_bytes
from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_executor.worker.requests.quota import Quota
from tailrace_executor.worker.services.responses import Responder
from tailrace_executor.worker.state.attachment import Attachment
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.control.server import caller, connection
from tailrace_rpc.datapath.client import DataPathClient
from tailrace_rpc.datapath.ledger import Ledger, RequestState
from tailrace_rpc.datapath.pipes import Receiver
from tailrace_rpc.errors import EngineDeadError, RequestError
from tailrace_rpc.host.descriptors import check_descriptors
from tailrace_rpc.images.payloads import payload_of
from tailrace_rpc.limits import heartbeat_period
from tailrace_rpc.queue_limits import Load, load_of
from tailrace_rpc.trace import Tracer
from tailrace_rpc.v1 import inference_pb2 as pb
from tailrace_rpc.wire import check_request_size
from tailrace_shm import ArenaReader

_MAX_TOKENIZED = 1_000_000  # So that the reply stays under 4 MiB.


class _Gateway:
    """The client's end of the attachment that carries all Generate calls."""

    def __init__(self, lifecycle: Lifecycle, key: Key) -> None:
        self._lifecycle, loop = lifecycle, lifecycle.loop
        self.ledger = Ledger()
        self.responders: dict[Responder, RequestState] = {}
        self._broken: asyncio.Queue[str] = asyncio.Queue()
        on_broken = lifecycle.from_any_thread(self._broken.put_nowait)
        check_descriptors("the worker")
        results = Receiver(loop.context)
        self._client = client = Attachment(loop.context, key, results.address, secrets.token_bytes(16))
        client.is_gateway = True
        arena = ArenaReader(os.dup(client.arena.descriptor))
        tracer = Tracer(loop.loaded.info.tracing, collections=False)
        uploads = arena.open_uploads(client.arena.uploads.start)
        self.datapath = DataPathClient(
            self.ledger, results, client.pipe.address, client.keys, arena, uploads, on_broken, tracer
        )
        lifecycle.loop_calls.call_soon(lambda: loop.attach(client, on_broken))
        lifecycle.spawn(self._supervise())

    def abandon(self, responder: Responder, cause: str) -> None:
        """Stops responding to a call, and aborts its request if that is still running."""
        if (state := self.responders.pop(responder, None)) is None:
            return
        responder.abandon(cause)
        if not state.done:
            loop, request_ids = self._lifecycle.loop, [state.id]
            self._lifecycle.loop_calls.call_soon(lambda: loop.abort(self._client.id, request_ids))

    async def _supervise(self) -> None:
        """Drops callers that stop reading, and fails all calls if the worker ends or stalls."""
        lifecycle, loop = self._lifecycle, self._lifecycle.loop
        stall_timeout, max_unread_bytes = loop.loaded.config.stall_timeout, loop.loaded.config.max_unread_bytes
        broken = lifecycle.spawn(self._broken.get())
        while not (broken.done() or lifecycle.ended.done() or lifecycle.health.stalled_seconds >= stall_timeout):
            self.datapath.tick()
            for responder in [each for each in self.responders if each.unsent_bytes > max_unread_bytes]:
                self.abandon(
                    responder, f"the caller left more than max_unread_bytes ({format_bytes(max_unread_bytes)}) unread"
                )
            await asyncio.wait(
                [broken, lifecycle.ended], timeout=heartbeat_period(stall_timeout), return_when="FIRST_COMPLETED"
            )
        if lifecycle.ended.done():
            reason = lifecycle.ended.result()
        elif broken.done():
            reason = broken.result()
        else:
            reason = f"its engine made no progress for stall_timeout ({stall_timeout:g} s)"
        broken.cancel()
        self.ledger.death_reason = f"the worker cannot finish the request: {reason}"
        self.datapath.close()
        lifecycle.loop_calls.call_soon(lambda: loop.detach(self._client))


class InferenceService:
    def __init__(self, lifecycle: Lifecycle, key: Key) -> None:
        self._lifecycle = lifecycle
        self._key = key
        self._gateway: _Gateway | None = None
        self._tokenizing: dict[str, Load] = {}  # The Tokenize calls with images, by connection.

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        check_request_size(request)
        if not (kind := request.WhichOneof("input")):
            raise RequestError("the request needs a prompt or chat")
        as_generate = pb.GenerateRequest(
            **{kind: getattr(request, kind)},
            images=request.images,
            mm_processor_kwargs_json=request.mm_processor_kwargs_json,
        )
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        loop = self._lifecycle.loop

        def job() -> list[int]:
            payloads = [payload_of(image) for image in as_generate.images]
            return loop.prompts.tokenize(as_generate, special, payloads).token_ids

        threads, client, load = loop.planning_threads, connection.get(), load_of(as_generate)
        if request.images:
            with self._counting(client, load):
                ids = await asyncio.wrap_future(threads.submit_images(client, job))
        else:
            ids = await asyncio.wrap_future(threads.submit(client, load.tokens, job))
        if len(ids) > _MAX_TOKENIZED:
            raise RequestError(f"the text has {len(ids)} tokens; Tokenize returns at most {_MAX_TOKENIZED}")
        return pb.TokenizeResponse(token_ids=ids)

    @contextlib.contextmanager
    def _counting(self, client: str, load: Load) -> Iterator[None]:
        """Images are large and slow, so the limits on queued work apply to these calls, apart from Generate's."""
        held = self._tokenizing
        own, total = held.get(client, Load()), functools.reduce(Load.plus, held.values(), Load())
        Quota(self._lifecycle.loop.loaded.info.limits).check(load, own, total)
        held[client] = own.plus(load)
        try:
            yield
        finally:
            held[client] = held[client].minus(load)
            if not held[client].requests:
                del held[client]

    async def generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        check_request_size(request)  # gRPC lets in more than fits in a frame.
        lifecycle, aio = self._lifecycle, asyncio.get_running_loop()
        stall_timeout = lifecycle.loop.loaded.config.stall_timeout
        if lifecycle.ended.done() or lifecycle.health.stalled_seconds >= stall_timeout:
            raise EngineDeadError("the worker is shutting down, or stuck")
        if self._gateway is None or self._gateway.ledger.death_reason:
            self._gateway = _Gateway(lifecycle, self._key)
        gateway, state = self._gateway, RequestState(request, streaming=True)
        state.from_admin, state.connection = caller.get().is_admin, connection.get()
        responder = Responder(state, gateway.ledger)

        gateway.datapath.submit([(state, request)])
        gateway.responders[responder] = state
        closed = aio.create_future()
        lifecycle.open_calls.add(closed)
        stalled = f"the caller read nothing for stall_timeout ({stall_timeout:g} s)"
        try:
            while not responder.is_finished:
                await responder.wait_for_update()
                for response in responder.take():
                    # A caller that stops reading would hold its logits for as long as its connection lasts.
                    deadline = aio.call_later(stall_timeout, gateway.abandon, responder, stalled)
                    try:
                        yield response
                    finally:
                        deadline.cancel()
            if responder.abandoned:
                raise RequestError(responder.abandoned, StatusCode.RESOURCE_EXHAUSTED)
            if state.error:
                raise state.error()
        finally:
            gateway.abandon(responder, "the call has ended")
            lifecycle.open_calls.remove(closed)
            closed.set_result(None)
