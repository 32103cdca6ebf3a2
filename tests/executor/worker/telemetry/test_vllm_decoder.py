"""The vLLM-format publisher's bytes, read with vLLM's own event classes."""

import contextlib
import random
import time
from collections import Counter

import msgpack
import pytest
import zmq

from tailrace import LLM, SamplingParams
from tests.executor.worker.telemetry import vllm_events
from tests.helpers import CacheCopy, wait_until
from tests.serving import serving, tailrace, tiny_flags

pytestmark = pytest.mark.warm_start

TOPIC = "kv@pod@tiny"
RETAINED = 64  # Batches. A round of `churn` publishes at least one for each of its requests.


@pytest.fixture(scope="module")
def vllm():
    return vllm_events.load()


class Consumer:
    """Keeps the cached blocks as a router would, in the shape of `CacheCopy.blocks`."""

    def __init__(self, vllm):
        self.vllm = vllm
        self._decoder = vllm.msgspec.msgpack.Decoder(vllm.KVEventBatch)
        self.blocks = {}
        self.payloads = {}  # By sequence number.
        self.seen = Counter()

    def take(self, topic, sequence, payload):
        number = int.from_bytes(sequence, "big")
        assert topic == TOPIC.encode() and len(sequence) == 8
        assert not self.payloads or number == max(self.payloads) + 1, "a batch is missing"
        self.payloads[number] = payload
        batch = self._decoder.decode(payload)
        assert batch.ts == pytest.approx(time.time(), abs=600) and batch.data_parallel_rank == 0
        # Decoding passes over unknown keys and fills in missing ones. Encoding again shows both.
        assert self.vllm.msgspec.msgpack.encode(batch) == payload
        for event in batch.events:
            self.seen[type(event).__name__] += 1
            self._apply(event)

    def _apply(self, event):
        if isinstance(event, self.vllm.AllBlocksCleared):
            self.blocks.clear()
            return
        assert event.medium == self.vllm.MEDIUM_CPU
        if isinstance(event, self.vllm.BlockRemoved):
            for block_hash in event.block_hashes:
                del self.blocks[block_hash]
            return
        parent, size = event.parent_block_hash, event.block_size
        assert parent is None or parent in self.blocks
        assert len(event.token_ids) == size * len(event.block_hashes)
        assert event.lora_id is None and event.lora_name is None
        for place, block_hash in enumerate(event.block_hashes):
            self.blocks[block_hash] = (parent, event.token_ids[place * size : (place + 1) * size])
            parent = block_hash


class Worker:
    """A publishing worker, and the SDK's view of its cache to hold consumers against."""

    def __init__(self, llm, context):
        self.llm = llm
        self._context = context
        self._copy = CacheCopy()
        self._random = random.Random(0)

    def blocks(self):
        return self._copy.apply(self.llm.get_kv_cache_events(timeout=0)).blocks

    def churn(self, requests, **options):
        """Prompts that begin alike, so that stored runs have parents, and that soon overflow the cache."""
        for _ in range(requests):
            prompt = [self._random.randrange(3, 6)] * 8 + self._random.choices(range(3, 150), k=13)
            self.llm.generate(prompt, SamplingParams(max_tokens=5, ignore_eos=True), use_tqdm=False, **options)

    def reset(self):
        assert tailrace("reset-cache", self.llm.info.address).returncode == 0

    def connect(self, kind, endpoint):
        socket = self._context.socket(kind)
        socket.rcvtimeo = 20_000
        socket.connect(endpoint)
        return socket

    def subscribe(self):
        """A PUB socket drops what it sends before a subscription arrives, so this resets until one has."""
        subscriber = self.connect(zmq.SUB, self.llm.info.kv_events_endpoint)
        subscriber.subscribe(b"kv@")
        wait_until(lambda: self.reset() or subscriber.poll(500), 60)
        return contextlib.closing(subscriber)

    def replay(self, consumer, start):
        with self.connect(zmq.DEALER, self.llm.info.kv_events_replay_endpoint) as dealer:
            dealer.send_multipart([b"", start.to_bytes(8, "big")])
            end = [b"", b"", consumer.vllm.ZmqEventPublisher.END_SEQ, b""]
            while (frames := dealer.recv_multipart()) != end:
                assert frames[0] == b""
                consumer.take(*frames[1:])
        return consumer


@pytest.fixture(scope="module")
def worker(tiny_llama):
    flags = [*tiny_flags(tiny_llama), "--device", "cpu", "--event-buffer-max-size", RETAINED]
    flags += ["--kv-events-endpoint", "tcp://127.0.0.1:*", "--kv-events-replay-endpoint", "tcp://127.0.0.1:*"]
    with serving(*flags, "--kv-events-topic", TOPIC) as server, LLM.connect(server.address) as llm:
        context = zmq.Context()
        yield Worker(llm, context)
        context.destroy(linger=0)


def follow(subscriber, consumer, blocks):
    """The publisher has a thread of its own, so its batches may trail a request's result."""
    while subscriber.poll(200 if consumer.blocks == blocks else 20_000):
        consumer.take(*subscriber.recv_multipart())
    assert consumer.blocks == blocks


def test_live_events_rebuild_the_cache(vllm, worker):
    consumer = Consumer(vllm)
    with worker.subscribe() as subscriber:
        for _ in range(2):
            worker.churn(15)
            assert len(worker.blocks()) > 15
            follow(subscriber, consumer, worker.blocks())
            worker.reset()
            assert not worker.blocks()
            follow(subscriber, consumer, {})
    assert consumer.seen["BlockStored"] >= 30 and consumer.seen["BlockRemoved"] >= 10


def test_replay_repeats_the_live_bytes_from_any_place(vllm, worker):
    live = Consumer(vllm)
    with worker.subscribe() as subscriber:
        worker.churn(4)
        follow(subscriber, live, worker.blocks())
        late = worker.replay(Consumer(vllm), min(live.payloads))
        assert late.blocks == worker.blocks() != {}

        worker.churn(6)
        follow(subscriber, live, worker.blocks())
        worker.replay(late, max(late.payloads) + 1)
    assert late.blocks == worker.blocks() and late.payloads == live.payloads and late.seen["BlockRemoved"]


def test_replay_from_beyond_the_buffer_rebuilds_the_cache(vllm, worker):
    live = Consumer(vllm)
    with worker.subscribe() as subscriber:
        for _ in range(RETAINED + 1):
            worker.churn(1)
            expected = worker.blocks()
            while live.blocks != expected:  # In step, so that no batch holds two requests.
                live.take(*subscriber.recv_multipart())
        late = worker.replay(Consumer(vllm), 0)
        assert min(late.payloads) == 0, "llm-d takes a replay only if it starts where it asked"
        filled = {number: payload for number, payload in late.payloads.items() if msgpack.unpackb(payload)[1]}
        assert min(filled) > max(live.payloads), "it is a new snapshot"
        assert late.blocks == worker.blocks() != {}
        follow(subscriber, live, worker.blocks())
    assert filled.items() <= live.payloads.items()


def test_salted_blocks_are_left_out(vllm, worker):
    consumer = Consumer(vllm)
    with worker.subscribe() as subscriber:
        worker.churn(1, cache_salt="tenant")
        salted = set(worker.blocks())
        worker.churn(1)
        assert salted and salted < set(worker.blocks())
        follow(subscriber, consumer, {key: block for key, block in worker.blocks().items() if key not in salted})
        worker.churn(10)  # Evicts them, which a consumer that never held them must not hear of.
        assert not salted & set(worker.blocks())
        follow(subscriber, consumer, worker.blocks())
