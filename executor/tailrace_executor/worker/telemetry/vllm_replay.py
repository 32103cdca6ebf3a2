"""The batches that the vLLM-format publisher keeps for replays, and what it answers once they are gone.

A consumer that asks for a batch that is gone gets a snapshot of the cache instead. llm-d, though, throws away a replay
that does not start at the number that it asked for. So empty batches stand in for all those before the snapshot.
"""

import time
from collections import deque
from collections.abc import Iterator

import msgpack

MAX_EMPTY_BATCHES = 50_000  # Sending them takes seconds, during which no live batch is published.
_MAX_BYTES = 64 << 20
_RETRY_SECONDS = 120  # llm-d repeats a failed replay after 30 s.


def encode_batch(events: list[dict[str, object]]) -> bytes:
    payload: bytes = msgpack.packb([time.time(), events, 0])
    return payload


class ReplayBuffer:
    """Numbers the batches, and keeps the newest. It does no I/O."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._payloads: deque[bytes] = deque()
        self._bytes = 0
        self._next = 0
        self._last_clear = -1  # The newest batch with AllBlocksCleared. From there a consumer can rebuild the cache.
        self._late_starts: deque[tuple[float, str, int]] = deque(maxlen=256)  # (when, consumer, number asked for).

    @property
    def _oldest(self) -> int:
        return self._next - len(self._payloads)

    def add(self, payload: bytes, *, clears: bool, in_snapshot: bool) -> int:
        """Returns the batch's sequence number."""
        if clears:
            self._last_clear = self._next
        self._payloads.append(payload)
        self._bytes += len(payload)
        self._next += 1
        # A snapshot in progress is kept whole, whatever its size: a consumer can do nothing with part of one.
        while (len(self._payloads) > self._capacity or self._bytes > _MAX_BYTES) and not in_snapshot:
            self._bytes -= len(self._payloads.popleft())
        return self._next - 1

    def prepare(self, consumer: str, start: int) -> bool:
        """Notes a request for a replay. Returns whether a snapshot must be added before `replay` can answer it.

        Past MAX_EMPTY_BATCHES the replay starts late, which many consumers accept. One that soon asks for the same
        number again has not. For that one the numbers start over from 0, as they do when a worker restarts.
        """
        if start >= self._oldest:
            return False
        needs_snapshot = self._last_clear < self._oldest
        if (self._next if needs_snapshot else self._last_clear) - start <= MAX_EMPTY_BATCHES:
            return needs_snapshot
        now = time.monotonic()
        if not any(now - when < _RETRY_SECONDS and asked == [consumer, start] for when, *asked in self._late_starts):
            self._late_starts.append((now, consumer, start))
            return needs_snapshot
        self._late_starts.clear()
        self._payloads.clear()
        self._bytes = self._next = 0
        return True

    def replay(self, start: int) -> Iterator[tuple[int, bytes]]:
        """Yields (sequence number, payload) for consecutive batches, up to the newest."""
        if start < self._oldest:
            if self._last_clear - start <= MAX_EMPTY_BATCHES:
                empty = encode_batch([])
                yield from ((number, empty) for number in range(start, self._last_clear))
            start = self._last_clear
        yield from (batch for batch in enumerate(self._payloads, self._oldest) if batch[0] >= start)
