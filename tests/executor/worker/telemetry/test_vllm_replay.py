"""Replays of the vLLM-format publisher, read by llm-d's rules, and the addresses that it binds."""

import contextlib
import socket

import msgpack
import pytest
import zmq
from tailrace.v1.control_pb2 import WorkerConfig, WorkerInfo
from tailrace.v1.telemetry_pb2 import KvCacheEvent

from tailrace import LoadError
from tailrace_executor.worker.telemetry import vllm_replay
from tailrace_executor.worker.telemetry.logs import KvEventLog
from tailrace_executor.worker.telemetry.vllm_publisher import Publisher
from tests.helpers import wait_until

RETAINED = 4
END = [b"", b"", b"\xff" * 8, b""]


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="this host has no IPv6 loopback")


def publisher(events, replay):
    cache = {"event_buffer_max_size": RETAINED}
    config = WorkerConfig(kv_events_endpoint=events, kv_events_replay_endpoint=replay, kv_cache_config=cache)
    return Publisher(config, trusted_network=False)


class Source:
    """A publisher, the cache that it describes, and a live subscriber. A publisher that has started never stops."""

    def __init__(self, context, host="127.0.0.1"):
        self._context = context
        self._log = KvEventLog(RETAINED, 100)
        self.info = WorkerInfo(tokens_per_block=1)
        self.cached = set()
        publisher(f"tcp://{host}:*", f"tcp://{host}:*").__enter__().start(self._log, self.info)
        self.live = self._connect(zmq.SUB, self.info.kv_events_endpoint)
        self.live.subscribe(b"")
        wait_until(lambda: self._log.append([KvCacheEvent(created={})]) or self.live.poll(200))

    def store(self, count):
        """Publishes a batch for each new block, and returns the last batch's number."""
        for block_hash in range(len(self.cached) + 1, len(self.cached) + 1 + count):
            self.cached.add(block_hash)
            self._log.append([KvCacheEvent(stored={"blocks": [{"block_hash": block_hash, "token_ids": [7]}]})])
            while True:
                _, number, payload = self.live.recv_multipart()
                if msgpack.unpackb(payload)[1][-1].get("block_hashes") == [block_hash]:
                    break
        return int.from_bytes(number, "big")

    def replay(self, start, blocks=()):
        """Returns the batches' numbers, and the blocks that a consumer holds afterwards if it began with `blocks`."""
        with self._connect(zmq.DEALER, self.info.kv_events_replay_endpoint) as dealer:
            dealer.send_multipart([b"", start.to_bytes(8, "big")])
            batches = list(iter(dealer.recv_multipart, END))
        blocks = set(blocks)
        for event in (event for batch in batches for event in msgpack.unpackb(batch[3])[1]):
            blocks = set() if event["type"] == "AllBlocksCleared" else blocks | set(event["block_hashes"])
        return [int.from_bytes(batch[2], "big") for batch in batches], blocks

    def _connect(self, kind, endpoint):
        connection = self._context.socket(kind)
        connection.rcvtimeo, connection.ipv6 = 20_000, "[" in endpoint
        connection.connect(endpoint)
        return connection


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


def test_a_replay_starts_where_it_was_asked_to_and_leads_into_the_live_batches(context):
    source = Source(context)
    source.store(5 * RETAINED)
    for start, stale in ((0, ()), (3, [999]), (0, ())):
        numbers, blocks = source.replay(start, stale)
        assert blocks == source.cached
        assert numbers == list(range(start, source.store(1)))


def test_the_numbers_start_over_only_for_a_consumer_that_refuses_a_late_start(context, monkeypatch):
    monkeypatch.setattr(vllm_replay, "MAX_EMPTY_BATCHES", 8)
    source = Source(context)
    last = source.store(5 * RETAINED)
    for start in (0, 1):
        assert source.replay(start) == ([last + 1], source.cached)
    assert source.replay(0) == ([0], source.cached)
    assert source.store(1) == 1 and source.replay(0) == ([0, 1], source.cached)


def test_two_consumers_that_accept_a_late_start_leave_the_numbers_alone():
    buffer = vllm_replay.ReplayBuffer(RETAINED)
    for _ in range(vllm_replay.MAX_EMPTY_BATCHES + 1):
        buffer.add(b"old", clears=False, in_snapshot=False)
    assert buffer.prepare("one host", 0)
    number = buffer.add(b"snapshot", clears=True, in_snapshot=True)
    assert not buffer.prepare("another", 0) and list(buffer.replay(0)) == [(number, b"snapshot")]
    assert [each for each, _ in buffer.replay(1)] == list(range(1, number + 1))


@pytest.mark.parametrize(
    ("host", "reported"),
    [pytest.param("[::1]", "[::1]", marks=needs_ipv6), ("127.0.0.1", "127.0.0.1"), ("localhost", "127.0.0.1")],
)
def test_both_endpoints_bind_and_report_an_address_that_works(context, host, reported):
    source = Source(context, host)
    for endpoint in (source.info.kv_events_endpoint, source.info.kv_events_replay_endpoint):
        assert endpoint.rpartition(":")[0] == f"tcp://{reported}"
    source.store(2)
    assert source.replay(0)[1] == {1, 2}


@pytest.mark.parametrize("name", ["kv_events_endpoint", "kv_events_replay_endpoint"])
def test_the_ipv6_wildcard_is_not_loopback(name):
    endpoints = ["tcp://[::]:*", "tcp://127.0.0.1:*"]
    with pytest.raises(LoadError, match=f"{name} shows prompt tokens.*--trusted-network"):
        publisher(*(reversed(endpoints) if "replay" in name else endpoints)).__enter__()
