"""How other threads reach the engine loop: they queue calls, which the main thread makes between steps."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class LoopCalls:
    """Calls are made in the order in which they were queued."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC)  # Readable while calls wait, so the loop can poll it.
        self._calls: deque[Callable[[], object]] = deque()

    def call_soon(self, call: Callable[[], object]) -> None:
        """An exception from `call` ends the worker."""
        self._calls.append(call)
        self.wake()

    def submit(self, call: Callable[[], T], expected: type[Exception] = Exception) -> Future[T]:
        """Like `call_soon`, but the result or an `expected` exception goes to the future, which cannot be cancelled."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def answer() -> None:
            try:
                future.set_result(call())
            except expected as error:
                future.set_exception(error)

        self.call_soon(answer)
        return future

    def wake(self) -> None:
        """Interrupts the loop's wait, with no call to make."""
        os.eventfd_write(self.descriptor, 1)

    def run_pending(self) -> None:
        """On the main thread: blocks until it is woken, and makes the calls that wait."""
        os.read(self.descriptor, 8)  # Unlike os.eventfd_read, this retries when a signal interrupts it.
        for _ in range(len(self._calls)):
            self._calls.popleft()()
