"""Timing a peer's silence without blaming it for our own pauses."""

import time

_RECENT_SECONDS = 10.0


class SilenceTimer:
    """Counts only the time that the watcher itself was awake.

    The watcher calls `tick` every `period` seconds. A longer gap means that it was stopped (Ctrl-Z,
    a debugger, a suspended machine), and that the peer's messages may be waiting unread.
    """

    def __init__(self, period: float) -> None:
        self._longest_tick = 2 * period
        self._last_tick = time.monotonic()
        self._progress: object = None
        self._pause = (0.0, 0.0)  # When the latest of the watcher's own pauses began and ended.
        self.seconds = 0.0

    @property
    def recent_pause(self) -> float:
        """How many seconds the watcher was stopped for, if that has only just ended, and otherwise 0.

        Any thread may ask, even before the watcher's first `tick` after the pause.
        """
        last_tick, (began, ended), now = self._last_tick, self._pause, time.monotonic()
        noticed = ended - began if now - ended < _RECENT_SECONDS else 0.0
        return max(noticed, now - last_tick if now - last_tick > self._longest_tick else 0.0)

    def reset(self) -> None:
        """For a peer that has no work, and so shows no progress: its silence starts anew at the next `tick`."""
        self._progress = None

    def tick(self, progress: object) -> float:
        """Returns the seconds since `progress` last changed. It is any value that changes while the peer is alive."""
        now = time.monotonic()
        if now - self._last_tick > self._longest_tick:
            self._pause = (self._last_tick, now)
        if progress == self._progress:
            self.seconds += min(now - self._last_tick, self._longest_tick)
        else:
            self._progress = progress
            self.seconds = 0.0
        self._last_tick = now
        return self.seconds
