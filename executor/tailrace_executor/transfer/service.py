"""The Transfer service: the answering side. Each link has a thread, so a slow peer holds up no other."""

import asyncio
import contextlib
import logging
import queue
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from grpc import StatusCode

from tailrace_executor.transfer.link import IDLE_SECONDS, Backend, Greeting, Link
from tailrace_executor.transfer.memory_pool import Bytes
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.v1 import transfer_pb2 as pb

logger = logging.getLogger("tailrace.transfer")


class TensorStore(Protocol):
    """What peers can get from this process, and put there."""

    async def memory_for(self, request: pb.MoveRequest) -> Bytes:
        """In the pool: the bytes to get, or room for those to put."""

    def keep(self, request: pb.MoveRequest, data: Bytes) -> None:
        """All that was put has arrived. Called on the link's thread."""

    async def release(self, name: str) -> None: ...


class _Move(NamedTuple):
    request: pb.MoveRequest
    data: Bytes
    over: Callable[[], object]


class TransferService:
    """Lives on an event loop. `moving` holds a future for each tensor that is under way."""

    def __init__(self, backend: Backend, store: TensorStore) -> None:
        self.moving: set[asyncio.Future[None]] = set()
        self._backend = backend
        self._store = store
        self._lock = threading.Lock()  # No move is queued for a link once its thread has taken it from `_links`.
        self._links: dict[str, queue.SimpleQueue[_Move | None]] = {}
        self._threads: set[threading.Thread] = set()

    async def meet(self, request: pb.MeetRequest) -> pb.MeetResponse:
        if request.backend != self._backend.name:
            cause = f"this side's transfer back end is {self._backend.name}, not {request.backend}"
            raise RequestError(cause, StatusCode.FAILED_PRECONDITION)
        link_id, ours = secrets.token_hex(16), Future[Greeting]()
        ours.set_running_or_notify_cancel()
        self._links[link_id] = queue.SimpleQueue()
        arguments = (link_id, dict(request.greeting), ours)
        self._threads.add(
            thread := threading.Thread(target=self._run, args=arguments, name="tailrace-link", daemon=True)
        )
        thread.start()
        return pb.MeetResponse(link_id=link_id, greeting=await asyncio.wrap_future(ours))

    async def move(self, request: pb.MoveRequest) -> pb.MoveResponse:
        with self._lock:
            self._queue_of(request.link_id).put(None)  # Keeps it from idling out once a lease is used up.
        aio = asyncio.get_running_loop()
        self.moving.add(over := aio.create_future())
        over.add_done_callback(self.moving.discard)
        with contextlib.ExitStack() as undo:
            undo.callback(over.set_result, None)
            data = await self._store.memory_for(request)
            with self._lock:
                moves = self._queue_of(request.link_id)
                moves.put(_Move(request, data, lambda: aio.call_soon_threadsafe(over.set_result, None)))
            undo.pop_all()
        return pb.MoveResponse(address=data.ctypes.data)

    async def release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        await self._store.release(request.id)
        return pb.ReleaseResponse()

    def close(self) -> None:
        """From any thread, once no more calls come. It waits for tensors that are under way."""
        with self._lock:
            while self._links:
                self._links.popitem()[1].put(None)
        for thread in self._threads.copy():
            thread.join()

    def _queue_of(self, link_id: str) -> "queue.SimpleQueue[_Move | None]":
        if link_id not in self._links:
            raise RequestError("the link is closed", StatusCode.ABORTED)
        return self._links[link_id]

    def _run(self, link_id: str, theirs: Greeting, ours: "Future[Greeting]") -> None:
        def exchange(greeting: Greeting) -> Greeting:
            ours.set_result(greeting)
            return theirs

        moves = self._links.get(link_id) or queue.SimpleQueue()
        try:
            with contextlib.closing(self._backend.open(exchange, dialing=False)) as link:
                while link_id in self._links:
                    self._serve(link, moves.get(timeout=IDLE_SECONDS))
                    self._backend.pool.sweep()
        except queue.Empty:
            pass
        except Exception as error:
            logger.warning("a transfer link failed: %s", describe(error))
            if not ours.done():
                ours.set_exception(RequestError(f"cannot open a link: {describe(error)}", StatusCode.UNAVAILABLE))
        with self._lock:
            self._links.pop(link_id, None)
        while not moves.empty():
            if move := moves.get():
                move.over()
        self._backend.pool.sweep()
        self._threads.discard(threading.current_thread())

    def _serve(self, link: Link, move: _Move | None) -> None:
        if move:
            try:
                link.serve(move.data, put=move.request.put)
                if move.request.put:
                    self._store.keep(move.request, move.data)
                    link.send_receipt()
            finally:
                move.over()
