"""Reading a worker's stats and KV events, with or without an attachment."""

from collections.abc import AsyncIterator, Callable
from typing import Self

from grpc import StatusCode

from tailrace._connection.launch import connect_channel
from tailrace._telemetry.feeds import Entry, EventFeed, Source, StatsFeed, as_dict
from tailrace_rpc.auth.keys import StrPath, load_key
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.telemetry_pb2 import Cursor, FetchStatsRequest


class LogReader:
    """The telemetry methods of `LLM` and `Monitor`. Each reader has its own cursors, so all readers see every entry."""

    def __init__(self, source: Callable[[], Source], start: Cursor) -> None:
        """`source` raises while there is no worker to read from."""
        self._source = source
        self._stats = StatsFeed(source, start)
        self._events = EventFeed(source, start)

    @property
    def _channel(self) -> Channel:
        return self._source().channel

    def _check_alive(self) -> None:
        self._source()

    def get_stats(self, timeout: float | None = 2) -> list[Entry]:
        """Returns the stats records that are new since the last call. If there are none, waits up to `timeout` seconds.

        A record describes one engine step, as a dict with the JSON names of `tailrace.v1.IterationStats`.
        """
        self._check_alive()
        return self._stats.read(timeout)

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[Entry]:
        """Returns the KV events that are new since the last call. If there are none, waits up to `timeout` seconds.

        An event is `{"event_id": n, "data": {...}}`, where `data["type"]` is "created", "stored" or "removed".
        """
        self._check_alive()
        return self._events.read(timeout)

    def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[Entry]:
        """Stats records as they come, until `timeout` seconds pass with none."""
        self._check_alive()
        return self._stats.follow(timeout)

    def get_kv_cache_events_async(self, timeout: float | None = 2) -> AsyncIterator[Entry]:
        """KV events as they come, until `timeout` seconds pass with none."""
        self._check_alive()
        return self._events.follow(timeout)

    def get_totals(self) -> Entry:
        """The worker's counts since it started, by the JSON names of `tailrace.v1.Totals`."""
        self._check_alive()
        return as_dict(self._stats.fetch(FetchStatsRequest(latest=True)).totals)


class Monitor(LogReader):
    """Reads the stats and KV events of the worker at `address`. The arguments are as for `LLM.connect`.

    Its key needs only the stats or events scope. A monitor survives restarts of the worker. While no worker
    answers, calls raise `RequestError` with the code UNAVAILABLE, and the cursors stay where they are. Once a worker
    is back at the address, calls work again, and report the restart.
    """

    def __init__(
        self, address: str, *, key_file: StrPath | None = None, tls: bool | StrPath = False, wait: float = 0
    ) -> None:
        channel = connect_channel(address, load_key(key_file), tls, wait)

        def reconnect_after_restart(error: RequestError) -> None:
            # Signatures cover the worker's instance id, so a restarted worker refuses them until we learn its new id.
            if error.code != StatusCode.UNAUTHENTICATED:
                raise error
            channel.hello()

        super().__init__(lambda: Source(channel, reconnect_after_restart), Cursor())

    def close(self) -> None:
        """Closes the connection. The worker keeps running."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
