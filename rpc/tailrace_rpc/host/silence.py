"""Timing a peer's silence without blaming it for our own pauses."""

import time


class SilenceTimer:
    """Counts only the time that the watcher itself was awake.

    The watcher calls `tick` every `period` seconds. A longer gap means that it was stopped (Ctrl-Z,
    a debugger, a suspended machine), and that the peer's messages may be waiting unread.
    """

    def __init__(self, period: float) -> None:
        self._longest_tick = 2 * period
        self._last_tick = time.monotonic()
        self._progress: object = None
        self.seconds = 0.0

    def reset(self) -> None:
        """For a peer that has no work, and so shows no progress: its silence starts anew at the next `tick`."""
        self._progress = None

    def tick(self, progress: object) -> float:
        """Returns the seconds since `progress` last changed. It is any value that changes while the peer is alive."""
        now = time.monotonic()
        if progress == self._progress:
            self.seconds += min(now - self._last_tick, self._longest_tick)
        else:
            self._progress = progress
            self.seconds = 0.0
        self._last_tick = now
        return self.seconds
