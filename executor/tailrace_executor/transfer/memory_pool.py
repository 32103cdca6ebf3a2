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
    """Thread-safe. A page uses no memory until it is first written."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.quarantined: list[Bytes] = []  # Buffers of failed puts. Never reused: a peer may still write there.
        self._lock = threading.Lock()
        self._dropped: deque[int] = deque()  # A finalizer must take no lock, so it only queues the offset here.

    def as_array(self) -> Bytes:
        """The whole pool, for a back end to register."""
        with self._lock:
            return np.frombuffer(self._arena.memory, np.uint8)

    def allocate(self, size: int) -> Bytes:
        """Returns a buffer of `size` bytes. Its memory is reused once the array and all views of it are gone."""
        self.free_dropped()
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

    def free_dropped(self) -> None:
        """Frees the buffers that were garbage-collected. Free pages beyond the arena's warm set go back to the OS."""
        with self._lock:
            while self._dropped:
                self._arena.free(self._dropped.popleft())

    def release_free_pages(self) -> None:
        """Gives the warm set back to the OS too."""
        self.free_dropped()
        with self._lock:
            if "_arena" in vars(self):
                self._arena.release_free_pages()

    @cached_property
    def _arena(self) -> ArenaWriter:
        arena = ArenaWriter(self.capacity)
        weakref.finalize(self, _close, arena, os.getpid()).atexit = False
        return arena


def _close(arena: ArenaWriter, pid: int) -> None:
    if os.getpid() == pid:  # A forked child shares the pages.
        arena.close()
