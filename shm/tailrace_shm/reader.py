"""The client's side of an arena.

A region is released when its region is gone, and every view holds the region. The arena is mapped
once, writable, and never closed: the mapping goes with the last view. Finalizers may run in any
thread and under any lock, so they take none.
"""

import mmap
import os
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from tailrace_shm.extents import whole_pages


@dataclass(eq=False)
class _Held:
    offset: int
    size: int
    filled: int = 0
    forked: bool = False  # A forked child may have views of it, so it is never released.


class _View(np.ndarray[Any, Any]):
    region: "MappedRegion"


class MappedRegion:
    """The right to one region."""

    def __init__(self, memory: mmap.mmap, held: _Held) -> None:
        self._map = memory
        self._held = held

    def mark_filled(self, size: int) -> None:
        """Says how much of the region holds data. The writer takes back the rest."""
        if size > self._held.size:
            raise ValueError(f"{size} bytes reach past a region of {self._held.size}")
        self._held.filled = max(size, self._held.filled)

    def view(self, size: int) -> np.ndarray[Any, Any]:
        """The first `size` bytes, as a buffer that keeps the region alive."""
        self.mark_filled(size)
        view = np.frombuffer(self._map, np.uint8, size, self._held.offset).view(_View)
        view.region = self
        return view


class ArenaReader:
    def __init__(self, descriptor: int) -> None:
        """Takes over the descriptor."""
        try:
            self._map = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)
        self._held: dict[int, _Held] = {}
        self._released: deque[int] = deque()
        self._closed = False
        self._pid = os.getpid()
        _readers.add(self)

    def open_region(self, offset: int, size: int) -> MappedRegion:
        """`size` is the most that the region may come to hold."""
        if offset % mmap.PAGESIZE or not 0 <= offset <= offset + size <= len(self._map) or size < 0:
            raise ValueError(f"no region of {size} bytes can be at {offset} in the arena")
        if offset in self._held:
            raise ValueError(f"the region at {offset} is held already")
        held = self._held[offset] = _Held(offset, size)
        region = MappedRegion(self._map, held)
        weakref.finalize(region, self._drop, held).atexit = False
        return region

    def take_released(self) -> list[int]:
        """Offsets that the writer may now reuse. One thread at a time calls this."""
        return [self._released.popleft() for _ in range(len(self._released))]

    def close(self) -> None:
        """For when the writer has gone: frees every page but those of open regions, and those as they end."""
        self._closed = True
        start = 0
        for offset, held in sorted(self._held.copy().items()):
            self._punch(start, offset)
            start = max(start, offset + whole_pages(held.filled))
        self._punch(start, len(self._map))

    def _drop(self, held: _Held) -> None:
        if held.forked or os.getpid() != self._pid:
            return
        del self._held[held.offset]
        if self._closed:
            self._punch(held.offset, held.offset + whole_pages(held.filled))
        else:
            self._released.append(held.offset)

    def _punch(self, start: int, end: int) -> None:
        if end > start:
            self._map.madvise(mmap.MADV_REMOVE, start, end - start)


_readers: "weakref.WeakSet[ArenaReader]" = weakref.WeakSet()


def _pin_regions() -> None:
    for reader in list(_readers):
        for held in reader._held.copy().values():
            held.forked = True


os.register_at_fork(before=_pin_regions)
