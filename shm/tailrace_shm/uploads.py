"""The end of an arena, through which the client sends large inputs to the worker. There the client allocates.

The client can change those bytes at any time, so the worker takes one copy of them, and looks only at that.
"""

import mmap
import os
import threading

from tailrace_shm.extents import Extents, whole_pages


class UploadWriter:
    """The client's side. Thread-safe."""

    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._map = memory
        self._lock = threading.RLock()  # A signal handler may submit while its thread holds the lock.
        self._free = Extents()
        self._free.add(start, len(memory) - start)

    def write(self, data: bytes) -> int | None:
        """Returns the offset of a copy of `data`, or None if there is no room."""
        with self._lock:
            offset = self._free.take(_room_for(len(data)))
        if offset is not None:
            self._map[offset : offset + len(data)] = data
        return offset

    def free(self, offset: int, size: int) -> None:
        self._map.madvise(mmap.MADV_REMOVE, offset, _room_for(size))
        with self._lock:
            self._free.add(offset, _room_for(size))


class UploadReader:
    """The worker's side. Thread-safe. It borrows the arena's descriptor until `close`."""

    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self.start = start
        self._end = end
        self._descriptor: int | None = descriptor
        self._lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        """Unlike a read of the mapping, this releases the GIL, and allocates no page that was never written."""
        if not self.start <= offset <= self._end - size:
            raise ValueError(f"no upload of {size} bytes can be at {offset} in the arena")
        with self._lock:
            if self._descriptor is None:
                raise ValueError("its client has left")
            return os.pread(self._descriptor, size, offset)

    def close(self) -> None:
        with self._lock:
            self._descriptor = None


def _room_for(size: int) -> int:
    return whole_pages(max(size, 1))
