"""Recording spans for the worker's timeline. When it is off, functions are not wrapped, so it costs nothing."""

import gc
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tailrace_rpc.internal.v1.frames_pb2 import Span

P = ParamSpec("P")
T = TypeVar("T")


class Tracer:
    """Any thread may record spans. Only one thread at a time may call `take`."""

    def __init__(self, enabled: bool, *, collections: bool = True) -> None:
        """With `collections`, the garbage collector's pauses are spans too, until `close`."""
        self.enabled = enabled
        self.spans: deque[tuple[str, int, int, int]] = deque(maxlen=100_000)  # Name, thread id, start, end.
        self._collection_began = 0
        if enabled and collections:
            gc.callbacks.append(self._on_collection)

    def wrap(self, name: str, function: Callable[P, T]) -> Callable[P, T]:
        if not self.enabled:
            return function

        def traced(*arguments: P.args, **options: P.kwargs) -> T:
            began = time.monotonic_ns()
            try:
                return function(*arguments, **options)
            finally:
                self._record(name, began)

        return traced

    def take(self) -> list[Span]:
        taken = [self.spans.popleft() for _ in range(len(self.spans))]
        return [
            Span(name=name, pid=os.getpid(), tid=tid, start_ns=start, end_ns=end) for name, tid, start, end in taken
        ]

    def close(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _record(self, name: str, began: int) -> None:
        self.spans.append((name, threading.get_native_id(), began, time.monotonic_ns()))

    def _on_collection(self, phase: str, info: dict[str, Any]) -> None:
        if phase == "start":
            self._collection_began = time.monotonic_ns()
        elif self._collection_began:
            self._record(f"gc {info['generation']}", self._collection_began)
