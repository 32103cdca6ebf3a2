"""Calls from other threads, for the main thread to make between steps."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Mailbox:
    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC)  # Readable while calls wait.
        self._calls: deque[Callable[[], object]] = deque()

    def post(self, call: Callable[[], object]) -> None:
        """An exception from `call` ends the worker."""
        self._calls.append(call)
        self.wake()

    def wake(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def ask(self, call: Callable[[], T]) -> Future[T]:
        """The outcome goes to the future. The call is made even if nobody waits any more."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def answer() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        self.post(answer)
        return future

    def run(self) -> None:
        """Blocks until there are calls, and makes them."""
        os.read(self.descriptor, 8)  # Unlike eventfd_read, it goes on after a signal.
        for _ in range(len(self._calls)):
            self._calls.popleft()()
