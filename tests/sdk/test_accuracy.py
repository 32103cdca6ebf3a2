"""Real models through a real worker, in float32, against transformers."""

import functools

import pytest
import torch
from transformers import AutoTokenizer

from tailrace import LLM, KvCacheConfig, SamplingParams
from tests.helpers import GPT2, SMOL, CacheCopy
from tests.tiny_models import assert_close, load_reference, reference_answer

pytestmark = pytest.mark.warm_start

COUNT = 16
STORY = (
    "The mill stood where the river narrowed, and its wheel turned day and night. Water came down the race, "
    "fell through the buckets and left by the tailrace, where the miller's children sailed boats of bark. "
)
PROMPTS = [STORY + "One spring", "The capital of France is", "1, 2, 3, 4,", STORY + "Nobody knew why", "Hello"]
ALL_LOGITS = {"max_tokens": COUNT, "ignore_eos": True, "return_generation_logits": True}


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def reference(name):
    model, tokenizer = load_reference(name), AutoTokenizer.from_pretrained(name)

    @functools.cache
    def answer(prompt, **options):
        return reference_answer(model, tokenizer(prompt).input_ids, COUNT, **options)

    answer.tokenizer = tokenizer
    return answer


@pytest.fixture(scope="module")
def llm(name):
    with LLM(name, dtype="float32") as llm:
        yield llm


def check(output, reference):
    tokens, context, generation = reference(output.prompt)
    assert output.prompt_token_ids == reference.tokenizer(output.prompt).input_ids
    assert output.outputs[0].token_ids == tokens
    assert output.outputs[0].text == reference.tokenizer.decode(tokens, skip_special_tokens=True)
    assert_close(output.outputs[0].generation_logits, generation)
    if output.context_logits is not None:
        assert_close(output.context_logits, context)


def test_alone(llm, reference):
    output = llm.generate(PROMPTS[0], SamplingParams(**ALL_LOGITS, return_context_logits=True), cache_salt="alone")
    assert output.context_logits.shape == (len(output.prompt_token_ids), llm.info.vocab_size)
    check(output, reference)


def test_in_a_mixed_batch(llm, reference):
    noise = llm.generate_async("Once", SamplingParams(max_tokens=40, ignore_eos=True, top_p=0.9, n=2), streaming=True)
    next(noise)
    params = [SamplingParams(**ALL_LOGITS, return_context_logits=row % 2 == 0) for row in range(len(PROMPTS))]
    outputs = llm.generate(PROMPTS, params, cache_salt="mixed")
    noise.result()
    for output in outputs:
        check(output, reference)
    batches = [record["inflightBatchingStats"] for record in llm.get_stats()]
    assert any(batch["numContextRequests"] > 1 and batch["numGenRequests"] for batch in batches)


def test_from_a_cached_prefix(llm, reference):
    outputs = [llm.generate(PROMPTS[row], SamplingParams(**ALL_LOGITS), cache_salt="cached") for row in (0, 3, 0)]
    assert [output.cached_tokens for output in outputs] == [0, 32, 32]
    for output in outputs:
        check(output, reference)
    assert llm.generate(PROMPTS[0], SamplingParams(max_tokens=1), cache_salt="another").cached_tokens == 0


def test_all_rows_come_back_for_a_cached_prompt(llm, reference):
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=1))
    output = llm.generate(PROMPTS[0], SamplingParams(**ALL_LOGITS, return_context_logits=True))
    assert len(output.context_logits) == len(output.prompt_token_ids)
    check(output, reference)

    output = llm.generate(PROMPTS[0], SamplingParams(max_tokens=1, prompt_logprobs=2))
    tokens, context, _ = reference(PROMPTS[0])
    following = output.prompt_token_ids[1:] + tokens[:1]
    for entry, token, row in zip(output.outputs[0].prompt_logprobs, following, context.log_softmax(1), strict=True):
        assert set(entry) == {token, *row.topk(2).indices.tolist()}
        assert all(score.logprob == pytest.approx(float(row[each]), abs=1e-3) for each, score in entry.items())


def test_chunked_and_preempted(name, reference):
    cache = KvCacheConfig(max_tokens=80, tokens_per_block=8)
    with LLM(name, dtype="float32", max_num_tokens=13, kv_cache_config=cache) as llm:
        params = [SamplingParams(**ALL_LOGITS, return_context_logits=row < 3) for row in range(len(PROMPTS))]
        for output in llm.generate(PROMPTS, params):
            check(output, reference)
        batches = [record["inflightBatchingStats"] for record in llm.get_stats()]
        assert max(batch["numCtxTokens"] for batch in batches) == 13
        assert sum(batch["numPausedRequests"] for batch in batches)
        assert CacheCopy().apply(llm.get_kv_cache_events()).blocks


def test_logits_and_logprobs_are_the_models_own(llm, reference):
    params = SamplingParams(**ALL_LOGITS, logprobs=3, temperature=1.5, repetition_penalty=1.5, seed=1)
    output = llm.generate(PROMPTS[1], params).outputs[0]
    assert_close(output.generation_logits[0], reference(PROMPTS[1])[2][0])
    rows = output.generation_logits.log_softmax(1)
    for entry, token, row in zip(output.logprobs, output.token_ids, rows, strict=True):
        assert set(entry) == {token, *row.topk(3).indices.tolist()}
        for each, score in entry.items():
            assert (score.logprob, score.rank) == (
                pytest.approx(float(row[each]), abs=1e-4),
                (row > row[each]).sum() + 1,
            )
    total = rows[torch.arange(COUNT), output.token_ids].sum()
    assert output.cumulative_logprob == pytest.approx(float(total), abs=1e-3)


def test_the_repetition_penalty_is_that_of_transformers(llm, reference):
    output = llm.generate(PROMPTS[2], SamplingParams(**ALL_LOGITS, repetition_penalty=1.7))
    assert output.outputs[0].token_ids == reference(PROMPTS[2], repetition_penalty=1.7)[0] != reference(PROMPTS[2])[0]


def test_a_seed_fixes_a_request_in_any_batch(llm):
    params = SamplingParams(max_tokens=COUNT, temperature=1.0, top_p=0.95, seed=7, n=2)
    alone = [output.token_ids for output in llm.generate(PROMPTS[0], params).outputs]
    crowd = llm.generate(PROMPTS, [params, *[SamplingParams(max_tokens=9, top_k=50)] * 4])
    assert [output.token_ids for output in crowd[0].outputs] == alone and alone[0] != alone[1]


def test_chat(llm, name, reference):
    messages = [{"role": "user", "content": "Say hi."}]
    if name == GPT2:
        with pytest.raises(RuntimeError, match="chat template"):
            llm.chat(messages)
        return
    output = llm.chat(messages, SamplingParams(max_tokens=64))
    expected = reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert output.prompt_token_ids == expected
    completion = output.outputs[0]
    assert (completion.finish_reason, completion.stop_reason) == ("stop", None)
    assert completion.token_ids[-1] == reference.tokenizer.eos_token_id and "<|" not in completion.text
    longer = llm.chat(messages, SamplingParams(max_tokens=64, min_tokens=completion.length + 2)).outputs[0]
    assert longer.length >= completion.length + 2
