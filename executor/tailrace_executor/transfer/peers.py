"""The dialing side. Each peer has a thread, which does its errands in order, so a slow one holds up no other."""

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
    """Connects on first use, and again after a failure."""

    def __init__(self, backend: Backend, key: Key, address: str, tls: bool | StrPath) -> None:
        self._backend = backend
        self._dial = partial(Channel, address, key, tls)
        self._address = address
        self._channel: Channel | None = None
        self._link: Link | None = None
        self._link_id = ""

    def move(self, request: pb.MoveRequest, data: Bytes) -> None:
        def ask(channel: Channel) -> pb.MoveResponse:
            self._link = self._link or self._meet(channel)
            request.link_id, request.size = self._link_id, len(data)
            return channel.call(methods.MOVE, request, self._backend.timeout)

        address = self._call(ask).address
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
        fresh = self._channel is None
        try:
            if self._channel is None:
                self._channel = self._dial()
                self._channel.hello(self._backend.timeout)
            return call(self._channel)
        except RequestError as error:
            if error.code in _STALE + _UNREACHABLE or self._link is None:
                self.close()
            if error.code in _STALE and not fresh:
                return self._call(call)
            if error.code in _UNREACHABLE and self._address not in str(error):
                raise RequestError(f"{self._address} does not answer: {error}", StatusCode.UNAVAILABLE) from None
            raise

    def _meet(self, channel: Channel) -> Link:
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


_Errands = deque[tuple[Callable[[Peer], Any], Future[Any]]]


class Peers:
    """Safe from many threads. A peer that is not needed for a while is forgotten."""

    def __init__(self, backend: Backend, key: Key) -> None:
        self._backend = backend
        self._key = key
        self._changed = threading.Condition()
        self._errands: dict[str, _Errands] = {}
        self._threads: set[threading.Thread] = set()
        self._closed = False

    def send(self, address: str, errand: Callable[[Peer], T], tls: bool | StrPath = False) -> Future[T]:
        """Cancelling the future withdraws an errand that has not begun."""
        with self._changed:
            if self._closed:
                raise TailraceError("the data plane is closed")
            if address not in self._errands:
                self._errands[address] = deque()
                arguments = (address, Peer(self._backend, self._key, address, tls))
                thread = threading.Thread(target=self._run, args=arguments, name="tailrace-peer", daemon=True)
                self._threads.add(thread)
                thread.start()
            self._errands[address].append((errand, future := Future[T]()))
            self._changed.notify_all()
        return future

    def close(self) -> None:
        """Waits for the errands that were sent."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads.copy():
            thread.join()

    def _run(self, address: str, peer: Peer) -> None:
        errands = self._errands[address]
        with contextlib.closing(peer):
            while self._has_errand(address):
                self._do_next(peer, errands)
        self._threads.discard(threading.current_thread())

    def _has_errand(self, address: str) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._errands[address] or self._closed, IDLE_SECONDS / 2)
            return bool(self._errands[address] or self._errands.pop(address))

    def _do_next(self, peer: Peer, errands: _Errands) -> None:
        errand, future = errands.popleft()
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(errand(peer))
        except Exception as error:
            # Those that queued behind it would each wait just as long for the same answer.
            unreachable = isinstance(error, RequestError) and error.code in _UNREACHABLE
            behind = [errands.popleft()[1] for _ in range(len(errands) if unreachable else 0)]
            for each in [future, *filter(Future.set_running_or_notify_cancel, behind)]:
                each.set_exception(error)
