"""A block pool for models with sliding-window layers, which need no keys from behind their window.

A block here is a *page* of the cache for each group of layers (see `model/cache_layout.py`). Once the window of every
table that holds a block has passed it, the pages of its sliding groups count as free.

They are taken only when nothing else is left, because a prefix hit needs them. The block and its descendants then leave
the prefix cache, so every block that KV events list can still be hit.
"""

import math
import sys
from collections import Counter

from tailrace_executor.engine.scheduling.block_pool import BlockCopy, BlockPool, BlockTable
from tailrace_executor.engine.scheduling.free_list import FreeList

_NO_EPOCH = -1  # A table with it caches no more blocks.


class WindowPool(BlockPool):
    """`num_blocks` and `used_blocks` count memory, in whole blocks. More blocks than that may be held."""

    has_pages = True

    def __init__(self, num_blocks: int, tokens_per_block: int, reuse: bool, window: int, slides: list[bool]) -> None:
        """`slides` says of each group of layers whether it has the window."""
        super().__init__(num_blocks, tokens_per_block, reuse)
        self._window = window
        self._slides = slides
        self._free = FreeList(sys.maxsize)
        self._free_pages = FreeList(num_blocks * len(slides))
        # By block. A page that was taken stays listed, since no kernel reads behind the window.
        self._pages: dict[int, list[int]] = {}
        self._sliding_tables: set[BlockTable] = set()  # Those that have passed a block.
        self._passed_by: Counter[int] = Counter()  # By block: how many of its holders have passed it.
        # The blocks that all of their holders have passed.
        self._spare: dict[int, None] = {}  # With all their pages. The latest is last, and is stripped first.
        self._stripped: set[int] = set()  # Without those of the sliding groups.

    @property
    def used_blocks(self) -> int:
        groups, behind = len(self._slides), len(self._spare) + len(self._stripped)
        return math.ceil((len(self._ref_counts) * groups - behind * sum(self._slides)) / groups)

    def pages(self, blocks: list[int]) -> list[list[int]]:
        return [list(group) for group in zip(*map(self._pages.__getitem__, blocks), strict=True)]

    def slide(self, table: BlockTable, computed: int) -> None:
        """The next token is at position `computed`, and its window includes itself."""
        passed = max(computed + 1 - self._window, 0) // self.tokens_per_block
        if passed > table.passed:
            self._pass(table, table.blocks[table.passed : passed])
            table.passed = passed

    def fork(self, parent: BlockTable, tokens: int) -> BlockTable:
        child = super().fork(parent, tokens)
        if child.passed:
            self._pass(child, child.blocks[: child.passed])
        return child

    def release(self, table: BlockTable) -> None:
        self._sliding_tables.discard(table)
        self._passed_by.subtract(table.blocks[: table.passed])
        super().release(table)

    def check_idle(self) -> None:
        super().check_idle()
        assert not (self._sliding_tables or self._passed_by or self._spare or self._stripped)
        assert self._free_pages.taken == len(self._evictable) * len(self._slides)

    def _pass(self, table: BlockTable, blocks: list[int]) -> None:
        self._sliding_tables.add(table)
        self._passed_by.update(blocks)
        for block in blocks:
            self._note_if_behind(block)

    def _note_if_behind(self, block: int) -> None:
        if self._passed_by[block] == self._ref_counts[block] and block not in self._stripped:
            self._spare[block] = None

    def _add_reference(self, block: int) -> None:
        super()._add_reference(block)
        self._spare.pop(block, None)

    def _drop_reference(self, block: int) -> None:
        super()._drop_reference(block)
        if block in self._ref_counts:
            self._note_if_behind(block)
        else:
            self._spare.pop(block, None)
            self._passed_by.pop(block, None)

    def _is_reclaimable(self, block: int) -> bool:
        return block in self._evictable or block in self._spare

    def _take(self) -> int:
        while self._free_pages.left < len(self._slides):
            if self._evictable:
                self._evict()
            else:
                self._strip(self._spare.popitem()[0])
        block = self._free.take()
        self._pages[block] = [self._free_pages.take() for _ in self._slides]
        return block

    def _give_back(self, block: int) -> None:
        super()._give_back(block)
        for page, slides in zip(self._pages.pop(block), self._slides, strict=True):
            if not (slides and block in self._stripped):
                self._free_pages.give_back(page)
        self._stripped.discard(block)

    def _strip(self, block: int) -> None:
        if block in self._digest_of:
            self._uncache_from(block)
        self._stripped.add(block)
        for page, slides in zip(self._pages[block], self._slides, strict=True):
            if slides:
                self._free_pages.give_back(page)

    def _uncache_from(self, block: int) -> None:
        """No block is evictable by now, so its descendants are all in the tables that hold it."""
        depths: dict[int, int] = {}
        for table in self._sliding_tables:
            if block in (cached := table.blocks[: table.cached]):
                first = cached.index(block)
                depths |= {each: depth for depth, each in enumerate(cached[first:], first)}
                table.cached, table.epoch = first, _NO_EPOCH
        for each in sorted(depths, key=depths.__getitem__, reverse=True):
            self._uncache(each)

    def _record(self, due: BlockCopy) -> None:
        for source, target in zip(self._pages[due.source], self._pages[due.target], strict=True):
            super()._record(BlockCopy(source, target, due.tokens))
