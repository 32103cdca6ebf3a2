"""The Transfer service: the answerer's side. Each link has a thread, so a slow peer holds up no other."""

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
        """A buffer in the memory pool: the tensor's bytes for a get, or room for them for a put."""

    def finish_put(self, request: pb.MoveRequest, data: Bytes) -> None:
        """Called on the link's thread, once all the bytes of a put are in `data`."""

    async def release(self, name: str) -> None: ...


class _Move(NamedTuple):
    request: pb.MoveRequest
    data: Bytes
    on_done: Callable[[], object]  # Called once, whether the move succeeds, fails or never starts.


class TransferService:
    """The gRPC handlers, which run on an event loop. `active_moves` has a future for each transfer in progress."""

    def __init__(self, backend: Backend, store: TensorStore) -> None:
        self.active_moves: set[asyncio.Future[None]] = set()
        self._backend = backend
        self._store = store
        self._lock = threading.Lock()  # Ensures that no move is queued after a link's thread removes it from `_links`.
        # Each link's queue of moves, by link id. None only wakes the link's thread.
        self._links: dict[str, queue.SimpleQueue[_Move | None]] = {}
        self._threads: set[threading.Thread] = set()

    async def meet(self, request: pb.MeetRequest) -> pb.MeetResponse:
        if request.backend != self._backend.name:
            cause = f"this side's transfer back end is {self._backend.name}, not {request.backend}"
            raise RequestError(cause, StatusCode.FAILED_PRECONDITION)
        link_id = secrets.token_hex(16)
        our_greeting = Future[Greeting]()
        our_greeting.set_running_or_notify_cancel()  # A cancelled call must not cancel it: the thread will set it.
        self._links[link_id] = queue.SimpleQueue()
        arguments = (link_id, dict(request.greeting), our_greeting)
        thread = threading.Thread(target=self._run_link, args=arguments, name="tailrace-link", daemon=True)
        self._threads.add(thread)
        thread.start()
        return pb.MeetResponse(link_id=link_id, greeting=await asyncio.wrap_future(our_greeting))

    async def move(self, request: pb.MoveRequest) -> pb.MoveResponse:
        # `memory_for` uses up a lease, so first check that the link is open, and restart its idle timeout.
        with self._lock:
            self._queue_of(request.link_id).put(None)
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        self.active_moves.add(done)
        done.add_done_callback(self.active_moves.discard)
        with contextlib.ExitStack() as undo:
            undo.callback(done.set_result, None)
            data = await self._store.memory_for(request)
            with self._lock:
                moves = self._queue_of(request.link_id)
                moves.put(_Move(request, data, lambda: loop.call_soon_threadsafe(done.set_result, None)))
            undo.pop_all()
        return pb.MoveResponse(address=data.ctypes.data)

    async def release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        await self._store.release(request.id)
        return pb.ReleaseResponse()

    def close(self) -> None:
        """Closes all links, and waits for transfers in progress. Call it from any thread, once no more calls come."""
        with self._lock:
            while self._links:
                _, moves = self._links.popitem()
                moves.put(None)
        for thread in self._threads.copy():
            thread.join()

    def _queue_of(self, link_id: str) -> "queue.SimpleQueue[_Move | None]":
        if link_id not in self._links:
            raise RequestError("the link is closed", StatusCode.ABORTED)
        return self._links[link_id]

    def _run_link(self, link_id: str, their_greeting: Greeting, our_greeting: "Future[Greeting]") -> None:
        def exchange(greeting: Greeting) -> Greeting:
            our_greeting.set_result(greeting)
            return their_greeting

        moves = self._links.get(link_id) or queue.SimpleQueue()  # `close` may have removed the link already.
        try:
            with contextlib.closing(self._backend.open(exchange, dialing=False)) as link:
                while link_id in self._links:
                    self._serve(link, moves.get(timeout=IDLE_SECONDS))
                    self._backend.pool.free_dropped()
        except queue.Empty:  # The link was idle.
            pass
        except Exception as error:
            logger.warning("a transfer link failed: %s", describe(error))
            if not our_greeting.done():
                our_greeting.set_exception(
                    RequestError(f"cannot open a link: {describe(error)}", StatusCode.UNAVAILABLE)
                )
        with self._lock:
            self._links.pop(link_id, None)
        while not moves.empty():
            if move := moves.get():
                move.on_done()
        self._backend.pool.free_dropped()
        self._threads.discard(threading.current_thread())

    def _serve(self, link: Link, move: _Move | None) -> None:
        if move:
            try:
                link.serve(move.data, put=move.request.put)
                if move.request.put:
                    self._store.finish_put(move.request, move.data)
                    link.send_receipt()
            finally:
                move.on_done()
