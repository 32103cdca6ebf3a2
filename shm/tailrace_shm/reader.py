"""The client's side of an arena.

A region is released when its `MappedRegion` is garbage-collected, and every view keeps that object alive. The
arena is mapped once, writable, and never unmapped explicitly: the mapping ends with the last view. Finalizers may
run in any thread and while any lock is held, so they take no locks.
"""

import mmap
import os
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from tailrace_shm.extents import whole_pages
from tailrace_shm.uploads import UploadWriter


@dataclass(eq=False)
class _RegionRecord:
    """What the reader knows of an open region. It outlives the `MappedRegion`, whose finalizer needs it."""

    offset: int
    size: int
    filled: int = 0
    forked: bool = False  # A forked child may have views of it, so it is never released.


class _View(np.ndarray[Any, Any]):
    region: "MappedRegion"


class MappedRegion:
    """A handle on one region. The writer does not reuse the region while this, or any view of it, is alive."""

    def __init__(self, memory: mmap.mmap, record: _RegionRecord) -> None:
        self._map = memory
        self._record = record

    def mark_filled(self, size: int) -> None:
        """Says how much of the region holds data. The writer takes back the rest."""
        if size > self._record.size:
            raise ValueError(f"{size} bytes reach past a region of {self._record.size}")
        self._record.filled = max(size, self._record.filled)

    def view(self, size: int) -> np.ndarray[Any, Any]:
        """The first `size` bytes, as a buffer that keeps the region alive."""
        self.mark_filled(size)
        view = _View(size, np.uint8, self._map, self._record.offset)
        view.region = self
        return view


class ArenaReader:
    def __init__(self, descriptor: int) -> None:
        """Maps the arena, and closes `descriptor`."""
        try:
            self._map = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)
        self._records: dict[int, _RegionRecord] = {}  # By offset.
        self._released: deque[int] = deque()
        self._closed = False
        self._pid = os.getpid()
        _readers.add(self)

    def open_region(self, offset: int, size: int) -> MappedRegion:
        """`size` is the most that the region may come to hold."""
        if offset % mmap.PAGESIZE or not 0 <= offset <= offset + size <= len(self._map) or size < 0:
            raise ValueError(f"no region of {size} bytes can be at {offset} in the arena")
        if offset in self._records:
            raise ValueError(f"the region at {offset} is held already")
        record = self._records[offset] = _RegionRecord(offset, size)
        region = MappedRegion(self._map, record)
        weakref.finalize(region, self._on_region_collected, record).atexit = False
        return region

    def open_uploads(self, start: int) -> UploadWriter:
        """Call once, with the `start` of the writer's `uploads`."""
        return UploadWriter(self._map, start)

    def take_released(self) -> list[int]:
        """Offsets that the writer may now reuse. One thread at a time calls this."""
        return [self._released.popleft() for _ in range(len(self._released))]

    def close(self) -> None:
        """Call once the writer has gone. Frees every page except the filled pages of open regions.

        Those pages are freed later, as each region is garbage-collected.
        """
        self._closed = True
        start = 0
        for offset, record in sorted(self._records.copy().items()):
            self._punch_hole(start, offset)
            start = max(start, offset + whole_pages(record.filled))
        self._punch_hole(start, len(self._map))

    def _on_region_collected(self, record: _RegionRecord) -> None:
        if record.forked or os.getpid() != self._pid:
            return
        del self._records[record.offset]
        if self._closed:
            self._punch_hole(record.offset, record.offset + whole_pages(record.filled))
        else:
            self._released.append(record.offset)

    def _punch_hole(self, start: int, end: int) -> None:
        if end > start:
            self._map.madvise(mmap.MADV_REMOVE, start, end - start)


_readers: "weakref.WeakSet[ArenaReader]" = weakref.WeakSet()


def _pin_regions() -> None:
    for reader in list(_readers):
        for record in reader._records.copy().values():
            record.forked = True


os.register_at_fork(before=_pin_regions)
