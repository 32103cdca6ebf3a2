import json
import subprocess
import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tailrace._telemetry.feeds import event_as_dict
from tailrace_executor.engine.scheduling import block_pool
from tailrace_executor.engine.scheduling.block_pool import BlockPool, BlockTable
from tests.helpers import ROOT, CacheCopy

MOONCAKE = ROOT.parent / "shared/workloads/mooncake_conversation.jsonl"


def run(pool, tokens, salt=""):
    """One request from start to end. Returns its hits."""
    table = BlockTable(salt)
    hits, _ = pool.match(table, tokens, len(tokens))
    count = len(hits)
    assert pool.admit(table, hits, len(tokens))
    pool.publish(table, tokens, len(tokens))
    pool.release(table)
    return count


class Pool(RuleBasedStateMachine):
    """`content` is what a real cache would hold: for each block, the salt and the prefix that it ends."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(8, 2)
        self.live, self.content, self.copy = [], {}, CacheCopy()

    @rule(
        tokens=st.lists(st.integers(0, 1), min_size=1, max_size=9), salt=st.sampled_from(["", "a"]), reuse=st.booleans()
    )
    def admit(self, tokens, salt, reuse):
        table = BlockTable(salt)
        hits, _ = self.pool.match(table, tokens, len(tokens) if reuse else 0)
        count, used = len(hits), self.pool.used_blocks
        if self.pool.admit(table, hits, len(tokens)):
            for block in table.blocks[count:]:
                self.content[block] = None
            self.live.append([table, tokens, salt, 2 * count])
        else:
            assert self.pool.used_blocks == used and not table.blocks

    @precondition(lambda self: self.live)
    @rule(data=st.data(), count=st.integers(1, 6))
    def compute(self, data, count):
        entry = data.draw(st.sampled_from(self.live))
        table, tokens, salt, computed = entry
        entry[3] = stop = min(computed + count, len(tokens))
        for index in range(computed // 2, stop // 2):
            self.content[table.blocks[index]] = (salt, tokens[: 2 * index + 2])
        self.pool.publish(table, tokens, stop)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def release(self, data):
        self.pool.release(self.live.pop(data.draw(st.integers(0, len(self.live) - 1)))[0])

    @rule(rarely=st.integers(0, 4))
    def reset(self, rarely):
        if not rarely:
            self.pool.reset()

    @invariant()
    def each_sequence_sees_its_own_prefix(self):
        for table, tokens, salt, computed in self.live:
            for index in range(computed // 2):
                assert self.content[table.blocks[index]] == (salt, tokens[: 2 * index + 2])
        assert self.pool.used_blocks == len({block for table, *_ in self.live for block in table.blocks})

    @invariant()
    def events_keep_an_exact_copy_with_no_orphans(self):
        blocks = self.copy.apply(map(event_as_dict, self.pool.take_events())).blocks
        assert set(blocks) == set(map(block_pool.wire_hash, self.pool._block_of))
        assert all(parent is None or parent in blocks for parent, _ in blocks.values())

    def teardown(self):
        for table, *_ in self.live:
            self.pool.release(table)
        self.pool.check_idle()


TestPool = Pool.TestCase
TestPool.settings = settings(max_examples=150, stateful_step_count=50)


@pytest.mark.skipif(not MOONCAKE.exists(), reason="the Mooncake trace is not beside the checkout")
@pytest.mark.parametrize(
    ("capacity", "hits"), [(1000, 12_847), (10_000, 61_046), (50_000, 102_290), (300_000, 105_710)]
)
def test_hits_on_the_mooncake_trace(capacity, hits):
    pool = BlockPool(capacity, 1)
    assert sum(run(pool, json.loads(line)["hash_ids"]) for line in MOONCAKE.read_text().splitlines()) >= hits


def test_the_least_recently_used_goes_first_and_its_tail_before_its_head():
    pool = BlockPool(6, 1)
    assert [run(pool, tokens) for tokens in ([1, 2, 3], [4, 5, 6], [1, 2, 3], [7], [4, 5], [1, 2, 3])] == [
        0,
        0,
        3,
        0,
        2,
        3,
    ]


def test_a_hit_is_never_taken_on_64_bits(monkeypatch):
    monkeypatch.setattr(block_pool, "wire_hash", lambda digest: 1)
    pool = BlockPool(8, 2)
    assert [run(pool, [1, 2]), run(pool, [3, 4]), run(pool, [1, 2], "salt"), run(pool, [1, 2])] == [0, 0, 0, 1]


def test_hashes_are_the_same_in_another_process():
    source = (
        "from tests.executor.engine.scheduling.test_block_pool import *\n"
        "pool = BlockPool(4, 2); run(pool, [1, 2, 3, 4], 's'); print(pool.take_events())"
    )
    pool = BlockPool(4, 2)
    run(pool, [1, 2, 3, 4], "s")
    assert subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True) == f"{pool.take_events()}\n"


def test_without_reuse_nothing_is_cached():
    pool = BlockPool(4, 2, reuse=False)
    assert [run(pool, [1, 2, 3, 4]) for _ in range(2)] == [0, 0] and not pool.take_events()
