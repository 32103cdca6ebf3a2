"""Large tensors in huge pages, which need fewer page faults to fill and fewer TLB misses to read."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def empty_in_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty` on the CPU. Memory is taken when first written, in small pages if there are no huge ones."""
    count = math.prod(shape)
    if count * dtype.itemsize < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype)
    memory = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class HugePageAllocator:
    """Hands out bytes back to back, so that small tensors share huge pages. They are freed a slab at a time."""

    _SLAB = 64 << 20
    _ALIGNMENT = 64  # A cache line.

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def __call__(self, size: int) -> Tensor:
        if size > len(self._left):
            self._left = empty_in_huge_pages([max(size, self._SLAB)], torch.uint8)
        taken, self._left = self._left[:size], self._left[size + -size % self._ALIGNMENT :]
        return taken
