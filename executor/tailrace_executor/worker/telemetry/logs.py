"""Bounded logs that the engine loop writes and any thread reads. Reading never removes anything."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from google.protobuf.message import Message

from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.v1.telemetry_pb2 import (
    SNAPSHOT_PART_BODY,
    SNAPSHOT_PART_END,
    BlocksStored,
    CacheCreated,
    KvCacheEvent,
    StoredBlock,
)

T = TypeVar("T")
M = TypeVar("M", bound=Message)

PAGE_ENTRIES = 2048  # Keeps one reader's turn on the gRPC thread short.
_KEPT_SNAPSHOTS = 8


def fill_page(messages: Iterable[M], page_bytes: int = PAGE_BYTES) -> list[M]:
    """As many as fit, and at least one."""
    page: list[M] = []
    for message in messages:
        page_bytes -= message.ByteSize() + 4
        if page and page_bytes < 0:
            break
        page.append(message)
    return page


class Log(Generic[T]):
    """Entries are numbered from 0. Those from `first` up to `next` are retained."""

    def __init__(self, capacity: int) -> None:
        self.lock = threading.RLock()
        self.next = 0
        self.capacity = capacity
        self._ring: list[T] = []
        self._listeners: set[Callable[[], object]] = set()

    @property
    def first(self) -> int:
        return max(self.next - self.capacity, 0)

    def add(self, entry: T) -> None:
        with self.lock:
            if self.next < self.capacity:
                self._ring.append(entry)
            else:
                self._ring[self.next % self.capacity] = entry
            self.next += 1
            while self._listeners:
                self._listeners.pop()()

    def read(self, start: int) -> tuple[int, list[T]]:
        """Entries from `start` on, or from the oldest retained, with the number of the first."""
        with self.lock:
            start = max(start, self.first)
            numbers = range(start, min(self.next, start + PAGE_ENTRIES))
            return start, [self._ring[number % self.capacity] for number in numbers]

    def listen(self, number: int, listener: Callable[[], object]) -> None:
        """Calls `listener` once, as soon as entry `number` exists. It must not block."""
        with self.lock:
            if number < self.next:
                listener()
            else:
                self._listeners.add(listener)

    def unlisten(self, listener: Callable[[], object]) -> None:
        with self.lock:
            self._listeners.discard(listener)


class _Cached(NamedTuple):
    parent_hash: int | None
    block: StoredBlock
    run: BlocksStored  # The event that stored it, for the salt and the adapter.


class KvPage(NamedTuple):
    events: list[KvCacheEvent]
    next: int
    snapshot_offset: int


class KvEventLog(Log[KvCacheEvent]):
    """It also mirrors the set of cached blocks, to answer with a snapshot where history is gone.

    A snapshot is that set, frozen just before some event, and is named by that event's number. Readers
    share the latest few, so that stalled ones cost no memory; one whose snapshot has gone starts anew.
    """

    def __init__(self, capacity: int, num_blocks: int, page_bytes: int = PAGE_BYTES) -> None:
        super().__init__(capacity)
        self._page_bytes = page_bytes
        self._created = CacheCreated(num_blocks_per_cache_level=[num_blocks])
        self._cached: dict[int, _Cached] = {}  # In the order of storing, so parents come first.
        self._snapshots: OrderedDict[int, list[_Cached]] = OrderedDict()
        self._unfinished = 0  # The newest snapshot, until some reader has all of it.
        self.append([KvCacheEvent(created=self._created)])

    def append(self, events: Iterable[KvCacheEvent]) -> None:
        with self.lock:
            for event in events:
                event.event_id = self.next
                self._mirror(event)
                self.add(event)

    def page(self, start: int | None, snapshot_offset: int = 0) -> KvPage:
        """The events after a reader's place. `start` is None for a place in another instance's log."""
        with self.lock:
            if start is not None and not snapshot_offset and start >= self.first:
                events = fill_page(self.read(start)[1], self._page_bytes)
                return KvPage(events, start + len(events), 0)
            if start is None or not snapshot_offset or snapshot_offset > len(self._snapshots.get(start, ())):
                start, snapshot_offset = self._snapshot_after(start or 0), 0
            self._snapshots.move_to_end(start)
            blocks = self._snapshots[start]
        places = range(snapshot_offset, min(len(blocks) + 1, snapshot_offset + PAGE_ENTRIES))
        events = fill_page((self._snapshot_event(start, blocks, place) for place in places), self._page_bytes)
        snapshot_offset = (snapshot_offset + len(events)) % (len(blocks) + 1)
        with self.lock:
            if not snapshot_offset and start == self._unfinished:
                self._unfinished = 0
        return KvPage(events, start, snapshot_offset)

    def _snapshot_after(self, start: int) -> int:
        """A new one is made only once the newest was read to its end, so readers cannot keep evicting each other's."""
        if self._unfinished > start:
            return self._unfinished
        if self.next not in self._snapshots:
            self._snapshots[self.next], self._unfinished = list(self._cached.values()), self.next
            if len(self._snapshots) > _KEPT_SNAPSHOTS:
                self._snapshots.popitem(last=False)
        return self.next

    def _snapshot_event(self, name: int, blocks: list[_Cached], place: int) -> KvCacheEvent:
        part = SNAPSHOT_PART_END if place == len(blocks) else SNAPSHOT_PART_BODY
        if not place:
            return KvCacheEvent(event_id=name - 1, snapshot=part, created=self._created)
        parent_hash, block, run = blocks[place - 1]
        stored = BlocksStored(parent_hash=parent_hash, blocks=[block], salt_digest=run.salt_digest, adapter=run.adapter)
        return KvCacheEvent(event_id=name - 1, snapshot=part, stored=stored)

    def _mirror(self, event: KvCacheEvent) -> None:
        if event.HasField("created"):
            self._cached.clear()
        for block_hash in event.removed.block_hashes:
            self._cached.pop(block_hash, None)
        run = event.stored
        parent_hash = run.parent_hash if run.HasField("parent_hash") else None
        for block in run.blocks:
            self._cached[block.block_hash] = _Cached(parent_hash, block, run)
            parent_hash = block.block_hash
