"""Reading a worker's stats and KV events, with or without an attachment."""

from collections.abc import AsyncIterator, Callable
from typing import Self

from grpc import StatusCode

from tailrace._connection.launch import reach
from tailrace._telemetry.feeds import Entry, EventFeed, StatsFeed, as_dict
from tailrace_rpc.auth.keys import StrPath, load_key
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.telemetry_pb2 import Cursor, FetchStatsRequest


class LogReader:
    """What `LLM` and `Monitor` share. Each reader has its own cursors, and takes nothing from another."""

    def __init__(
        self, channel: Channel, start: Cursor, check: Callable[[], None], on_error: Callable[[RequestError], None]
    ) -> None:
        self._channel = channel
        self._check = check
        self._stats = StatsFeed(channel, start, on_error)
        self._events = EventFeed(channel, start, on_error)

    def get_stats(self, timeout: float | None = 2) -> list[Entry]:
        """The stats records that are new since the last call. With none, waits `timeout` seconds for one."""
        self._check()
        return self._stats.read(timeout)

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[Entry]:
        """The KV events that are new since the last call. With none, waits `timeout` seconds for one."""
        self._check()
        return self._events.read(timeout)

    def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[Entry]:
        """Stats records as they come, until `timeout` seconds pass with none."""
        self._check()
        return self._stats.follow(timeout)

    def get_kv_cache_events_async(self, timeout: float | None = 2) -> AsyncIterator[Entry]:
        """KV events as they come, until `timeout` seconds pass with none."""
        self._check()
        return self._events.follow(timeout)

    def get_totals(self) -> Entry:
        """The worker's counts since it started, by the JSON names of `tailrace.v1.Totals`."""
        self._check()
        return as_dict(self._stats.fetch(FetchStatsRequest(latest=True)).totals)


class Monitor(LogReader):
    """Follows a worker's logs with a key that needs only the stats or events scope.

    It outlives the worker. While none answers, calls raise `RequestError` with code UNAVAILABLE and lose
    nothing; once one is back at the address, they go on, and report the restart.
    """

    def __init__(
        self, address: str, *, key_file: StrPath | None = None, tls: bool | StrPath = False, wait: float = 0
    ) -> None:
        channel = reach(address, load_key(key_file), tls, wait)

        def greet_successor(error: RequestError) -> None:
            if error.code != StatusCode.UNAUTHENTICATED:  # Calls are signed for one instance.
                raise error
            channel.hello()

        super().__init__(channel, Cursor(), lambda: None, greet_successor)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
