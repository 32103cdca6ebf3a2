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
    """As many of the messages as fit in a page, and at least one."""
    page: list[M] = []
    for message in messages:
        page_bytes -= message.ByteSize() + 4
        if page and page_bytes < 0:
            break
        page.append(message)
    return page


class Log(Generic[T]):
    """A ring buffer. Entries are numbered from 0, and those from `first` up to `next` are retained."""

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
        """Returns the number of the first entry read, which is above `start` if some were lost, and the entries."""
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
    stored_event: BlocksStored  # For the block's salt and adapter.


class KvPage(NamedTuple):
    events: list[KvCacheEvent]
    next: int
    snapshot_offset: int


class KvEventLog(Log[KvCacheEvent]):
    """The log of KV-cache events. It also mirrors the set of cached blocks, for readers that have lost events.

    Such a reader gets a snapshot: that set as it was just before some event, keyed by that event's id. It is
    sent as a `created` event and then one `stored` event for each block. All readers share the latest few
    snapshots, so a stalled reader costs no memory. A reader whose snapshot is dropped starts on a new one.
    """

    def __init__(self, capacity: int, num_blocks: int, page_bytes: int = PAGE_BYTES) -> None:
        super().__init__(capacity)
        self._page_bytes = page_bytes
        self._created = CacheCreated(num_blocks_per_cache_level=[num_blocks])
        self._cached: dict[int, _Cached] = {}  # In the order of storing, so parents come first.
        self._snapshots: OrderedDict[int, list[_Cached]] = OrderedDict()
        self._unread_snapshot = 0  # The newest snapshot's key until some reader has read all of it, then 0.
        self.append([KvCacheEvent(created=self._created)])

    def append(self, events: Iterable[KvCacheEvent]) -> None:
        with self.lock:
            for event in events:
                event.event_id = self.next
                self._mirror(event)
                self.add(event)

    def page(self, start: int | None, snapshot_offset: int = 0) -> KvPage:
        """The next page for a cursor. `start` is None for a cursor from another worker, which needs a snapshot."""
        with self.lock:
            if start is not None and not snapshot_offset and start >= self.first:
                events = fill_page(self.read(start)[1], self._page_bytes)
                return KvPage(events, start + len(events), 0)
            if start is None or not snapshot_offset or snapshot_offset > len(self._snapshots.get(start, ())):
                start, snapshot_offset = self._snapshot_after(start or 0), 0
            self._snapshots.move_to_end(start)
            blocks = self._snapshots[start]
        indices = range(snapshot_offset, min(len(blocks) + 1, snapshot_offset + PAGE_ENTRIES))
        events = fill_page((self._snapshot_event(start, blocks, index) for index in indices), self._page_bytes)
        snapshot_offset = (snapshot_offset + len(events)) % (len(blocks) + 1)  # 0 once the snapshot is complete.
        with self.lock:
            if not snapshot_offset and start == self._unread_snapshot:
                self._unread_snapshot = 0
        return KvPage(events, start, snapshot_offset)

    def _snapshot_after(self, start: int) -> int:
        """Picks or makes a snapshot that is newer than `start`, and returns its key.

        A new one is made only after the newest has been read to its end. Otherwise slow readers could keep
        evicting each other's snapshots, and none would finish.
        """
        if self._unread_snapshot > start:
            return self._unread_snapshot
        if self.next not in self._snapshots:
            self._snapshots[self.next], self._unread_snapshot = list(self._cached.values()), self.next
            if len(self._snapshots) > _KEPT_SNAPSHOTS:
                self._snapshots.popitem(last=False)
        return self.next

    def _snapshot_event(self, event_id: int, blocks: list[_Cached], index: int) -> KvCacheEvent:
        part = SNAPSHOT_PART_END if index == len(blocks) else SNAPSHOT_PART_BODY
        if not index:
            return KvCacheEvent(event_id=event_id - 1, snapshot=part, created=self._created)
        parent_hash, block, stored_event = blocks[index - 1]
        stored = BlocksStored(
            parent_hash=parent_hash, blocks=[block], salt_digest=stored_event.salt_digest, adapter=stored_event.adapter
        )
        return KvCacheEvent(event_id=event_id - 1, snapshot=part, stored=stored)

    def _mirror(self, event: KvCacheEvent) -> None:
        if event.HasField("created"):
            self._cached.clear()
        for block_hash in event.removed.block_hashes:
            self._cached.pop(block_hash, None)
        stored_event = event.stored
        parent_hash = stored_event.parent_hash if stored_event.HasField("parent_hash") else None
        for block in stored_event.blocks:
            self._cached[block.block_hash] = _Cached(parent_hash, block, stored_event)
            parent_hash = block.block_hash
