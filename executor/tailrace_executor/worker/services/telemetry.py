"""The Telemetry service: pages of the stats log and of the KV event log, fetched or streamed by cursor."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from grpc import StatusCode

from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_executor.worker.telemetry.logs import PAGE_ENTRIES, KvEventLog, Log, fill_page
from tailrace_executor.worker.telemetry.stats import Record
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import MAX_WAIT_SECONDS
from tailrace_rpc.v1 import telemetry_pb2 as pb

Page = TypeVar("Page")

_WATCH_INTERVAL = 0.5
_HEARTBEAT_SECONDS = 10.0  # A stream with nothing new sends an empty page this often.


class TelemetryService:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle

    async def fetch_stats(self, request: pb.FetchStatsRequest) -> pb.FetchStatsResponse:
        log = self._stats_log()
        await self._wait(log, request.cursor, request.wait_seconds)
        return self._stats_page(pb.FetchStatsResponse, log, request.latest, request.cursor)

    async def fetch_kv_cache_events(self, request: pb.FetchKvCacheEventsRequest) -> pb.FetchKvCacheEventsResponse:
        log = self._event_log()
        await self._wait(log, request.cursor, request.wait_seconds)
        return self._event_page(pb.FetchKvCacheEventsResponse, log, request.cursor)

    async def watch_stats(self, request: pb.WatchStatsRequest) -> AsyncGenerator[pb.WatchStatsResponse, None]:
        log = self._stats_log()
        read = partial(self._stats_page, pb.WatchStatsResponse, log, request.latest)
        async for page in self._watch(log, request, read):
            yield page

    async def watch_kv_cache_events(
        self, request: pb.WatchKvCacheEventsRequest
    ) -> AsyncGenerator[pb.WatchKvCacheEventsResponse, None]:
        log = self._event_log()
        async for page in self._watch(log, request, partial(self._event_page, pb.WatchKvCacheEventsResponse, log)):
            yield page

    async def _watch(
        self,
        log: Log[Any],
        request: pb.WatchStatsRequest | pb.WatchKvCacheEventsRequest,
        read: Callable[[pb.Cursor], Any],
    ) -> AsyncIterator[Any]:
        """A stream holds only a cursor and the page being written, however far behind its reader is."""
        interval = request.interval_seconds if request.HasField("interval_seconds") else _WATCH_INTERVAL
        if not 0.01 <= interval <= MAX_WAIT_SECONDS:
            raise RequestError(f"interval_seconds must be from 0.01 to {MAX_WAIT_SECONDS}, not {interval}")
        cursor, ended = request.cursor, self._lifecycle.ended
        while True:
            is_last = ended.done()
            page = read(cursor)
            cursor = pb.Cursor.FromString(page.cursor.SerializeToString())  # A copy, so that the page can be freed.
            yield page
            if page.more:
                continue
            if is_last:
                raise RequestError(f"the worker is gone: {ended.result()}", StatusCode.UNAVAILABLE)
            await asyncio.wait([ended], timeout=interval)
            await self._wait(log, cursor, max(_HEARTBEAT_SECONDS - interval, 0))

    def _stats_log(self) -> Log[Record]:
        if (log := self._lifecycle.loop.stats.log) is None:
            raise RequestError(
                "the worker keeps no stats: enable_iter_perf_stats is off", StatusCode.FAILED_PRECONDITION
            )
        return log

    def _event_log(self) -> KvEventLog:
        if (log := self._lifecycle.loop.events) is None:
            raise RequestError(
                "the worker keeps no KV events: event_buffer_max_size is 0", StatusCode.FAILED_PRECONDITION
            )
        return log

    def _position(self, log: Log[Any], cursor: pb.Cursor) -> int | None:
        """The number of the cursor's next entry. None for a cursor from another worker, or from before a restart."""
        if cursor.instance_id not in ("", self._lifecycle.instance_id):
            return None
        if cursor.next > log.next:
            raise RequestError(
                f"cursor.next is {cursor.next}, past the log's end at {log.next}", StatusCode.OUT_OF_RANGE
            )
        return cursor.next

    def _stats_page(self, page: Callable[..., Page], log: Log[Record], latest: bool, cursor: pb.Cursor) -> Page:
        position = self._position(log, cursor)
        wanted = max(position or 0, log.next - 1 if latest else 0)
        start, records = log.read(wanted)
        records = records[: 1 if latest else None]
        stats = fill_page(record.message for record in records)
        return page(
            stats=stats,
            cursor=pb.Cursor(instance_id=self._lifecycle.instance_id, next=start + len(stats)),
            more=len(stats) < len(records) or len(records) == PAGE_ENTRIES,
            lost=start - wanted if cursor.ByteSize() and not latest else 0,
            restarted=position is None,
            totals=self._lifecycle.loop.stats.totals(),
        )

    def _event_page(self, page: Callable[..., Page], log: KvEventLog, cursor: pb.Cursor) -> Page:
        known = log.next  # Events that arrive while the page is built do not set `more`.
        events, start, offset = log.page(self._position(log, cursor), cursor.snapshot_offset)
        after = pb.Cursor(instance_id=self._lifecycle.instance_id, next=start, snapshot_offset=offset)
        return page(events=events, cursor=after, more=bool(offset) or start < known)

    async def _wait(self, log: Log[Any], cursor: pb.Cursor, seconds: float) -> None:
        """Returns when the cursor has something to read, or the time is up."""
        if not 0 <= seconds <= MAX_WAIT_SECONDS:
            raise RequestError(f"wait_seconds must be from 0 to {MAX_WAIT_SECONDS}, not {seconds}")
        position = self._position(log, cursor)
        if position is None or position < log.next or cursor.snapshot_offset or not seconds:
            return
        has_entry: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        listener = partial(self._lifecycle.from_any_thread(has_entry.set_result), None)
        log.listen(position, listener)
        try:
            await asyncio.wait([has_entry, self._lifecycle.ended], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            log.unlisten(listener)
