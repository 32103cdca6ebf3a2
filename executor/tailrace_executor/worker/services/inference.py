"""The Inference service. To the engine loop, all Generate calls together are one more attachment."""

import asyncio
import os
import secrets
from collections.abc import AsyncGenerator

from grpc import StatusCode

from tailrace_executor.memory import format_bytes
from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_executor.worker.requests.adapter_names import find_adapter
from tailrace_executor.worker.services.responses import Responder
from tailrace_executor.worker.state.attachment import Attachment
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.control.server import caller
from tailrace_rpc.datapath.client import Link
from tailrace_rpc.datapath.ledger import Ledger, RequestState
from tailrace_rpc.datapath.pipes import Receiver
from tailrace_rpc.errors import EngineDeadError, RequestError
from tailrace_rpc.host.descriptors import check_descriptors
from tailrace_rpc.limits import heartbeat_period
from tailrace_rpc.trace import Tracer
from tailrace_rpc.v1 import inference_pb2 as pb
from tailrace_rpc.wire import check_request_size
from tailrace_shm import ArenaReader

_MAX_TOKENIZED = 1_000_000  # So that the reply stays under 4 MiB.


class _Gateway:
    """The client's end of that attachment."""

    def __init__(self, worker: Lifecycle, key: Key) -> None:
        self._worker, loop = worker, worker.loop
        self.ledger = Ledger()
        self.responders: dict[Responder, RequestState] = {}
        self._broken: asyncio.Queue[str] = asyncio.Queue()
        on_broken = worker.from_any_thread(self._broken.put_nowait)
        check_descriptors("the worker")
        results = Receiver(loop.context)
        self._client = client = Attachment(loop.context, key, results.address, secrets.token_bytes(16))
        client.is_gateway = client.is_admin = True  # Each call's own rights are checked as it comes.
        arena, tracer = (
            ArenaReader(os.dup(client.arena.descriptor)),
            Tracer(loop.loaded.info.tracing, collections=False),
        )
        self.link = Link(self.ledger, results, client.pipe.address, client.keys, arena, on_broken, tracer)
        worker.mailbox.post(lambda: loop.attach(client, on_broken))
        worker.spawn(self._keep())

    def give_up(self, responder: Responder, cause: str) -> None:
        """Ends a call's part here, and its request if that still runs."""
        if (state := self.responders.pop(responder, None)) is None:
            return
        responder.abandon(cause)
        if not state.done:
            loop, request_ids = self._worker.loop, [state.id]
            self._worker.mailbox.post(lambda: loop.abort(self._client.id, request_ids))

    async def _keep(self) -> None:
        """Does for Generate's callers what the SDK's watcher does for its own."""
        worker, loop = self._worker, self._worker.loop
        limit, most_unread = loop.loaded.config.stall_timeout, loop.loaded.config.max_unread_bytes
        broken = worker.spawn(self._broken.get())
        while not (broken.done() or worker.ended.done() or worker.health.stalled_seconds >= limit):
            self.link.tick()
            for responder in [each for each in self.responders if each.unsent_bytes > most_unread]:
                self.give_up(
                    responder, f"the caller left more than max_unread_bytes ({format_bytes(most_unread)}) unread"
                )
            await asyncio.wait([broken, worker.ended], timeout=heartbeat_period(limit), return_when="FIRST_COMPLETED")
        stuck = f"its engine made no progress for stall_timeout ({limit:g} s)"
        reason = next((future.result() for future in (worker.ended, broken) if future.done()), stuck)
        broken.cancel()
        self.ledger.death = f"the worker cannot finish the request: {reason}"
        self.link.close()
        worker.mailbox.post(lambda: loop.detach(self._client))


class InferenceService:
    def __init__(self, worker: Lifecycle, key: Key) -> None:
        self._worker = worker
        self._key = key
        self._gateway: _Gateway | None = None

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        check_request_size(request)
        if not (kind := request.WhichOneof("input")):
            raise RequestError("the request needs a prompt or chat")
        same = pb.GenerateRequest(**{kind: getattr(request, kind)})
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        ids = await asyncio.to_thread(self._worker.loop.intake.prompts.tokenize, same, special)
        if len(ids) > _MAX_TOKENIZED:
            raise RequestError(f"the text has {len(ids)} tokens; Tokenize returns at most {_MAX_TOKENIZED}")
        return pb.TokenizeResponse(token_ids=ids)

    async def generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        worker, aio = self._worker, asyncio.get_running_loop()
        patience = worker.loop.loaded.config.stall_timeout
        if worker.ended.done() or worker.health.stalled_seconds >= patience:
            raise EngineDeadError("the worker is shutting down, or stuck")
        find_adapter(worker.loop.loaded, request, admin=caller.get().is_admin)
        if self._gateway is None or self._gateway.ledger.death:
            self._gateway = _Gateway(worker, self._key)
        gateway, state = self._gateway, RequestState(request, streaming=True)
        responder = Responder(state, gateway.ledger)

        gateway.link.submit([(state, request)])
        gateway.responders[responder] = state
        worker.open_calls.add(closed := aio.create_future())
        stalled = f"the caller read nothing for stall_timeout ({patience:g} s)"
        try:
            while not responder.is_finished:
                await responder.news()
                for response in responder.take():
                    # A caller that stops reading would hold its logits for as long as its connection lasts.
                    deadline = aio.call_later(patience, gateway.give_up, responder, stalled)
                    try:
                        yield response
                    finally:
                        deadline.cancel()
            if responder.abandoned:
                raise RequestError(responder.abandoned, StatusCode.RESOURCE_EXHAUSTED)
            if state.error:
                raise state.error()
        finally:
            gateway.give_up(responder, "the call has ended")
            worker.open_calls.remove(closed)
            closed.set_result(None)
