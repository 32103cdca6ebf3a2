"""Tiny random models with recurrent layers, on the torch engine in this process."""

import pytest
import torch

from tailrace import LoadError
from tailrace_executor.engine import AdapterSource, BeamOptions, SequenceRequest
from tailrace_executor.engine.model import cache_layout, sizing
from tests.adapters import load_adapted, save_adapter
from tests.executor.engine.images.test_image_prompts import SOME_ROUTES
from tests.executor.engine.model.test_models import COUNT, make_engine, run, some_prompts
from tests.tiny_models import (
    HYBRIDS,
    PRECISIONS,
    assert_close,
    load_reference,
    load_rounded,
    reference_answer,
    reference_beams,
    save_tiny_model,
)

SMALL_BLOCKS = {"tokens_per_block": 4}


@pytest.fixture
def short_blocks(monkeypatch):
    """Blocks keep the size that is asked for, so that sequences cross many."""
    monkeypatch.setattr(cache_layout, "_STATE_PER_KV", 100)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_tiny_model(family, tmp_path_factory.mktemp(family)) for family in HYBRIDS}


@pytest.fixture(scope="module", params=HYBRIDS)
def solved(request, models):
    folder, prompts = models[request.param], some_prompts([32, 1, 14, 17, 5])
    reference = load_reference(folder)
    return folder, prompts, [reference_answer(reference, prompt, COUNT) for prompt in prompts]


def outputs(engine, requests):
    """The tokens of each, by id."""
    tokens, finished = {request.id: [] for request in requests}, 0
    for request in requests:
        engine.add(request)
    while finished < len(requests):
        step = engine.step()
        assert not step.failed
        finished += len(step.finished)
        for number, token in zip(step.ids, step.tokens, strict=True):
            tokens[number].append(token)
    return list(tokens.values())


@pytest.mark.usefixtures("quick_triton", "short_blocks")
@pytest.mark.parametrize(("device", "kernels"), SOME_ROUTES)
def test_a_hybrid_gives_transformers_answers_chunked_cached_and_preempted(solved, device, kernels):
    folder, prompts, answers = solved
    cache = SMALL_BLOCKS | {"max_tokens": 72}
    engine = make_engine(folder, device, kernels=kernels, max_num_tokens=11, kv_cache_config=cache)
    assert engine.info.kernels == kernels
    for states in engine._runner.cache.histories + engine._runner.cache.matrices:
        states.fill_(torch.nan)  # Unwritten memory may hold anything.
    results, steps = run(engine, prompts, context={0, 1, 3})

    for number, (expected, (tokens, context, generation)) in enumerate(zip(answers, results, strict=True)):
        assert_close(generation, expected[2])
        assert tokens == expected[0]
        if number in (0, 1, 3):
            assert_close(context, expected[1])
    assert sum(step.stats.preempted for step in steps) and any(step.prefilled.get(2) for step in steps)
    assert steps[-1].stats.used_blocks == 0


@pytest.mark.parametrize("kernels", ["torch", "auto"])
@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_a_prompt_of_many_pieces_in_one_block_beside_many_decodes(models, family, kernels):
    prompts = some_prompts([200, *range(1, 19)])
    engine = make_engine(models[family], kernels=kernels, kv_cache_config={"tokens_per_block": 128})
    results, _ = run(engine, prompts, context={0})
    reference = load_reference(models[family])
    for number in (0, 18):
        assert_close(results[number][2], reference_answer(reference, prompts[number], COUNT)[2])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_a_lower_precision_agrees_with_equally_rounded_weights(family, precision, tmp_path, caplog):
    folder, (prompt,) = save_tiny_model(family, tmp_path, num_local_experts=0), some_prompts([30])
    engine = make_engine(folder, **PRECISIONS[precision])
    ((_, context, _),), _ = run(engine, [prompt], context={0})
    expected = reference_answer(load_rounded(folder, precision), prompt, 1)[1]
    assert engine.info.kernels != "torch" and "tailrace" not in caplog.text
    assert 0 < (context - expected).std() < 0.08 * expected.std()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_hybrid_with_experts_passes_the_probe_at_a_lower_precision(models, precision, caplog):
    assert make_engine(models["qwen3_next"], **PRECISIONS[precision]).info.kernels != "torch" and not caplog.text


def test_every_block_that_events_list_can_be_hit(models):
    folder, (prompt,) = models["qwen3_5_text"], some_prompts([45])
    engine, reference = make_engine(folder, kv_cache_config=SMALL_BLOCKS), load_reference(folder)
    _, steps = run(engine, [prompt])
    blocks = [block for step in steps for event in step.kv_events for block in event.stored.blocks]
    assert len(blocks) == (len(prompt) + COUNT - 1) // engine.info.tokens_per_block > 2
    prefix = []
    for block in blocks:  # The later ones were filled by decoding.
        prefix += block.token_ids
        ((_, _, logits),), steps = run(engine, [[*prefix, 3]])
        assert steps[0].prefilled == {0: len(prefix)}
        assert_close(logits[:2], reference_answer(reference, [*prefix, 3], 2)[2])


@pytest.mark.usefixtures("short_blocks")
def test_forks_and_beams_copy_the_state(solved):
    folder, prompts, answers = solved
    engine, prompt = make_engine(folder, kv_cache_config=SMALL_BLOCKS), prompts[2]

    def requests(**options):
        return [SequenceRequest(index, prompt, COUNT, index=index, group=0, **options) for index in range(3)]

    assert outputs(engine, requests()) == [answers[2][0]] * 3
    beams = reference_beams(load_reference(folder), prompt, COUNT, 3, [], pad_token_id=1, num_return_sequences=3)
    assert outputs(engine, requests(beam_search=BeamOptions(3))) == beams


def test_an_adapter_changes_a_recurrent_layers_projections(models, tmp_path):
    folder, (prompt,) = models["qwen3_5_text"], some_prompts([9])
    adapter = save_adapter(folder, tmp_path, target_modules=["in_proj_qkv", "in_proj_a", "out_proj"], scale=0.5)
    requests = [
        SequenceRequest(0, prompt, COUNT, adapter=AdapterSource("a", adapter)),
        SequenceRequest(1, prompt, COUNT),
    ]
    expected = [reference_answer(load_adapted(folder, each), prompt, COUNT)[0] for each in (adapter, None)]
    assert outputs(make_engine(folder, enable_lora=True), requests) == expected and expected[0] != expected[1]


def split_request(folder, prompt, **options):
    """The tokens that a generation engine gives, from the blocks of a context engine."""
    context, generation = (make_engine(folder, **options) for _ in range(2))
    ((first,),) = outputs(context, [SequenceRequest(0, prompt, 1, keep_blocks=True)])
    run(generation, [[*prompt[:9], 3]])  # So it has the start of the prompt already.
    generation.add(SequenceRequest(0, prompt, COUNT, first_token=first))
    start = generation.step().wanted[0]
    data = memoryview(bytearray(context.export_size(len(prompt) - start)))
    context.export_blocks(0, start, data)
    generation.import_blocks(0, data)
    assert start == 8
    return [token for _ in range(COUNT) for token in generation.step().tokens]


@pytest.mark.usefixtures("short_blocks")
def test_the_state_travels_in_a_split_request(solved):
    folder, prompts, answers = solved
    assert split_request(folder, prompts[3], kv_cache_config=SMALL_BLOCKS, max_num_tokens=5) == answers[3][0]


def test_the_state_counts_in_the_memory_budget_and_lengthens_the_blocks(tmp_path, monkeypatch):
    folder = save_tiny_model("qwen3_5_text", tmp_path, linear_key_head_dim=16, linear_value_head_dim=16)
    monkeypatch.setattr(sizing, "available_memory", lambda: 4 << 20)
    engine = make_engine(folder)
    cache = engine._runner.cache
    size = sum(each.nbytes for each in cache.keys + cache.values + cache.histories + cache.matrices)
    assert 0.95 * (1 << 20) < size <= 1 << 20 and engine.info.tokens_per_block == 64


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculative_config": {"decoding_type": "NGram", "max_draft_len": 2}}, "speculative_config cannot be used"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size must be 1"),
    ],
)
def test_what_a_hybrid_cannot_combine_with_is_refused_by_name(models, options, cause):
    with pytest.raises(LoadError, match=f"{cause}.*recurrent layers"):
        make_engine(models["lfm2"], **options)


def test_a_hybrid_cannot_draft(models, tiny_llama):
    drafts = {"decoding_type": "DraftTarget", "speculative_model": models["lfm2"], "max_draft_len": 2}
    with pytest.raises(LoadError, match=r"speculative_model cannot be.*recurrent layers"):
        make_engine(tiny_llama, speculative_config=drafts)


def test_a_model_with_no_attention_is_refused(tmp_path):
    with pytest.raises(LoadError, match="all of its layers are recurrent"):
        make_engine(save_tiny_model("lfm2", tmp_path, layer_types=["conv", "conv"]))
