"""Many readers of a served worker's logs, through gaps, stalls and restarts."""

import contextlib
import json
import random
import signal
import time

import msgpack
import psutil
import pytest
import zmq
from grpc import StatusCode

from tailrace import LLM, LoadError, Monitor, RequestError, SamplingParams
from tailrace._telemetry.feeds import event_as_dict
from tailrace_rpc.auth.keys import load_key
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.control.methods import FETCH_KV_CACHE_EVENTS, FETCH_STATS, WATCH_KV_CACHE_EVENTS, WATCH_STATS
from tests.helpers import FOREVER, CacheCopy, scripted_llm, wait_until
from tests.serving import scripted_flags, serving, tailrace

pytestmark = pytest.mark.warm_start

ONE = SamplingParams(max_tokens=1)
pick = random.Random(0)


class Worker:
    def __init__(self, stack, truth, *flags, blocks=32, size=4, log=8, listen="127.0.0.1:0"):
        self._truth, self._size = truth, size
        flags += (
            "--model",
            json.dumps({"listing": str(truth)}),
            "--engine",
            "tests.engines:CachingEngine",
            "--skip-tokenizer-init",
        )
        flags += ("--kv-cache-max-tokens", blocks * size, "--tokens-per-block", size)
        flags += ("--event-buffer-max-size", log, "--iter-stats-max-iterations", log)
        self.server = stack.enter_context(serving(*flags, listen=listen))
        self.address = self.server.address
        self.llm = stack.enter_context(LLM.connect(self.address))

    def churn(self, count, blocks=6, **options):
        for _ in range(count):
            prompt = [token for _ in range(blocks) for token in [pick.randrange(40_000, 40_003)] * self._size]
            self.llm.generate(prompt, ONE, **options)

    @property
    def cached(self):
        return set(json.loads(self._truth.read_text()))


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: Worker(stack, tmp_path / "truth.json", *flags, **options)


def channel_to(address):
    channel = Channel(address, load_key())
    channel.hello()
    return contextlib.closing(channel)


def test_two_readers_take_nothing_from_each_other_and_every_loss_is_reported(start):
    worker = start()
    with Monitor(worker.address) as eager, Monitor(worker.address) as lazy:
        worker.churn(3)
        assert eager.get_stats() == lazy.get_stats() and eager.get_kv_cache_events() == lazy.get_kv_cache_events()
        seen = []
        for _ in range(10):
            worker.churn(2)
            seen += eager.get_stats()
        assert [(record["iter"], record["numLostRecords"]) for record in seen] == [(n, 0) for n in range(3, 23)]
        late = lazy.get_stats()
        assert [(record["iter"], record["numLostRecords"]) for record in late] == [
            (15, 12),
            *((n, 0) for n in range(16, 23)),
        ]
        assert lazy.get_totals()["generatedTokens"] == 23

        worker.server.process.kill()
        with pytest.raises(RequestError) as caught:
            eager.get_stats()
        assert caught.value.code == StatusCode.UNAVAILABLE
        worker.server.process.wait()
        start(listen=worker.address).churn(10)
        time.sleep(1.3)  # The channel's longest wait before it reconnects.
        first = eager.get_stats()[0]
        assert (first["iter"], first["numLostRecords"], first["workerRestarted"]) == (2, 2, True)


def test_readers_that_join_late_stall_reconnect_or_outlive_a_restart_end_with_the_exact_cache(start):
    worker = start()
    readers = {name: (Monitor(worker.address), CacheCopy()) for name in ("steady", "stalling")}
    streamed, cursor = CacheCopy(), None

    def read(*names):
        for name in names:
            monitor, copy = readers[name]
            assert set(copy.apply(monitor.get_kv_cache_events(0)).blocks) == worker.cached, name

    def watch_for_a_while():
        nonlocal cursor
        with channel_to(worker.address) as channel:
            request = WATCH_KV_CACHE_EVENTS.request(cursor=cursor, interval_seconds=0.01)
            stream = channel.stream(WATCH_KV_CACHE_EVENTS, request)
            for busy in range(3):
                worker.churn(1 + 4 * busy, cache_salt=f"new {time.monotonic()}")
                while set(streamed.blocks) != worker.cached:
                    page = next(stream)
                    streamed.apply(map(event_as_dict, page.events))
                    cursor = page.cursor

    for life in range(2):
        for turn in range(30):
            worker.churn(1)
            read("steady", *(["stalling"] if turn % 13 == 12 else []))
        watch_for_a_while()
        assert tailrace("reset-cache", worker.address).returncode == 0 and not worker.cached
        read("steady")
        worker.churn(20)
        watch_for_a_while()
        readers[f"late {life}"] = (Monitor(worker.address), CacheCopy())
        read(*readers)
        if not life:
            worker.server.process.kill()
            worker.server.process.wait()
            worker = start(listen=worker.address)
            time.sleep(1.3)
    assert len(worker.cached) > 20 and streamed.snapshots and readers["stalling"][1].snapshots >= 4


def test_a_snapshot_larger_than_4_mib_comes_in_pages_and_live_events_follow(start):
    worker = start(blocks=3000, size=512)
    for number in range(16):
        worker.churn(1, blocks=200, cache_salt=str(number))
    copy, sizes, cursor, more = CacheCopy(), [], None, True
    with channel_to(worker.address) as channel:
        while more:
            page = channel.call(FETCH_KV_CACHE_EVENTS, FETCH_KV_CACHE_EVENTS.request(cursor=cursor))
            copy.apply(map(event_as_dict, page.events))
            cursor, more = page.cursor, page.more
            sizes.append(page.ByteSize())
            if len(sizes) < 3:
                worker.churn(1, cache_salt=f"meanwhile {len(sizes)}")
    assert sum(sizes) > 4 << 20 > max(sizes) and copy.snapshots == 1 and set(copy.blocks) == worker.cached


@pytest.mark.cold_start
def test_with_200_streams_mostly_unread_abort_answers_and_memory_is_bounded(start):
    worker = start(blocks=400, size=512, log=64)
    process = psutil.Process(worker.server.process.pid)
    with contextlib.ExitStack() as stack:
        channels = [stack.enter_context(channel_to(worker.address)) for _ in range(4)]
        kinds = [WATCH_STATS, WATCH_KV_CACHE_EVENTS] * 100
        streams = [channels[n % 4].stream(kind, kind.request(interval_seconds=0.01)) for n, kind in enumerate(kinds)]

        def flood():
            for number in range(120):  # 18 MB of events for each stream.
                worker.churn(1, blocks=100, cache_salt=f"{number} {time.monotonic()}")
                if number % 20 == 0:
                    assert all(next(stream).cursor.instance_id for stream in streams[:4])
            return process.memory_info().rss

        # A stream stalls, holding one page, once its reader's flow-control window is full. How many floods that takes
        # depends on the machine's load, so memory may rise for a few. After those it must level off.
        resident = [process.memory_info().rss, flood(), flood()]
        while resident[-1] - resident[-2] >= 16 << 20:
            assert len(resident) <= 6, f"memory does not level off: {resident}"
            resident.append(flood())
        assert max(resident) - resident[0] < 100 * (4 << 20)
        output = worker.llm.generate_async([5], SamplingParams(max_tokens=FOREVER), streaming=True)
        next(output).abort()
        assert output.result(timeout=20).outputs[0].finish_reason == "cancelled"
        worker.server.process.send_signal(signal.SIGTERM)
        assert worker.server.process.wait(10) == 0


@pytest.mark.cold_start
def test_a_watch_sends_batches_then_heartbeats_and_at_the_end_what_is_left():
    with (
        serving(*scripted_flags()) as server,
        LLM.connect(server.address) as llm,
        channel_to(server.address) as channel,
    ):
        stream = channel.stream(WATCH_STATS, WATCH_STATS.request(interval_seconds=2))
        assert not next(stream).stats
        llm.generate([5], SamplingParams(max_tokens=50))
        assert len(next(stream).stats) == 50
        quiet_since = time.monotonic()
        beat = next(stream)
        assert not beat.stats and beat.totals.generated_tokens == 50 and time.monotonic() - quiet_since > 9.5
        llm.generate([5], SamplingParams(max_tokens=7))
        server.process.terminate()
        last = []
        with pytest.raises(RequestError, match="shut down"):
            for page in stream:
                last += page.stats
        assert [record.iter for record in last] == list(range(50, 57))


@pytest.mark.parametrize(
    ("method", "fields", "code"),
    [
        (FETCH_STATS, {"wait_seconds": float("nan")}, StatusCode.INVALID_ARGUMENT),
        (FETCH_KV_CACHE_EVENTS, {"cursor": {"next": 10**9}}, StatusCode.OUT_OF_RANGE),
        (WATCH_STATS, {"interval_seconds": 0}, StatusCode.INVALID_ARGUMENT),
    ],
)
def test_a_bad_fetch(echo, method, fields, code):
    with pytest.raises(RequestError) as caught:
        next(echo._channel.stream(method, method.request(**fields)))
    assert caught.value.code == code


def test_a_log_that_is_off_is_an_error_and_not_an_empty_list():
    with scripted_llm(enable_iter_perf_stats=False, kv_cache_config={"event_buffer_max_size": 0}) as llm:
        for read, option in (
            (llm.get_stats, "enable_iter_perf_stats"),
            (llm.get_kv_cache_events, "event_buffer_max_size"),
        ):
            with pytest.raises(RequestError, match=option):
                read()


def test_the_publishers_replay_brings_back_a_reader_that_is_far_behind(start):
    worker = start("--kv-events-endpoint", "tcp://127.0.0.1:*", "--kv-events-replay-endpoint", "tcp://127.0.0.1:*")

    def replay(first):
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.rcvtimeo = 20_000
            dealer.connect(worker.llm.info.kv_events_replay_endpoint)
            dealer.send(b"malformed")
            dealer.send_multipart([b"", first.to_bytes(8, "big")])
            batches = list(iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""]))
        numbers = [int.from_bytes(batch[2], "big") for batch in batches]
        assert numbers == list(range(numbers[0], numbers[0] + len(numbers))) and batches[0][1].startswith(b"kv@")
        events = [event for batch in batches for event in msgpack.unpackb(batch[3])[1]]
        assert events[0] == {"type": "AllBlocksCleared"}
        blocks = set()
        for event in events:
            hashes = set(event.get("block_hashes", ()))
            assert event.get("parent_block_hash") in {None, *blocks} and (
                event["type"] != "BlockRemoved" or hashes <= blocks
            )
            blocks = {"AllBlocksCleared": set(), "BlockStored": blocks | hashes, "BlockRemoved": blocks - hashes}[
                event["type"]
            ]
        return blocks

    worker.churn(60)
    wait_until(lambda: replay(0) == worker.cached)
    unsalted = worker.cached
    worker.churn(1, cache_salt="private")
    wait_until(lambda: replay(0) == worker.cached & unsalted != worker.cached)


def test_the_publisher_stays_on_loopback_unless_the_network_is_trusted():
    with pytest.raises(LoadError, match="--trusted-network"):
        scripted_llm(kv_events_endpoint="tcp://*:5557")


def test_a_loss_or_a_restart_after_an_empty_read_is_reported_too(start):
    worker = start()
    with Monitor(worker.address) as monitor:
        assert monitor.get_stats(0) == []
        worker.churn(20)
        assert monitor.get_stats()[0]["numLostRecords"] == 12
        worker.server.process.kill(), worker.server.process.wait()
        worker = start(listen=worker.address)
        time.sleep(1.3)
        before = time.process_time()
        assert monitor.get_stats(2) == [] and time.process_time() - before < 0.3, "it waits, and does not spin"
        worker.churn(2)
        assert [record["workerRestarted"] for record in monitor.get_stats()] == [True, False]
