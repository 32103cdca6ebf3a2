"""Free space, as ranges that merge with their neighbours."""

import bisect
import mmap


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Extents:
    """A set of disjoint ranges, none adjacent to another."""

    def __init__(self) -> None:
        self.total = 0
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}  # A range's end, to its start.
        self._by_size: list[tuple[int, int]] = []

    def add(self, start: int, size: int) -> None:
        if not size:
            return
        if start + size in self._size_at:
            size += self._remove(start + size)
        if start in self._start_before:
            start = self._start_before[start]
            size += self._remove(start)
        self._size_at[start] = size
        self._start_before[start + size] = start
        bisect.insort(self._by_size, (size, start))
        self.total += size

    def take(self, size: int) -> int | None:
        """Cuts `size` from the front of the smallest range that has it, and returns its start."""
        index = bisect.bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        found, start = self._by_size[index]
        self._remove(start)
        self.add(start + size, found - size)
        return start

    def shed(self, most: int) -> tuple[int, int]:
        """Cuts up to `most` from the end of the smallest range, and returns that start and size."""
        found, start = self._by_size[0]
        size = min(most, found)
        self._remove(start)
        self.add(start, found - size)
        return start + found - size, size

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_before[start + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        self.total -= size
        return size
