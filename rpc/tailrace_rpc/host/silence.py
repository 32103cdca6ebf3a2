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
        self._mark: object = None
        self.seconds = 0.0

    def tick(self, mark: object) -> float:
        """Seconds since `mark`, any sign of the peer's progress, last changed."""
        now = time.monotonic()
        if mark == self._mark:
            self.seconds += min(now - self._last_tick, self._longest_tick)
        else:
            self._mark, self.seconds = mark, 0.0
        self._last_tick = now
        return self.seconds
