"""Publishes the KV event log in vLLM's zmq format, for llm-d, Dynamo and the like.

It is one more reader of the log, on a thread of its own: if it falls behind, it publishes a snapshot.
Blocks with a cache salt are left out: consumers hash the tokens themselves, and would take them for unsalted.
"""

import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

import msgpack
import zmq

from tailrace_executor.worker.telemetry.logs import KvEventLog
from tailrace_rpc.errors import LoadError
from tailrace_rpc.host.addresses import is_loopback
from tailrace_rpc.v1.control_pb2 import WorkerConfig, WorkerInfo
from tailrace_rpc.v1.telemetry_pb2 import KvCacheEvent

logger = logging.getLogger("tailrace.worker")

_REPLAY_BYTES = 64 << 20
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]


class Publisher:
    """With no `kv_events_endpoint` it does nothing. Entering it binds the sockets, and leaving it closes them."""

    def __init__(self, config: WorkerConfig, trusted_network: bool) -> None:
        self._config = config
        self._trusted_network = trusted_network
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._topic = (config.kv_events_topic or f"kv@{socket.gethostname()}@{config.model}").encode()
        self._batches: deque[tuple[int, bytes]] = deque()  # (sequence number, payload), kept for replays.
        self._retained_bytes = 0
        self._sequence = 0
        self._last_clear = 0  # The newest batch with AllBlocksCleared. From there a consumer can rebuild the cache.
        self._in_snapshot = False
        self._salted: set[int] = set()
        self._sockets: dict[str, zmq.Socket[bytes]] = {}

    def __enter__(self) -> Self:
        config = self._config
        if not config.kv_events_endpoint and (config.kv_events_replay_endpoint or config.kv_events_topic):
            raise LoadError("kv_events_replay_endpoint and kv_events_topic need kv_events_endpoint")
        try:
            for name, kind in (("kv_events_endpoint", zmq.PUB), ("kv_events_replay_endpoint", zmq.ROUTER)):
                if endpoint := getattr(config, name):
                    self._sockets[name] = self._bind(name, endpoint, kind)
        except LoadError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._context.destroy(linger=0)

    def start(self, log: KvEventLog | None, info: WorkerInfo) -> None:
        """Starts to publish, and writes the bound endpoints into `info`."""
        for name, bound in self._sockets.items():
            setattr(info, name, bound.getsockopt_string(zmq.LAST_ENDPOINT))
        if self._sockets:
            assert log
            self._medium = "GPU" if info.device.startswith("cuda") else "CPU"
            self._block_size = info.tokens_per_block
            threading.Thread(target=self._run, args=(log,), name="tailrace-publisher", daemon=True).start()

    def _bind(self, name: str, endpoint: str, kind: int) -> zmq.Socket[bytes]:
        host = endpoint.removeprefix("tcp://").rpartition(":")[0]
        if endpoint.startswith("ipc://") and not endpoint.startswith("ipc://@"):
            raise LoadError(f"{name} would leave a socket file behind; use an abstract name, as in ipc://@NAME")
        if not (endpoint.startswith("ipc://") or is_loopback(host) or self._trusted_network):
            raise LoadError(
                f"{name} shows prompt tokens to anyone who connects; "
                f"for {endpoint!r}, which is not loopback, run `tailrace serve --trusted-network`"
            )
        bound = self._context.socket(kind)
        bound.sndhwm, bound.maxmsgsize = 100_000, 1024
        try:
            bound.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            raise LoadError(f"cannot bind {name} {endpoint!r}: {os.strerror(error.errno or 0)}") from None
        return bound

    def _run(self, log: KvEventLog) -> None:
        wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        replay = self._sockets.get("kv_events_replay_endpoint")
        poller = zmq.Poller()
        poller.register(wakeup, zmq.POLLIN)
        if replay:
            poller.register(replay, zmq.POLLIN)

        def wake() -> None:
            os.eventfd_write(wakeup, 1)

        position = self._catch_up(log, 0)
        while True:
            log.listen(position, wake)
            ready = dict(poller.poll())
            if wakeup in ready:
                os.eventfd_read(wakeup)
                position = self._catch_up(log, position)
            if replay and replay in ready:
                position = self._replay(replay, log, position)

    def _catch_up(self, log: KvEventLog, start: int | None) -> int:
        """Publishes a page, or a whole snapshot, and returns the position in the log after it."""
        offset = 0
        while True:
            events, start, offset = log.page(start, offset)
            if batch := [converted for event in events for converted in self._convert(event)]:
                self._publish(msgpack.packb([time.time(), batch, 0]), log.capacity)
            if not offset:
                return start

    def _publish(self, payload: bytes, capacity: int) -> None:
        self._sockets["kv_events_endpoint"].send_multipart([self._topic, self._sequence.to_bytes(8, "big"), payload])
        self._batches.append((self._sequence, payload))
        self._retained_bytes += len(payload)
        self._sequence += 1
        # A snapshot in progress is kept whole, whatever its size: a consumer can do nothing with part of one.
        while (len(self._batches) > capacity or self._retained_bytes > _REPLAY_BYTES) and not self._in_snapshot:
            self._retained_bytes -= len(self._batches.popleft()[1])

    def _replay(self, replay: zmq.Socket[bytes], log: KvEventLog, position: int) -> int:
        frames = replay.recv_multipart()
        if len(frames) != 3 or len(frames[2]) != 8:
            logger.debug("a malformed replay request was dropped")
            return position
        start = int.from_bytes(frames[2], "big")
        oldest = self._batches[0][0] if self._batches else self._sequence
        if start < oldest:  # Those batches are gone. Replay from a snapshot, so that the consumer can recover.
            if self._last_clear < oldest:
                position = self._catch_up(log, None)
            start = self._last_clear
        for sequence, payload in self._batches:
            if sequence >= start:
                replay.send_multipart([frames[0], b"", self._topic, sequence.to_bytes(8, "big"), payload])
        replay.send_multipart([frames[0], b"", *_END_OF_REPLAY])
        return position

    def _convert(self, event: KvCacheEvent) -> Iterator[dict[str, Any]]:
        self._in_snapshot = bool(event.snapshot)
        stored = event.stored
        hashes = [block.block_hash for block in stored.blocks]
        if event.HasField("created"):
            self._salted.clear()
            self._last_clear = self._sequence
            yield {"type": "AllBlocksCleared"}
        elif event.HasField("removed"):
            shown = [each for each in event.removed.block_hashes if each not in self._salted]
            self._salted.difference_update(event.removed.block_hashes)
            if shown:
                yield {"type": "BlockRemoved", "block_hashes": shown, "medium": self._medium}
        elif stored.salt_digest:
            self._salted.update(hashes)
        else:
            yield {
                "type": "BlockStored",
                "block_hashes": hashes,
                "parent_block_hash": stored.parent_hash if stored.HasField("parent_hash") else None,
                "token_ids": [token for block in stored.blocks for token in block.token_ids],
                "block_size": self._block_size,
                "lora_id": None,
                "medium": self._medium,
                "lora_name": stored.adapter or None,
            }
