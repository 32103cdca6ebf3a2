"""The torch engine's limits, stats and events, through a worker with a tiny model and a tiny cache."""

import asyncio
import hashlib
import random
from datetime import UTC, datetime

import psutil
import pytest

from tailrace import LLM, KvCacheConfig, RequestError, SamplingParams
from tailrace_rpc.control.methods import FETCH_STATS
from tests.helpers import CacheCopy, idle_stats, scripted_llm
from tests.tiny_models import VOCAB, assert_close

pytestmark = pytest.mark.warm_start

BLOCKS = 24


@pytest.fixture(scope="module")
def large(tiny_llama):
    with LLM(tiny_llama, skip_tokenizer_init=True, enable_iter_req_stats=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def small(tiny_llama):
    cache = KvCacheConfig(max_tokens=4 * BLOCKS, tokens_per_block=4)
    with LLM(tiny_llama, skip_tokenizer_init=True, max_batch_size=8, max_num_tokens=32, kv_cache_config=cache) as llm:
        yield llm


def params(count, **options):
    return SamplingParams(max_tokens=count, ignore_eos=True, **options)


def totals(llm):
    return llm._proxy.channel.call(FETCH_STATS, FETCH_STATS.request(latest=True)).totals


def test_a_tiny_cache_gives_the_same_tokens_and_whole_events(small, large):
    pick = random.Random(0)
    stems = [[pick.randrange(VOCAB) for _ in range(16)] for _ in range(4)]
    prompts = [pick.choice(stems) + [pick.randrange(VOCAB) for _ in range(pick.randrange(20))] for _ in range(40)]
    each = [params(pick.randint(1, 30), **({"temperature": 1.0, "seed": row} if row % 2 else {})) for row in range(40)]
    tight, roomy = ([row.outputs[0].token_ids for row in llm.generate(prompts, each)] for llm in (small, large))
    assert tight == roomy and totals(small).preemptions and not totals(large).preemptions

    events = small.get_kv_cache_events()
    assert [event["event_id"] for event in events] == list(range(len(events)))
    assert events[0]["data"] == {"type": "created", "num_blocks_per_cache_level": [BLOCKS]}
    assert any(event["data"]["type"] == "removed" for event in events)
    assert 0 < len(CacheCopy().apply(events).blocks) <= BLOCKS


def test_a_prompt_longer_than_the_context_or_the_cache(small, large):
    with pytest.raises(RequestError, match="257 tokens; max_seq_len allows 256"):
        large.generate([5] * 257)
    with pytest.raises(RequestError, match=r"97 tokens; the whole KV cache .* allows 96"):
        small.generate([5] * 97)
    with pytest.raises(RequestError, match="needs a tokenizer"):
        large.generate("text")
    with pytest.raises(RequestError, match="no token can be chosen"):
        large.generate([5], SamplingParams(bad_token_ids=list(range(VOCAB))))
    for llm, length, count in [(large, 250, 6), (large, 256, 1), (small, 90, 6), (small, 96, 1)]:
        output = llm.generate([5] * length, params(None)).outputs[0]
        assert (output.length, output.finish_reason) == (count, "length")


def test_after_aborts_all_blocks_are_free_and_memory_is_flat(small):
    pick, worker = random.Random(1), psutil.Process(small.info.pids[0])
    before = totals(small).finished

    def churn(rounds):
        for _ in range(rounds):
            prompts = [[pick.randrange(VOCAB) for _ in range(40)] for _ in range(20)]
            outputs = [small.generate_async(one, params(50, return_generation_logits=True)) for one in prompts]
            for output in outputs:
                output.abort()
            assert all(output.result(60).outputs[0].finish_reason in ("cancelled", "length") for output in outputs)
        return idle_stats(small), worker.memory_info().rss

    _, warm = churn(10)
    stats, later = churn(50)
    assert (stats["kvCacheStats"]["freeNumBlocks"], stats["kvCacheStats"]["usedNumBlocks"]) == (BLOCKS, 0)
    assert later - warm < 8 << 20 and not small._proxy.ledger.requests and not small._proxy.ledger.outputs
    assert sum(totals(small).finished.values()) - sum(before.values()) == 60 * 20


def test_stats_follow_a_request(large):
    large.get_stats(timeout=0)
    before = totals(large)
    outputs = [large.generate(list(range(70)), params(3), cache_salt="stats") for _ in range(2)]
    records = large.get_stats()
    assert large.get_stats(timeout=0.05) == []
    assert [record["iter"] - records[0]["iter"] for record in records] == list(range(6))

    def column(*path):
        return [record[path[0]][path[1]] if path[1:] else record[path[0]] for record in records]

    assert column("inflightBatchingStats", "numCtxTokens") == [70, 0, 0, 6, 0, 0]
    assert column("inflightBatchingStats", "numGenRequests") == [0, 1, 1] * 2
    assert column("numNewActiveRequests") == [1, 0, 0] * 2 and column("numCompletedRequests") == [0, 0, 1] * 2
    assert column("numActiveRequests") == [1, 1, 0] * 2 and column("kvCacheStats", "usedNumBlocks") == [3, 3, 0] * 2
    assert records[-1]["kvCacheStats"]["reusedBlocks"] - records[0]["kvCacheStats"]["reusedBlocks"] == 2
    stages = [(each["id"], each["stage"], each["numGeneratedTokens"]) for (each,) in column("requestStats")[:3]]
    expected = ["GENERATION_IN_PROGRESS", "GENERATION_IN_PROGRESS", "GENERATION_COMPLETE"]
    assert stages == [(outputs[0].request_id, stage, count + 1) for count, stage in enumerate(expected)]
    first = records[0]
    assert first["iterLatencyMS"] > 0 and first["newActiveRequestsQueueLatencyMS"] > 0 and first["cpuMemUsage"] > 1e8
    assert abs((datetime.now(UTC) - datetime.fromisoformat(first["timestamp"])).total_seconds()) < 60

    after = totals(large)
    names = ("prompt_tokens", "cached_tokens", "generated_tokens")
    assert [getattr(after, name) - getattr(before, name) for name in names] == [140, 64, 6]
    assert after.finished["length"] - before.finished["length"] == 2
    assert sum(after.time_to_first_token.counts) - sum(before.time_to_first_token.counts) == 2


def test_events_show_full_blocks_and_the_salts_digest(large):
    large.get_kv_cache_events(timeout=0)
    large.generate(list(range(70)), params(1), cache_salt="pepper")
    ((data,),) = [[event["data"] for event in large.get_kv_cache_events()]]
    assert (data["type"], data["parent_hash"]) == ("stored", None)
    assert data["salt_digest"] == hashlib.sha256(b"pepper").hexdigest()
    assert [token["token_id"] for block in data["blocks"] for token in block["tokens"]] == list(range(64))


def test_async_feeds_wait_for_news_without_blocking_the_loop_and_lose_nothing(large):
    large.get_stats(timeout=0), large.get_kv_cache_events(timeout=0)

    async def collect(feed):
        return [entry async for entry in feed]

    async def main():
        readers = asyncio.gather(anext(large.get_stats_async(20)), collect(large.get_kv_cache_events_async(2)))
        await asyncio.sleep(0.2)
        await large.generate_async([7] * 40, params(5))
        return await readers

    first, events = asyncio.run(main())
    assert [record["iter"] - first["iter"] for record in large.get_stats()] == [1, 2, 3, 4]
    assert [event["data"]["type"] for event in events] == ["stored"]


def test_context_logits_show_only_when_whole_though_another_output_is_ahead(small):
    prompt = list(range(70))
    expected = small.generate(prompt, params(1, return_context_logits=True)).context_logits
    for step in small.generate_async(prompt, params(4, n=2, return_context_logits=True), streaming=True):
        assert (step.context_logits is not None) == bool(step.outputs[0].length) and step.cached_tokens == 0
    assert_close(step.context_logits, expected)


def test_only_output_0_announces_context_logits():
    """Output 1 is a step ahead here, as it can be when it hits the cache."""
    with scripted_llm(pace=0.2, engine="tests.engines:BackwardEngine", max_batch_size=1) as llm:
        step = next(
            llm.generate_async([5, 6], SamplingParams(max_tokens=2, n=2, return_context_logits=True), streaming=True)
        )
        assert [output.length for output in step.outputs] == [0, 1] and step.context_logits is None
        assert step.result().context_logits[:, 0].tolist() == [5, 6]
