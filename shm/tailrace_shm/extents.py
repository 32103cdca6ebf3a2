"""Free space, as ranges that merge with their neighbours."""

import bisect
import mmap


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Extents:
    """A set of disjoint ranges, none adjacent to another."""

    def __init__(self) -> None:
        self.total = 0
        self._size_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []  # (size, start), sorted.

    def add(self, start: int, size: int) -> None:
        if not size:
            return
        if start + size in self._size_by_start:
            size += self._remove(start + size)
        if start in self._start_by_end:
            start = self._start_by_end[start]
            size += self._remove(start)
        self._size_by_start[start] = size
        self._start_by_end[start + size] = start
        bisect.insort(self._by_size, (size, start))
        self.total += size

    def take(self, size: int) -> int | None:
        """Best fit: cuts `size` from the front of the smallest range that is large enough, and returns its start."""
        index = bisect.bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        range_size, start = self._by_size[index]
        self._remove(start)
        self.add(start + size, range_size - size)
        return start

    def trim_smallest(self, max_size: int) -> tuple[int, int]:
        """Cuts up to `max_size` from the end of the smallest range, and returns the cut's start and size."""
        range_size, start = self._by_size[0]
        size = min(max_size, range_size)
        self._remove(start)
        self.add(start, range_size - size)
        return start + range_size - size, size

    def _remove(self, start: int) -> int:
        size = self._size_by_start.pop(start)
        del self._start_by_end[start + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        self.total -= size
        return size
