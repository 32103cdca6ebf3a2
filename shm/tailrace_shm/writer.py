"""The worker's side of an arena, which owns the allocator.

Every page is in one of three places: a region, the warm set (free, and perhaps still in memory) or
the cold set (free, and given back to the system). Regions start and end on page boundaries, since
MADV_REMOVE works on whole pages. A writer is not thread-safe.
"""

import fcntl
import mmap
import os
import resource

from tailrace_shm.extents import Extents, whole_pages
from tailrace_shm.uploads import UploadReader

WARM_BYTES = 256 << 20
_UPLOAD_SHARE = 8  # The part for uploads, which follows the regions, is this many times smaller than theirs.


class ArenaFullError(MemoryError):
    pass


def default_size() -> int:
    # Only address space: twice the host's memory leaves room for fragmentation.
    size = min(2 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, 512 << 30)
    address_space, file_size = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE))
    for limit in (address_space // 8, file_size // 2):  # No limit reads as -1.
        if limit > 0:
            size = min(size, limit)
    return size


def sealed_memory(name: str, size: int, mapped: int) -> tuple[int, mmap.mmap]:
    """The descriptor of a new sparse file in memory, and a mapping of its first `mapped` bytes."""
    descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        # If either process could shrink the file, it could crash the other with SIGBUS.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        return descriptor, mmap.mmap(descriptor, mapped)
    except OSError:
        os.close(descriptor)
        raise


class ArenaWriter:
    def __init__(self, size: int | None = None, warm_bytes: int = WARM_BYTES, *, takes_uploads: bool = False) -> None:
        size = whole_pages(size or default_size())
        end = size + whole_pages(size // _UPLOAD_SHARE if takes_uploads else 0)
        self.descriptor, self._map = sealed_memory("tailrace-arena", end, size)
        self._warm_bytes = warm_bytes
        self._warm = Extents()
        self._cold = Extents()
        self._cold.add(0, size)
        self.regions: dict[int, int] = {}  # Offset to size.
        self._size = size
        self.uploads = UploadReader(self.descriptor, size, end)

    @property
    def used_bytes(self) -> int:
        return self._size - self._warm.total - self._cold.total

    @property
    def memory(self) -> memoryview:
        return memoryview(self._map)

    def reserve(self, size: int) -> int:
        """Allocates a region of at least `size` bytes, and returns its offset."""
        size = whole_pages(max(size, 1))
        offset = self._warm.take(size)
        if offset is None:
            offset = self._cold.take(size)
        if offset is None:
            self._trim_warm_set(0)  # Warm and cold ranges that are adjacent can now merge.
            offset = self._cold.take(size)
        if offset is None:
            raise ArenaFullError(f"the arena of {self._size} bytes has no room for {size} more")
        self.regions[offset] = size
        return offset

    def view(self, offset: int, size: int) -> memoryview:
        assert size <= self.regions[offset]
        return memoryview(self._map)[offset : offset + size]

    def shrink(self, offset: int, size: int) -> None:
        """Frees a region's tail. At least one page stays, so that no other region can get the same offset."""
        size = whole_pages(max(size, 1))
        tail = self.regions[offset] - size
        assert tail >= 0
        self.regions[offset] = size
        self._warm.add(offset + size, tail)
        self._trim_warm_set(self._warm_bytes)

    def free(self, offset: int) -> None:
        self._warm.add(offset, self.regions.pop(offset))
        self._trim_warm_set(self._warm_bytes)

    def release_free_pages(self) -> None:
        self._trim_warm_set(0)

    def close(self) -> None:
        """Leaves regions intact, since the reader may still use them. The mapping ends with its last view."""
        self._trim_warm_set(0)
        self.uploads.close()
        os.close(self.descriptor)
        del self._map

    def _trim_warm_set(self, keep_bytes: int) -> None:
        """Gives warm pages back to the system, until at most `keep_bytes` of them are left."""
        while self._warm.total > keep_bytes:
            start, size = self._warm.trim_smallest(self._warm.total - keep_bytes)
            self._map.madvise(mmap.MADV_REMOVE, start, size)
            self._cold.add(start, size)
