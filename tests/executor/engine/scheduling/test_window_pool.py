import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tailrace._telemetry.feeds import event_as_dict
from tailrace_executor.engine import SequenceRequest
from tailrace_executor.engine.model.cache_layout import group_layers
from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.scheduling.block_pool import BlockTable, wire_hash
from tailrace_executor.engine.scheduling.window_pool import WindowPool
from tests.executor.engine.model.test_hybrids import outputs, split_request
from tests.executor.engine.model.test_models import COUNT, make_engine, run, some_prompts
from tests.helpers import CacheCopy
from tests.tiny_models import assert_close, load_reference, reference_answer, save_tiny_model

SIZE, WINDOW = 2, 3


class Windows(RuleBasedStateMachine):
    """`slots` is what a real cache would hold: for each page and offset, a group of layers and a prefix."""

    @initialize(slides=st.sampled_from([[True], [False, True], [False, True, True]]))
    def start(self, slides):
        self.pool, self.slides = WindowPool(7, SIZE, True, WINDOW, slides), slides
        self.live, self.slots, self.copy, self.prefixes = [], {}, CacheCopy(), {}

    @rule(tokens=st.lists(st.integers(0, 1), min_size=1, max_size=10))
    def admit(self, tokens):
        table = BlockTable()
        hits, _ = self.pool.match(table, tokens, len(tokens) - 1)
        computed = SIZE * len(hits)
        if self.pool.admit(table, hits, len(tokens)):
            self.live.append([table, tokens, computed])

    @precondition(lambda self: self.live)
    @rule(data=st.data(), count=st.integers(1, 10), more=st.lists(st.integers(0, 1), max_size=3))
    def compute(self, data, count, more):
        entry = data.draw(st.sampled_from(self.live))
        table, tokens, start = entry
        if self.pool.grow(table, len(tokens) + len(more)):
            entry[1] = tokens = tokens + more
        copies = [
            ((each.target, offset), self.slots[each.source, offset])
            for each in self.pool.take_copies()
            for offset in range(each.tokens)
        ]
        self.slots.update(copies)
        entry[2] = stop = min(start + count, len(tokens))
        for group, pages in enumerate(self.pool.pages(table.blocks)):
            for position in range(start, stop):
                self.slots[pages[position // SIZE], position % SIZE] = group, tokens[: position + 1]
        self.pool.publish(table, tokens, stop)
        self.pool.slide(table, stop)
        self.prefixes |= {digest: tokens[: SIZE * count] for count, digest in enumerate(table.digests, 1)}

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def fork(self, data):
        table, tokens, computed = data.draw(st.sampled_from(self.live))
        if computed == len(tokens):
            self.live.append([self.pool.fork(table, computed), tokens, computed])

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def release(self, data):
        self.pool.release(self.live.pop(data.draw(st.integers(0, len(self.live) - 1)))[0])

    @rule(rarely=st.integers(0, 9))
    def reset(self, rarely):
        if not rarely:
            self.pool.reset()

    def check_pages(self, blocks, tokens, start, stop, oldest_in_window):
        for group, pages in enumerate(self.pool.pages(blocks)):
            for position in range(max(oldest_in_window if self.slides[group] else 0, start), stop):
                slot = pages[(position - start) // SIZE], position % SIZE
                assert self.slots[slot] == (group, tokens[: position + 1])

    @invariant()
    def each_sequence_has_what_its_next_token_attends_to(self):
        for table, tokens, computed in self.live:
            self.check_pages(table.blocks, tokens, 0, computed, computed + 1 - WINDOW)
        assert self.pool.used_blocks <= self.pool.num_blocks

    @invariant()
    def events_list_whole_blocks_with_no_orphans(self):
        blocks = self.copy.apply(map(event_as_dict, self.pool.take_events())).blocks
        assert set(blocks) == set(map(wire_hash, self.pool._block_of))
        assert all(parent is None or parent in blocks for parent, _ in blocks.values())
        for digest, block in self.pool._block_of.items():
            prefix = self.prefixes[digest]
            self.check_pages([block], prefix, len(prefix) - SIZE, len(prefix), 0)

    def teardown(self):
        if hasattr(self, "pool"):
            for table, *_ in self.live:
                self.pool.release(table)
            self.pool.check_idle()


TestWindows = Windows.TestCase
TestWindows.settings = settings(max_examples=200, stateful_step_count=50)


def test_pages_behind_the_window_are_taken_last_and_their_blocks_leave_the_cache_children_first():
    pool, table, tokens = WindowPool(6, 1, True, 2, [False, True]), BlockTable(), [1, 2, 3, 4, 5]
    assert pool.admit(table, [], 5)
    pool.publish(table, tokens, 5)
    pool.slide(table, 5)
    assert pool.used_blocks == 3 and pool.grow(table, 6) and len(pool.match(BlockTable(), tokens, 5)[0]) == 5
    pool.take_events()

    assert pool.grow(table, 7)  # That takes the sliding pages of two blocks.
    (event,) = pool.take_events()
    assert list(event.removed.block_hashes) == [wire_hash(table.digests[index]) for index in (4, 3, 2)]
    assert len(pool.match(BlockTable(), tokens, 5)[0]) == 2 and pool.grow(table, 8) and not pool.grow(table, 9)


@pytest.mark.parametrize(
    ("full", "sliding", "may_split", "groups"),
    [(4, 22, True, 7), (12, 12, True, 2), (10, 11, True, 11), (0, 32, False, 1), (4, 22, False, 1)],
)
def test_layers_form_few_groups_with_little_padding(full, sliding, may_split, groups):
    shapes = [LayerShape(4, 2, 8, 8, 1.0, window) for window in [None] * full + [16] * sliding]
    found = group_layers(shapes, 64, may_split)
    assert len(found.layers) == groups and len(set(found.places())) == len(shapes)
    assert found.window == (16 if may_split or not full else 0) and not group_layers(shapes, 16, may_split).window


@pytest.mark.usefixtures("quick_triton")
@pytest.mark.parametrize("kernels", ["auto", "torch", "triton"])
@pytest.mark.parametrize(("family", "blocks"), [("mistral", 20), ("gemma3_text", 36)])
def test_sequences_that_would_not_fit_whole_run_together(family, blocks, kernels, tmp_path):
    mostly_sliding = {"num_hidden_layers": 6, "layer_types": (["sliding_attention"] * 2 + ["full_attention"]) * 2}
    folder = save_tiny_model(family, tmp_path, **mostly_sliding if family == "gemma3_text" else {})
    prompts = [[start + each for each in range(30)] for start in (3, 40, 80, 120)]  # Whole, they take 52 blocks.
    engine = make_engine(folder, kernels=kernels, kv_cache_config={"tokens_per_block": 4, "max_tokens": 4 * blocks})
    results, steps = run(engine, prompts)
    assert max(len(step.ids) for step in steps) == 4 and not any(step.stats.preempted for step in steps)
    assert engine.info.num_blocks == blocks and max(step.stats.used_blocks for step in steps) <= blocks
    reference = load_reference(folder)
    for prompt, (_, _, logits) in zip(prompts, results, strict=True):
        assert_close(logits, reference_answer(reference, prompt, COUNT)[2])


def test_forks_drafts_and_split_requests_with_several_groups(tmp_path):
    folder, (prompt,) = save_tiny_model("gemma3_text", tmp_path), some_prompts([30])
    expected = reference_answer(load_reference(folder), prompt, COUNT)[0]
    cache = {"tokens_per_block": 4, "max_tokens": 64}
    assert split_request(folder, prompt, kv_cache_config=cache) == expected
    drafts = {"decoding_type": "DraftTarget", "speculative_model": folder, "max_draft_len": 3}
    engine = make_engine(folder, kv_cache_config=cache, speculative_config=drafts | {"draft_len_schedule": {8: 3}})
    requests = [SequenceRequest(index, prompt, COUNT, index=index, group=0) for index in range(3)]
    assert outputs(engine, requests) == [expected] * 3
