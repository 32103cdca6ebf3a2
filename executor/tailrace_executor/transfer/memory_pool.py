"""The memory that peers read and write. It is one mapping, so that a back end registers it once."""

import os
import threading
import weakref
from collections import deque
from functools import cached_property

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray

from tailrace_executor.memory import format_bytes
from tailrace_rpc.errors import RequestError
from tailrace_shm import ArenaWriter

Bytes = NDArray[np.uint8]


class MemoryPool:
    """Safe from many threads. Pages are taken when first written."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.retired: list[Bytes] = []  # Never to be reused, since a peer may yet write there.
        self._lock = threading.Lock()
        self._dropped: deque[int] = deque()  # Finalizers run under any lock, so they only note the offset.

    def whole(self) -> Bytes:
        with self._lock:
            return np.frombuffer(self._arena.memory, np.uint8)

    def take(self, size: int) -> Bytes:
        """Its room is reused once the array and all views of it are gone."""
        self.sweep()
        with self._lock:
            try:
                offset = self._arena.reserve(size)
            except (MemoryError, OverflowError):
                cause = (
                    f"the transfer pool has no room for {format_bytes(size)}: "
                    f"{format_bytes(self._arena.used_bytes)} of its {format_bytes(self.capacity)} are in use"
                )
                raise RequestError(cause, StatusCode.RESOURCE_EXHAUSTED) from None
            array = np.frombuffer(self._arena.view(offset, size), np.uint8)
        weakref.finalize(array, self._dropped.append, offset).atexit = False
        return array

    def sweep(self) -> None:
        """Frees what has been dropped. Beyond a reserve, its pages go back to the system."""
        with self._lock:
            while self._dropped:
                self._arena.free(self._dropped.popleft())

    @cached_property
    def _arena(self) -> ArenaWriter:
        arena = ArenaWriter(self.capacity)
        weakref.finalize(self, _close, arena, os.getpid()).atexit = False
        return arena


def _close(arena: ArenaWriter, pid: int) -> None:
    if os.getpid() == pid:  # A forked child shares the pages.
        arena.close()
