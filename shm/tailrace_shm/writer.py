"""The worker's side of an arena, which owns the allocator.

Every page is in one of three places: a region, the warm set (free, and perhaps still in memory) or
the cold set (free, and given back to the system). Regions start and end on page boundaries, since
MADV_REMOVE works on whole pages. One thread uses a writer.
"""

import fcntl
import mmap
import os
import resource

from tailrace_shm.extents import Extents, whole_pages

WARM_BYTES = 256 << 20


class ArenaFullError(MemoryError):
    pass


def _default_size() -> int:
    # Only address space: twice the host's memory leaves room for fragmentation.
    size = min(2 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, 512 << 30)
    address_space, file_size = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE))
    for limit in (address_space // 8, file_size // 2):  # No limit reads as -1.
        size = min(size, limit) if limit > 0 else size
    return size


class ArenaWriter:
    def __init__(self, size: int | None = None, warm_bytes: int = WARM_BYTES) -> None:
        size = whole_pages(size or _default_size())
        self.descriptor = os.memfd_create("tailrace-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self.descriptor, size)
            # A peer that could shrink the file could end the other with SIGBUS.
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, seals)
            self._map = mmap.mmap(self.descriptor, size)
        except OSError:
            os.close(self.descriptor)
            raise
        self._warm_bytes = warm_bytes
        self._warm = Extents()
        self._cold = Extents()
        self._cold.add(0, size)
        self.regions: dict[int, int] = {}  # Offset to size.
        self._size = size

    @property
    def used_bytes(self) -> int:
        return self._size - self._warm.total - self._cold.total

    @property
    def memory(self) -> memoryview:
        return memoryview(self._map)

    def reserve(self, size: int) -> int:
        """A new region's offset."""
        size = whole_pages(max(size, 1))
        offset = self._warm.take(size)
        if offset is None:
            offset = self._cold.take(size)
        if offset is None:
            self._cool(0)
            offset = self._cold.take(size)
        if offset is None:
            raise ArenaFullError(f"the arena of {self._size} bytes has no room for {size} more")
        self.regions[offset] = size
        return offset

    def view(self, offset: int, size: int) -> memoryview:
        assert size <= self.regions[offset]
        return memoryview(self._map)[offset : offset + size]

    def shrink(self, offset: int, size: int) -> None:
        """Gives back a region's tail. It keeps at least a page, so that its offset stays its name."""
        size = whole_pages(max(size, 1))
        tail = self.regions[offset] - size
        assert tail >= 0
        self.regions[offset] = size
        self._warm.add(offset + size, tail)
        self._cool(self._warm_bytes)

    def free(self, offset: int) -> None:
        self._warm.add(offset, self.regions.pop(offset))
        self._cool(self._warm_bytes)

    def close(self) -> None:
        """Regions stay as they are: the reader may hold them. The mapping goes with its last view."""
        self._cool(0)
        os.close(self.descriptor)
        del self._map

    def _cool(self, keep: int) -> None:
        while self._warm.total > keep:
            start, size = self._warm.shed(self._warm.total - keep)
            self._map.madvise(mmap.MADV_REMOVE, start, size)
            self._cold.add(start, size)
