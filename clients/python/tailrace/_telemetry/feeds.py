"""Reads the worker's stats log and KV event log. A feed keeps a cursor, and gives each entry to one caller, once."""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import CALL_SECONDS, Channel, call_error
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1 import telemetry_pb2 as pb

Entry = dict[str, Any]
_LONGEST_POLL = 60.0
_MAX_PAGES = 1000  # In one call, so that a worker faster than its reader cannot keep the call from returning.


def as_dict(message: Message) -> Entry:
    """A message as a dict with JSON field names. Unlike in proto JSON, 64-bit integers stay numbers, and zeros stay."""

    def plain(value: Any) -> Any:
        if isinstance(value, int | float | str):
            return value
        if isinstance(value, Message):
            return value.ToJsonString() if isinstance(value, Timestamp) else as_dict(value)
        return dict(value) if hasattr(value, "keys") else [plain(item) for item in value]

    return {field.json_name: plain(getattr(message, field.name)) for field in message.DESCRIPTOR.fields}


def event_as_dict(event: pb.KvCacheEvent) -> Entry:
    data: Entry = {"type": event.WhichOneof("data")}
    if event.HasField("created"):
        data["num_blocks_per_cache_level"] = list(event.created.num_blocks_per_cache_level)
    elif event.HasField("removed"):
        data["block_hashes"] = list(event.removed.block_hashes)
    else:
        stored = event.stored
        data["parent_hash"] = stored.parent_hash if stored.HasField("parent_hash") else None
        data["blocks"] = [
            {
                "block_hash": block.block_hash,
                "tokens": [{"token_id": token} for token in block.token_ids],
                "cache_level": block.cache_level,
                "image_digests": block.image_digests[:],
            }
            for block in stored.blocks
        ]
        data["salt_digest"], data["adapter"] = stored.salt_digest or None, stored.adapter or None
    entry: Entry = {"event_id": event.event_id, "data": data}
    if event.snapshot:
        entry["snapshot"] = "end" if event.snapshot == pb.SNAPSHOT_PART_END else "body"
    return entry


class Source(NamedTuple):
    """Where one fetch goes."""

    channel: Channel
    on_error: Callable[[RequestError], None]  # It may raise. If it returns, the fetch is tried once more.


class Feed:
    """Entries are buffered in the same step that moves the cursor past them, so an interrupted call loses none."""

    method: methods.Method[Any, Any]

    def __init__(self, source: Callable[[], Source], cursor: pb.Cursor) -> None:
        """`source` is called for each fetch, so the cursor can outlive a channel. It raises if there is none."""
        self._source = source
        self._cursor = cursor
        self._entries: deque[Entry] = deque()
        self._lock = threading.Lock()

    def read(self, timeout: float | None) -> list[Entry]:
        """Returns all new entries. If there are none, waits up to `timeout` seconds for one."""
        deadline = _deadline(timeout)
        for _ in range(_MAX_PAGES):
            cursor, request = self._request(deadline)
            page = self.fetch(request)
            more = self._absorb_page(cursor, page)
            if not more and (self._entries or time.monotonic() >= deadline):
                break
        with self._lock:
            return [self._entries.popleft() for _ in range(len(self._entries))]

    def fetch(self, request: Any) -> Any:
        """Fetches one page, without moving the feed's cursor."""
        channel, on_error = self._source()
        try:
            return channel.call(self.method, request, request.wait_seconds + CALL_SECONDS)
        except RequestError as error:
            on_error(error)
        return channel.call(self.method, request, request.wait_seconds + CALL_SECONDS)

    async def follow(self, timeout: float | None) -> AsyncIterator[Entry]:
        """Entries as they come, until `timeout` seconds pass with none."""
        deadline = _deadline(timeout)
        while True:
            while entry := self._pop():
                yield entry
                deadline = _deadline(timeout)
            cursor, request = self._request(deadline)
            channel, on_error = self._source()
            try:
                page = await self._fetch_async(channel, request)
            except RequestError as error:
                await asyncio.to_thread(on_error, error)
                page = await self._fetch_async(channel, request)
            more = await asyncio.to_thread(self._absorb_page, cursor, page)
            if not more and not self._entries and time.monotonic() >= deadline:
                return

    def _convert(self, page: Any) -> list[Entry]:
        return [event_as_dict(event) for event in page.events]

    def _pop(self) -> Entry | None:
        with contextlib.suppress(IndexError):
            return self._entries.popleft()
        return None

    def _request(self, deadline: float) -> tuple[pb.Cursor, Any]:
        cursor = self._cursor
        wait = 0 if self._entries else min(max(deadline - time.monotonic(), 0), _LONGEST_POLL)
        return cursor, self.method.request(cursor=cursor, wait_seconds=wait)

    async def _fetch_async(self, channel: Channel, request: Any) -> Any:
        loop, answered = asyncio.get_running_loop(), asyncio.Event()

        def on_answer(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(answered.set)

        call = channel.start(self.method, request, request.wait_seconds + CALL_SECONDS)
        call.add_done_callback(on_answer)
        try:
            await answered.wait()
            return call.result()
        except grpc.RpcError as error:
            raise call_error(error) from None
        finally:
            call.cancel()

    def _absorb_page(self, request_cursor: pb.Cursor, page: Any) -> bool:
        """Buffers the page's entries and moves the cursor. Returns whether to fetch again at once."""
        with self._lock:
            if self._cursor is not request_cursor:  # Another caller has moved the cursor, so this page is stale.
                return True
            self._entries += self._convert(page)
            if page.cursor != request_cursor:
                self._cursor = pb.Cursor.FromString(page.cursor.SerializeToString())
            return bool(page.more)


class EventFeed(Feed):
    method = methods.FETCH_KV_CACHE_EVENTS


class StatsFeed(Feed):
    method = methods.FETCH_STATS
    _restarted = False  # A restart that an empty page reported. The next record carries it.

    def _convert(self, page: pb.FetchStatsResponse) -> list[Entry]:
        records = [as_dict(record) | {"numLostRecords": 0, "workerRestarted": False} for record in page.stats]
        self._restarted |= page.restarted
        if records:
            records[0].update(numLostRecords=page.lost, workerRestarted=self._restarted)
            self._restarted = False
        return records


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout
