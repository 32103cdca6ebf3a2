"""Publishes the KV event log in vLLM's zmq format, for llm-d, Dynamo and the like.

It is one more reader of the log, on a thread of its own: if it falls behind, it publishes a snapshot.
Blocks with a cache salt are left out: consumers hash the tokens themselves, and would take them for unsalted.
"""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, Self

import zmq

from tailrace_executor.worker.telemetry.logs import KvEventLog
from tailrace_executor.worker.telemetry.vllm_replay import MAX_EMPTY_BATCHES, ReplayBuffer, encode_batch
from tailrace_rpc.errors import LoadError
from tailrace_rpc.host.addresses import is_ipv6, is_loopback
from tailrace_rpc.v1.control_pb2 import WorkerConfig, WorkerInfo
from tailrace_rpc.v1.telemetry_pb2 import KvCacheEvent

logger = logging.getLogger("tailrace.worker")

_CLEARED = {"type": "AllBlocksCleared"}
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]


class Publisher:
    """With no `kv_events_endpoint` it does nothing. Entering it binds the sockets, and leaving it closes them."""

    def __init__(self, config: WorkerConfig, trusted_network: bool) -> None:
        self._config = config
        self._trusted_network = trusted_network
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._topic = (config.kv_events_topic or f"kv@{socket.gethostname()}@{config.model}").encode()
        self._buffer = ReplayBuffer(config.kv_cache_config.event_buffer_max_size)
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
        # zmq drops what does not fit in a consumer's queue, so that has room for the longest replay.
        bound.sndhwm = min(2 * MAX_EMPTY_BATCHES + self._config.kv_cache_config.event_buffer_max_size, 2**31 - 1)
        bound.maxmsgsize = 1024
        bound.ipv6 = is_ipv6(host)  # Always on, it would turn an IPv4 address into its IPv6 form.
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
                self._publish(batch, in_snapshot=bool(events[-1].snapshot))
            if not offset:
                return start

    def _publish(self, batch: list[dict[str, Any]], *, in_snapshot: bool) -> None:
        payload = encode_batch(batch)
        sequence = self._buffer.add(payload, clears=_CLEARED in batch, in_snapshot=in_snapshot)
        self._sockets["kv_events_endpoint"].send_multipart([self._topic, sequence.to_bytes(8, "big"), payload])

    def _replay(self, replay: zmq.Socket[bytes], log: KvEventLog, position: int) -> int:
        frames = replay.recv_multipart(copy=False)
        if len(frames) != 3 or len(frames[2]) != 8:
            logger.debug("a malformed replay request was dropped")
            return position
        identity, start = frames[0].bytes, int.from_bytes(frames[2].bytes, "big")
        # A consumer opens a new socket for each attempt, so only its host tells it from the others.
        if self._buffer.prepare(_sender_host(frames[2]), start):
            position = self._catch_up(log, None)
        for sequence, payload in self._buffer.replay(start):
            replay.send_multipart([identity, b"", self._topic, sequence.to_bytes(8, "big"), payload])
        replay.send_multipart([identity, b"", *_END_OF_REPLAY])
        return position

    def _convert(self, event: KvCacheEvent) -> Iterator[dict[str, Any]]:
        stored = event.stored
        hashes = [block.block_hash for block in stored.blocks]
        if event.HasField("created"):
            self._salted.clear()
            yield _CLEARED
        elif event.HasField("removed"):
            shown = [each for each in event.removed.block_hashes if each not in self._salted]
            self._salted.difference_update(event.removed.block_hashes)
            if shown:
                yield {"type": "BlockRemoved", "block_hashes": shown, "medium": self._medium}
        elif stored.salt_digest:
            self._salted.update(hashes)
        else:
            # vLLM has one entry for each block, which names what its hash covers besides the tokens.
            keys = [block.image_digests[:] or None for block in stored.blocks]
            yield {
                "type": "BlockStored",
                "block_hashes": hashes,
                "parent_block_hash": stored.parent_hash if stored.HasField("parent_hash") else None,
                "token_ids": [token for block in stored.blocks for token in block.token_ids],
                "block_size": self._block_size,
                "lora_id": None,
                "medium": self._medium,
                "lora_name": stored.adapter or None,
                **({"extra_keys": keys} if any(keys) else {}),
            }


def _sender_host(frame: zmq.Frame) -> str:
    try:
        return str(frame.get("Peer-Address"))
    except zmq.ZMQError:  # An ipc:// peer may have no address.
        return ""
