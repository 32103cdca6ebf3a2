"""The allocator of KV blocks, and the prefix cache. No tensors here: a block is a number.

Invariants:
- A block is held (by one sequence or more), evictable (cached, and held by none) or free.
- A block's digest hashes its tokens, their images and its parent's digest, so it identifies a whole prefix. At most
  one block is cached for each digest.
- A sequence that holds a cached block holds its ancestors too, and releases its blocks last to first. So a
  block is cached after its parent, and evicted before it.
- Nothing is written to a block that several tables hold. `fork` shares a partly filled block, and `grow` copies it.
"""

import copy
import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tailrace_executor.engine.api import PromptImage
from tailrace_executor.engine.scheduling.free_list import FreeList
from tailrace_rpc.v1.telemetry_pb2 import CacheCreated, KvCacheEvent


def wire_hash(digest: bytes) -> int:
    """The 64-bit, non-zero block hash that KV events carry. Cache lookups use the whole digest."""
    return int.from_bytes(digest[:8], "big") or 1


class BlockCopy(NamedTuple):
    """The keys and values of the first `tokens` of one block are to be copied to another."""

    source: int
    target: int
    tokens: int


class BlockTable:
    """One sequence's blocks, and the digests of its tokens so far."""

    def __init__(self, salt: str = "", images: Sequence[PromptImage] = ()) -> None:
        self.images = images
        self.blocks: list[int] = []
        self.digests: list[bytes] = []
        self.salt_digest = hashlib.sha256(salt.encode()).hexdigest() if salt else ""
        self.adapter = ""  # The LoRA adapter's identity. It is part of every digest, so set it first.
        self.cached = 0  # How many of `blocks`, from the first, are in the prefix cache.
        self.epoch = 0  # The pool's epoch when this table was admitted.
        self.forked_at = 0  # If not 0, its last block may be shared, and is filled up to this position.
        self.passed = 0  # How many of `blocks`, from the first, are behind its sliding window.

    def root(self) -> bytes:
        """Stands in for the parent digest of the first block, and keeps salts and adapters apart."""
        return hashlib.sha256(f"root/{self.salt_digest}/{self.adapter}".encode()).digest()

    def image_digests(self, start: int, stop: int) -> list[bytes]:
        """Of the images that reach into these positions."""
        return [each.digest for each in self.images if each.positions[0] < stop and each.positions[-1] >= start]


class BlockPool:
    has_pages = False  # See `WindowPool`.

    def __init__(self, num_blocks: int, tokens_per_block: int, reuse: bool = True) -> None:
        self.num_blocks = num_blocks
        self.tokens_per_block = tokens_per_block
        self.new_blocks = self.reused_blocks = self.missed_blocks = 0
        self._reuse = reuse
        self._free = FreeList(num_blocks)
        self._ref_counts: dict[int, int] = {}  # Of the held blocks.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._epoch = 0  # Counts resets, so that blocks computed before one are never cached after it.
        self._events: list[KvCacheEvent] = []
        self._copies: dict[int, BlockCopy] = {}  # By target, since a block can be freed and allocated again.

    @property
    def used_blocks(self) -> int:
        return len(self._ref_counts)

    def blocks_for(self, tokens: int) -> int:
        return (tokens + self.tokens_per_block - 1) // self.tokens_per_block

    def match(self, table: BlockTable, tokens: Sequence[int], max_tokens: int) -> tuple[list[int], bytes | None]:
        """The blocks of the longest cached prefix within `max_tokens`, and the digest of the first block to miss."""
        if not self._reuse:
            return [], None
        count = max_tokens // self.tokens_per_block
        self._hash(table, tokens, count)
        hits: list[int] = []
        for digest in table.digests[:count]:
            if digest not in self._block_of:
                return hits, digest
            hits.append(self._block_of[digest])
        return hits, None

    def admit(self, table: BlockTable, hits: list[int], tokens: int, spare: int = 0) -> bool:
        """Gives an empty table its hits and room for `tokens` in all, or does nothing and returns False.

        At least `spare` more blocks must be available afterwards.
        """
        missing = self.blocks_for(tokens) - len(hits)
        if missing + spare + sum(map(self._is_reclaimable, hits)) > self.num_blocks - self.used_blocks:
            return False
        for block in hits:
            self._add_reference(block)
        table.blocks, table.cached, table.epoch = hits, len(hits), self._epoch
        self.reused_blocks += len(hits)
        self.missed_blocks += missing
        return self.grow(table, tokens)

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Makes room for `tokens` in all, or does nothing and returns False."""
        missing = self.blocks_for(tokens) - len(table.blocks)
        outgrows_fork = 0 < table.forked_at < tokens
        must_copy = outgrows_fork and self._ref_counts[table.blocks[-1]] > 1
        if missing + must_copy > self.num_blocks - self.used_blocks:
            return False
        if must_copy:
            own = BlockCopy(table.blocks[-1], self._allocate(), table.forked_at % self.tokens_per_block)
            self._record(own)
            table.blocks[-1] = own.target
            self._drop_reference(own.source)
        if outgrows_fork:
            table.forked_at = 0
        for _ in range(missing):
            table.blocks.append(self._allocate())
        return True

    def truncate(self, table: BlockTable, tokens: int) -> None:
        """Gives back the blocks beyond the first `tokens`."""
        while len(table.blocks) > self.blocks_for(tokens):
            self._drop_reference(table.blocks.pop())

    def fork(self, parent: BlockTable, tokens: int) -> BlockTable:
        """A table that shares the blocks of the parent's first `tokens`, which are all that the parent has computed.

        `grow` takes a table's last block for the shared one. So a parent that has blocks beyond it must not grow again.
        """
        child = copy.copy(parent)
        child.blocks = parent.blocks[: self.blocks_for(tokens)]
        child.digests = parent.digests[: tokens // self.tokens_per_block]
        for block in child.blocks:
            self._add_reference(block)
        parent.forked_at = child.forked_at = tokens if tokens % self.tokens_per_block else 0
        return child

    def publish(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Caches the blocks that the first `computed` tokens fill."""
        size = self.tokens_per_block
        count = computed // size
        if count == table.cached or not self._reuse or table.epoch != self._epoch:
            return
        self._hash(table, tokens, count)
        event = None
        for index in range(table.cached, count):
            digest, block = table.digests[index], table.blocks[index]
            if (duplicate := self._block_of.get(digest)) is not None:
                # Another sequence cached the same tokens first. Switch to its block, so that this table
                # still holds the ancestors of every block that it goes on to cache.
                self._add_reference(duplicate)
                self._drop_reference(block)
                table.blocks[index] = duplicate
                continue
            self._block_of[digest], self._digest_of[block] = block, digest
            if event is None:
                event = KvCacheEvent()
                self._events.append(event)
                event.stored.salt_digest, event.stored.adapter = table.salt_digest, table.adapter
                if index:
                    event.stored.parent_hash = wire_hash(table.digests[index - 1])
            start, stop = index * size, (index + 1) * size
            images = [each.hex() for each in table.image_digests(start, stop)]
            event.stored.blocks.add(block_hash=wire_hash(digest), token_ids=tokens[start:stop], image_digests=images)
        table.cached = count

    def slide(self, table: BlockTable, computed: int) -> None:
        """Call it after `publish`. Here it does nothing, since every layer keeps every block."""

    def pages(self, blocks: list[int]) -> list[list[int]]:
        """Where each group of layers has these blocks in the cache's tensors."""
        return [blocks]

    def release(self, table: BlockTable) -> None:
        for block in reversed(table.blocks):
            self._drop_reference(block)
        table.blocks, table.cached, table.forked_at, table.passed = [], 0, 0, 0

    def reset(self) -> None:
        """Forgets every cached block. Running sequences keep theirs, and cache no more of them."""
        for block in self._evictable:
            self._give_back(block)
        self._evictable.clear()
        self._block_of.clear()
        self._digest_of.clear()
        self._epoch += 1
        self._events.append(KvCacheEvent(created=CacheCreated(num_blocks_per_cache_level=[self.num_blocks])))

    def take_events(self) -> list[KvCacheEvent]:
        events, self._events = self._events, []
        return events

    def take_copies(self) -> list[BlockCopy]:
        """Make them before the next forward pass, and read every source before you write any target."""
        copies, self._copies = self._copies, {}
        return list(copies.values())

    def check_idle(self) -> None:
        """With no sequence running, every block is accounted for."""
        assert not self._ref_counts
        assert len(self._evictable) == self._free.taken
        assert len(self._evictable) == len(self._block_of) == len(self._digest_of)

    def _hash(self, table: BlockTable, tokens: Sequence[int], count: int) -> None:
        """Extends `table.digests` to the first `count` blocks."""
        size = self.tokens_per_block
        for index in range(len(table.digests), count):
            parent = table.digests[-1] if index else table.root()
            start, stop = index * size, (index + 1) * size
            block = array("i", tokens[start:stop]).tobytes()
            table.digests.append(hashlib.sha256(b"".join([parent, block, *table.image_digests(start, stop)])).digest())

    def _allocate(self) -> int:
        block = self._take()
        self._ref_counts[block] = 1
        self.new_blocks += 1
        return block

    def _take(self) -> int:
        if not self._free.left:
            self._evict()
        return self._free.take()

    def _give_back(self, block: int) -> None:
        self._free.give_back(block)

    def _evict(self) -> None:
        """Frees the least recently used of the evictable blocks."""
        block, _ = self._evictable.popitem(last=False)
        self._uncache(block)
        self._give_back(block)

    def _uncache(self, block: int) -> None:
        digest = self._digest_of.pop(block)
        del self._block_of[digest]
        if not self._events or not self._events[-1].HasField("removed"):
            self._events.append(KvCacheEvent())
        self._events[-1].removed.block_hashes.append(wire_hash(digest))

    def _is_reclaimable(self, block: int) -> bool:
        """Whether a cached block counts as available, until another table holds it."""
        return block in self._evictable

    def _record(self, due: BlockCopy) -> None:
        self._copies[due.target] = due

    def _add_reference(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def _drop_reference(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        del self._ref_counts[block]
        if block in self._digest_of:
            self._evictable[block] = None
        else:
            self._give_back(block)
