import random

from hypothesis import given
from hypothesis import strategies as st
from tailrace.v1.telemetry_pb2 import SNAPSHOT_PART_END

from tailrace._telemetry.feeds import event_as_dict
from tailrace_executor.engine.scheduling.block_pool import BlockPool, wire_hash
from tailrace_executor.worker.telemetry.logs import KvEventLog, Log
from tests.executor.engine.scheduling.test_block_pool import run
from tests.helpers import CacheCopy


@given(st.integers(1, 8), st.integers(0, 30), st.integers(0, 30))
def test_a_log_returns_what_it_retains_and_says_where_that_starts(capacity, count, start):
    log, start = Log(capacity), min(start, count)
    for number in range(count):
        log.add(number)
    first = max(start, count - capacity)
    assert log.read(start) == log.read(start) == (first, list(range(first, count)))


@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 200))
def test_readers_of_any_speed_end_with_exactly_the_cached_blocks(seed, capacity, page_bytes):
    pick, pool = random.Random(seed), BlockPool(12, 2)
    log = KvEventLog(capacity, 12, page_bytes)
    # So many readers that they push each other's snapshots out.
    readers = [{"copy": CacheCopy(), "place": (pick.choice([0, None]), 0), "speed": pick.random()} for _ in range(14)]
    history = {1: set()}

    def read(reader):
        events, *reader["place"] = log.page(*reader["place"])
        reader["copy"].apply(map(event_as_dict, events))
        start, offset = reader["place"]
        if not offset and start in history:
            assert set(reader["copy"].blocks) == history[start]
        return events

    for _ in range(40):
        run(pool, [pick.randrange(2) for _ in range(pick.randint(1, 12))], pick.choice(["", "salt"]))
        if pick.random() < 0.03:
            pool.reset()
        log.append(pool.take_events())
        history[log.next] = set(map(wire_hash, pool._block_of))
        for reader in readers:
            if pick.random() < reader["speed"]:
                read(reader)
    for reader in readers:
        while read(reader):
            pass
        assert reader["place"] == [log.next, 0] and set(reader["copy"].blocks) == history[log.next]


def test_many_readers_all_finish_a_long_snapshot_while_the_cache_changes():
    pool, log = BlockPool(40, 1), KvEventLog(2, 40, page_bytes=100)
    places, finished = [(None, 0)] * 20, set()
    for turn in range(20 * 40):
        run(pool, [turn] * 20)
        log.append(pool.take_events())
        events, *places[turn % 20] = log.page(*places[turn % 20])
        if events[-1].snapshot == SNAPSHOT_PART_END:
            finished.add(turn % 20)
    assert len(finished) == 20
