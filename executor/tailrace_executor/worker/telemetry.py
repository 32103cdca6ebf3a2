"""The Telemetry service."""

import asyncio
import contextlib
from typing import Any

from grpc import StatusCode

from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_executor.worker.logs import KvEventLog, Log, fill_page
from tailrace_executor.worker.stats import Record
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import MAX_WAIT_SECONDS
from tailrace_rpc.v1 import telemetry_pb2 as pb


class TelemetryService:
    def __init__(self, worker: Lifecycle) -> None:
        self._worker = worker

    async def fetch_stats(self, request: pb.FetchStatsRequest) -> pb.FetchStatsResponse:
        log = self._stats_log()
        await self._wait(log, request.cursor, request.wait_seconds)
        return self._stats_page(log, request.cursor, latest=request.latest)

    async def fetch_kv_cache_events(self, request: pb.FetchKvCacheEventsRequest) -> pb.FetchKvCacheEventsResponse:
        log = self._event_log()
        await self._wait(log, request.cursor, request.wait_seconds)
        return self._event_page(log, request.cursor)

    def _stats_log(self) -> Log[Record]:
        if (log := self._worker.loop.stats.log) is None:
            raise RequestError(
                "the worker keeps no stats: enable_iter_perf_stats is off", StatusCode.FAILED_PRECONDITION
            )
        return log

    def _event_log(self) -> KvEventLog:
        if (log := self._worker.loop.events) is None:
            raise RequestError(
                "the worker keeps no KV events: event_buffer_max_size is 0", StatusCode.FAILED_PRECONDITION
            )
        return log

    def _place(self, log: Log[Any], cursor: pb.Cursor) -> int | None:
        """The number that a cursor stands before, or None for another instance's cursor."""
        if cursor.instance_id not in ("", self._worker.instance_id):
            return None
        if cursor.next > log.next:
            raise RequestError(
                f"cursor.next is {cursor.next}, past the log's end at {log.next}", StatusCode.OUT_OF_RANGE
            )
        return cursor.next

    def _stats_page(self, log: Log[Record], cursor: pb.Cursor, *, latest: bool = False) -> pb.FetchStatsResponse:
        place = self._place(log, cursor)
        wanted = max(place or 0, log.next - 1 if latest else 0)
        start, records = log.read(wanted)
        stats = fill_page(record.message for record in records[: 1 if latest else None])
        return pb.FetchStatsResponse(
            stats=stats,
            cursor=pb.Cursor(instance_id=self._worker.instance_id, next=start + len(stats)),
            more=start + len(stats) < log.next,
            lost=start - wanted if cursor.ByteSize() and not latest else 0,
            restarted=place is None,
            totals=self._worker.loop.stats.totals(),
        )

    def _event_page(self, log: KvEventLog, cursor: pb.Cursor) -> pb.FetchKvCacheEventsResponse:
        events, start, offset = log.page(self._place(log, cursor), cursor.snapshot_offset)
        after = pb.Cursor(instance_id=self._worker.instance_id, next=start, snapshot_offset=offset)
        return pb.FetchKvCacheEventsResponse(events=events, cursor=after, more=bool(offset) or start < log.next)

    async def _wait(self, log: Log[Any], cursor: pb.Cursor, seconds: float) -> None:
        """Returns when there is news for the cursor, or the time is up."""
        if not 0 <= seconds <= MAX_WAIT_SECONDS:
            raise RequestError(f"wait_seconds must be from 0 to {MAX_WAIT_SECONDS}, not {seconds}")
        place = self._place(log, cursor)
        if place is None or place < log.next or cursor.snapshot_offset or not seconds:
            return
        news = asyncio.Event()
        listener = self._worker.from_any_thread(news.set)
        log.listen(place, listener)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await news.wait()
        finally:
            log.unlisten(listener)
