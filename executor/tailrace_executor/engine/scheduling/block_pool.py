"""Which KV block holds what. No tensors here: a block is a number.

Invariants:
- A block is held (by one sequence or more), evictable (cached, and held by none) or free.
- One block at most is cached for a digest. Digests are chained, so each names a whole prefix.
- Whoever holds a cached block holds its ancestors, and lets go of the last one first. So a block is
  cached after its parent and evicted before it.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from tailrace_rpc.v1.telemetry_pb2 import CacheCreated, KvCacheEvent


def wire_hash(digest: bytes) -> int:
    """The 64 bits that events show. Lookups use the whole digest."""
    return int.from_bytes(digest[:8], "big") or 1


class BlockTable:
    """One sequence's blocks, and the digests of its tokens so far."""

    def __init__(self, salt: str = "") -> None:
        self.blocks: list[int] = []
        self.digests: list[bytes] = []
        self.salt_digest = hashlib.sha256(salt.encode()).hexdigest() if salt else ""
        self.adapter = ""  # Set before any digest is made.
        self.cached = 0  # How many of `blocks` are cached.
        self.epoch = 0  # The pool's, when the blocks were taken.

    def root(self) -> bytes:
        return hashlib.sha256(f"root/{self.salt_digest}/{self.adapter}".encode()).digest()


class BlockPool:
    def __init__(self, num_blocks: int, tokens_per_block: int, reuse: bool = True) -> None:
        self.num_blocks = num_blocks
        self.tokens_per_block = tokens_per_block
        self.new_blocks = self.reused_blocks = self.missed_blocks = 0
        self._reuse = reuse
        self._untouched = 0  # Blocks from here on were never used: their memory is not yet mapped.
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._epoch = 0
        self._events: list[KvCacheEvent] = []

    @property
    def used_blocks(self) -> int:
        return len(self._holders)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def match(self, table: BlockTable, tokens: Sequence[int], most_tokens: int) -> tuple[list[int], bytes | None]:
        """The longest cached prefix within `most_tokens`, and the digest of the block that would add to it."""
        if not self._reuse:
            return [], None
        count = most_tokens // self.tokens_per_block
        self._hash(table, tokens, count)
        hits: list[int] = []
        for digest in table.digests[:count]:
            if digest not in self._block_of:
                return hits, digest
            hits.append(self._block_of[digest])
        return hits, None

    def admit(self, table: BlockTable, hits: list[int], tokens: int) -> bool:
        """Gives an empty table its hits and room for `tokens` in all, or does nothing and returns False."""
        missing = self.blocks_for(tokens) - len(hits)
        if missing + sum(block in self._evictable for block in hits) > self.num_blocks - self.used_blocks:
            return False
        for block in hits:
            self._hold(block)
        table.blocks, table.cached, table.epoch = hits, len(hits), self._epoch
        self.reused_blocks += len(hits)
        self.missed_blocks += missing
        return self.grow(table, tokens)

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Makes room for `tokens` in all, or does nothing and returns False."""
        missing = self.blocks_for(tokens) - len(table.blocks)
        if missing > self.num_blocks - self.used_blocks:
            return False
        for _ in range(missing):
            table.blocks.append(self._take())
        return True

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
            if (twin := self._block_of.get(digest)) is not None:
                # Another sequence computed the same tokens. Moving to its block keeps ancestors held.
                self._hold(twin)
                self._let_go(block)
                table.blocks[index] = twin
                continue
            self._block_of[digest], self._digest_of[block] = block, digest
            if event is None:
                self._events.append(event := KvCacheEvent())
                event.stored.salt_digest, event.stored.adapter = table.salt_digest, table.adapter
                if index:
                    event.stored.parent_hash = wire_hash(table.digests[index - 1])
            event.stored.blocks.add(block_hash=wire_hash(digest), token_ids=tokens[index * size : (index + 1) * size])
        table.cached = count

    def release(self, table: BlockTable) -> None:
        for block in reversed(table.blocks):
            self._let_go(block)
        table.blocks, table.cached = [], 0

    def reset(self) -> None:
        """Forgets every cached block. Running sequences keep theirs, and cache no more of them."""
        self._free += self._evictable
        self._evictable.clear()
        self._block_of.clear()
        self._digest_of.clear()
        self._epoch += 1
        self._events.append(KvCacheEvent(created=CacheCreated(num_blocks_per_cache_level=[self.num_blocks])))

    def take_events(self) -> list[KvCacheEvent]:
        events, self._events = self._events, []
        return events

    def check_idle(self) -> None:
        """With no sequence running, every block is accounted for."""
        assert not self._holders
        assert len(self._free) + len(self._evictable) == self._untouched
        assert len(self._evictable) == len(self._block_of) == len(self._digest_of)

    def _hash(self, table: BlockTable, tokens: Sequence[int], count: int) -> None:
        size = self.tokens_per_block
        for index in range(len(table.digests), count):
            parent = table.digests[-1] if index else table.root()
            block = array("i", tokens[index * size : (index + 1) * size])
            table.digests.append(hashlib.sha256(parent + block.tobytes()).digest())

    def _take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._untouched < self.num_blocks:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            digest = self._digest_of.pop(block)
            del self._block_of[digest]
            if not self._events or not self._events[-1].HasField("removed"):
                self._events.append(KvCacheEvent())
            self._events[-1].removed.block_hashes.append(wire_hash(digest))
        self._holders[block] = 1
        self.new_blocks += 1
        return block

    def _hold(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def _let_go(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block in self._digest_of:
            self._evictable[block] = None
        else:
            self._free.append(block)
