"""The dialer's side of transfers. Each peer has a thread for its tasks, so a slow peer holds up no other."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from grpc import StatusCode

from tailrace_executor.transfer.link import IDLE_SECONDS, Backend, Greeting, Link
from tailrace_executor.transfer.memory_pool import Bytes
from tailrace_rpc.auth.keys import Key, StrPath
from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import RequestError, TailraceError, describe
from tailrace_rpc.v1 import transfer_pb2 as pb

T = TypeVar("T")

# What a peer that has restarted, or has closed an idle link, answers to the next call.
_STALE = (StatusCode.ABORTED, StatusCode.UNAUTHENTICATED, StatusCode.UNAVAILABLE)
_UNREACHABLE = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED)


class Peer:
    """The channel and the link to one peer. It connects on first use, and again after a failure."""

    def __init__(self, backend: Backend, key: Key, address: str, tls: bool | StrPath) -> None:
        self._backend = backend
        self._dial = partial(Channel, address, key, tls)
        self._address = address
        self._channel: Channel | None = None
        self._link: Link | None = None
        self._link_id = ""

    def move(self, request: pb.MoveRequest, data: Bytes) -> None:
        def request_move(channel: Channel) -> pb.MoveResponse:
            self._link = self._link or self._open_link(channel)
            request.link_id, request.size = self._link_id, len(data)
            return channel.call(methods.MOVE, request, self._backend.timeout)

        address = self._call(request_move).address
        assert self._link
        try:
            self._link.move(data, address, put=request.put)
            if request.put:
                self._link.await_receipt()
        except Exception as error:
            self.close()
            cause = f"the link to {self._address} broke during the transfer: {describe(error)}"
            raise RequestError(cause, StatusCode.UNAVAILABLE) from None

    def release(self, name: str) -> None:
        self._call(lambda channel: channel.call(methods.RELEASE, pb.ReleaseRequest(id=name), self._backend.timeout))

    def close(self) -> None:
        for part in (self._link, self._channel):
            if part:
                part.close()
        self._link = self._channel = None

    def _call(self, call: Callable[[Channel], T]) -> T:
        """Runs `call` on the channel. If an existing connection turns out to be stale, reconnects and retries once."""
        is_new_connection = self._channel is None
        try:
            if self._channel is None:
                self._channel = self._dial()
                self._channel.hello(self._backend.timeout)
            return call(self._channel)
        except RequestError as error:
            if error.code in _STALE + _UNREACHABLE or self._link is None:
                self.close()
            if error.code in _STALE and not is_new_connection:
                return self._call(call)
            if error.code in _UNREACHABLE and self._address not in str(error):
                raise RequestError(f"{self._address} does not answer: {error}", StatusCode.UNAVAILABLE) from None
            raise

    def _open_link(self, channel: Channel) -> Link:
        def exchange(ours: Greeting) -> Greeting:
            request = pb.MeetRequest(backend=self._backend.name, greeting=ours)
            response = channel.call(methods.MEET, request, self._backend.timeout)
            self._link_id = response.link_id
            return dict(response.greeting)

        try:
            return self._backend.open(exchange, dialing=True)
        except RequestError:
            raise
        except Exception as error:
            cause = f"cannot open a link from {self._backend.host} to {self._address}: {describe(error)}"
            raise RequestError(cause, StatusCode.UNAVAILABLE) from None


_TaskQueue = deque[tuple[Callable[[Peer], Any], Future[Any]]]


class Peers:
    """Thread-safe. A peer's thread and connection end once it has had no task for half of IDLE_SECONDS."""

    def __init__(self, backend: Backend, key: Key) -> None:
        self._backend = backend
        self._key = key
        self._changed = threading.Condition()
        self._tasks: dict[str, _TaskQueue] = {}  # By address. An entry exists while that peer's thread takes tasks.
        self._threads: set[threading.Thread] = set()
        self._closed = False

    def submit(self, address: str, task: Callable[[Peer], T], tls: bool | StrPath = False) -> Future[T]:
        """Queues `task` for the peer's thread, which runs tasks in order. Cancelling the future drops a queued task."""
        with self._changed:
            if self._closed:
                raise TailraceError("the data plane is closed")
            if address not in self._tasks:
                self._tasks[address] = deque()
                arguments = (address, Peer(self._backend, self._key, address, tls))
                thread = threading.Thread(target=self._run, args=arguments, name="tailrace-peer", daemon=True)
                self._threads.add(thread)
                thread.start()
            future = Future[T]()
            self._tasks[address].append((task, future))
            self._changed.notify_all()
        return future

    def close(self) -> None:
        """Refuses new tasks, and waits for those already submitted."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads.copy():
            thread.join()

    def _run(self, address: str, peer: Peer) -> None:
        tasks = self._tasks[address]
        with contextlib.closing(peer):
            while self._wait_for_task(address):
                self._run_next_task(peer, tasks)
        self._threads.discard(threading.current_thread())

    def _wait_for_task(self, address: str) -> bool:
        """Returns False, and forgets the peer, if no task comes before the idle timeout or `close`."""
        with self._changed:
            self._changed.wait_for(lambda: self._tasks[address] or self._closed, IDLE_SECONDS / 2)
            if self._tasks[address]:
                return True
            del self._tasks[address]
            return False

    def _run_next_task(self, peer: Peer, tasks: _TaskQueue) -> None:
        task, future = tasks.popleft()
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(task(peer))
        except Exception as error:
            failed = [future]
            if isinstance(error, RequestError) and error.code in _UNREACHABLE:
                # Fail the queued tasks too. Each would otherwise wait out its own timeout for the same error.
                for _ in range(len(tasks)):
                    queued = tasks.popleft()[1]
                    if queued.set_running_or_notify_cancel():
                        failed.append(queued)
            for each in failed:
                each.set_exception(error)
