"""The torch engine, in this process, on tiny random models that take images."""

import dataclasses

import pytest

from tailrace_executor.engine import BeamOptions, Capability, SequenceRequest
from tailrace_executor.engine.images import encoder, features
from tailrace_executor.engine.model.towers import pieces
from tailrace_executor.engine.model.towers.families import VisionTower
from tailrace_executor.engine.routes.kernels.library import usable_builds
from tailrace_rpc.errors import RequestError
from tests.executor.engine.model.test_models import COUNT, ROUTES, make_engine, run
from tests.tiny_models import PRECISIONS, assert_close, reference_answer, reference_beams
from tests.tiny_vision_models import (
    FAMILIES,
    IMAGE,
    image_prompt,
    load_vision_reference,
    reference_inputs,
    save_tiny_vision_model,
)

# The attention kernel's own tests cover the builds between these.
SOME_ROUTES = [route for route in ROUTES if route[1] not in usable_builds()[1:-1]]
SMALL_BLOCKS = {"tokens_per_block": 4}
TEXT = [9, 8, 7, 30, 31, 32, 33]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_tiny_vision_model(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


@pytest.fixture(scope="module", params=FAMILIES)
def solved(request, models):
    family, reference = request.param, load_vision_reference(models[request.param])
    parts = [(TEXT, 1, [40, 41], 2, [42]), ([5, 6],), (TEXT, 1, [50, 51, 52]), (TEXT, 3, [50, 51, 52]), ([5], 4)]
    prompts, images = zip(*(image_prompt(family, *each) for each in parts), strict=True)
    answers = [
        reference_answer(reference, prompt, COUNT, reference_inputs(family, prompt, own))
        for prompt, own in zip(prompts, images, strict=True)
    ]
    return family, prompts, images, answers


@pytest.fixture
def encodings(monkeypatch):
    """Grows by one for each image that is encoded."""
    started, real = [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda self, inputs: started.append(1) or real(self, inputs))
    return started


def answer(engine, prompt, images, **options):
    """The tokens, and how many of the prompt's came from the cache."""
    engine.add(SequenceRequest(0, prompt, COUNT, images=images, **options))
    steps = [engine.step()]
    while not steps[-1].finished:
        assert not steps[-1].failed and not steps[-1].blocked
        steps.append(engine.step())
    cached = next(step.prefilled[0] for step in steps if step.prefilled)
    return [token for step in steps for token in step.tokens], cached


@pytest.mark.usefixtures("quick_triton")
@pytest.mark.parametrize(("device", "kernels"), SOME_ROUTES)
def test_a_family_gives_transformers_answers_chunked_cached_and_preempted(models, solved, device, kernels):
    family, prompts, images, answers = solved
    cache = SMALL_BLOCKS | {"max_tokens": 84}
    engine = make_engine(models[family], device, kernels=kernels, max_num_tokens=11, kv_cache_config=cache)
    assert Capability.IMAGES in engine.info.capabilities and engine.info.image_token_id == IMAGE
    assert engine.info.fused == (family not in ("gemma3", "qwen3_5") and kernels != "torch")
    results, steps = run(engine, prompts, context={0, 1, 4}, images=images)

    for number, (expected, (tokens, context, generation)) in enumerate(zip(answers, results, strict=True)):
        assert_close(generation, expected[2])
        assert tokens == expected[0]
        if number in (0, 1, 4):
            assert_close(context, expected[1])
    assert sum(step.stats.preempted for step in steps) and steps[-1].stats.used_blocks == 0
    assert (answers[2][2] - answers[3][2]).abs().max() > 0.1  # They differ only in the image, so that matters.


def test_a_prefix_may_end_within_an_image(models, solved):
    family, prompts, images, answers = solved
    engine = make_engine(models[family], kv_cache_config=SMALL_BLOCKS)
    answer(engine, prompts[4], images[4])
    tokens, cached = answer(engine, prompts[4], images[4])
    assert tokens == answers[4][0] and images[4][0].positions[0] < cached <= images[4][0].positions[-1]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_lower_precision_stays_near_float32(models, family, precision):
    prompt, images = image_prompt(family, TEXT, 1, TEXT)
    engine = make_engine(models[family], **PRECISIONS[precision])
    ((_, context, _),), _ = run(engine, [prompt], context={0}, images=[images])
    reference = load_vision_reference(models[family])
    exact = reference_answer(reference, prompt, 1, reference_inputs(family, prompt, images))[1]
    blind = reference_answer(reference, prompt, 1)[1]
    limit = 0.5 if precision == "int4" else 0.1
    assert engine.info.kernels != "torch" and (context - exact).std() < limit * (blind - exact).std()


def test_only_the_same_image_hits_the_cache_and_events_name_it(models, encodings, monkeypatch):
    monkeypatch.setattr(features, "_SPARE_BYTES", 0)  # So it is the prefix cache that spares the encoder.
    engine = make_engine(models["llava"], kv_cache_config=SMALL_BLOCKS)
    prompt, images = image_prompt("llava", TEXT, 1, TEXT)
    _, steps = run(engine, [prompt], images=[images])
    blocks = [block for step in steps for event in step.kv_events for block in event.stored.blocks]
    named = [[images[0].digest.hex()] if IMAGE in prompt[start : start + 4] else [] for start in range(0, 32, 4)]
    assert [list(block.image_digests) for block in blocks[:8]] == named and len(encodings) == 1

    assert answer(engine, *image_prompt("llava", TEXT, 1, [*TEXT[:4], 60, 61]))[1] == 28 and len(encodings) == 1
    assert answer(engine, *image_prompt("llava", TEXT, 2, TEXT))[1] == 8 and len(encodings) == 2
    assert answer(engine, prompt, ())[1] == 8  # The same tokens, typed as text.


def test_an_image_after_other_text_is_encoded_once_for_each_salt(models, encodings):
    engine = make_engine(models["llava"])
    for text, salt, count in [([5], "", 1), ([6], "", 1), ([6], "tenant", 2)]:
        answer(engine, *image_prompt("llava", text, 1), cache_salt=salt)
        assert len(encodings) == count
    engine.reset_prefix_cache()
    answer(engine, *image_prompt("llava", [5], 1))
    assert len(encodings) == 3


def test_other_sequences_get_tokens_while_an_image_is_encoded(models, monkeypatch):
    monkeypatch.setattr(encoder, "_SLICE_SECONDS", 0)  # One layer in each step.
    engine, (prompt, images) = make_engine(models["idefics3"]), image_prompt("idefics3", TEXT, 1)
    results, steps = run(engine, [prompt, TEXT], images=[images, ()])
    assert [step.ids for step in steps[:COUNT]] == [[1]] * COUNT and not any(step.blocked for step in steps)
    inputs = reference_inputs("idefics3", prompt, images)
    assert results[0][0] == reference_answer(load_vision_reference(models["idefics3"]), prompt, COUNT, inputs)[0]


def test_a_large_layer_is_run_in_pieces_with_steps_between_them(models, solved, monkeypatch):
    family, prompts, images, answers = solved
    monkeypatch.setattr(encoder, "_SLICE_SECONDS", 0)
    whole = run(make_engine(models[family]), prompts[:1], images=images)[1]
    monkeypatch.setattr(pieces, "_PRODUCTS_PER_THREAD", 0)  # One row in each piece.
    queries, attend = set(), pieces.sdpa_attention_forward
    monkeypatch.setattr(pieces, "sdpa_attention_forward", lambda *x, **y: queries.add(x[1].shape[2]) or attend(*x, **y))
    results, steps = run(make_engine(models[family]), prompts[:1], images=images)
    assert queries == {1} and len(steps) > 4 * len(whole)
    assert_close(results[0][2], answers[0][2])


def test_clients_take_turns_with_an_image_each(models, encodings):
    engine = make_engine(models["llava"])
    for client, parts in enumerate([(TEXT, 1, 2, 3, 4, 5), (TEXT, 6)]):
        prompt, images = image_prompt("llava", *parts)
        engine.add(SequenceRequest(client, prompt, 1, images=images, client=client))
        engine.step()
    while not (step := engine.step()).ids:
        pass
    assert step.ids == [1] and len(encodings) <= 3


def test_an_abort_stops_the_encoder(models, monkeypatch):
    engine, (prompt, images) = make_engine(models["idefics3"]), image_prompt("idefics3", TEXT, 1)
    expected, _ = answer(make_engine(models["idefics3"]), prompt, images)
    monkeypatch.setattr(encoder, "_SLICE_SECONDS", 0)
    engine.add(SequenceRequest(7, prompt, COUNT, images=images))
    assert not any(engine.step().blocked for _ in range(5))
    engine.abort(7)
    engine.step()
    assert engine.step().blocked and answer(engine, prompt, images)[0] == expected


def test_an_image_that_does_not_fit_the_model_fails_alone(models):
    engine, (prompt, (image,)) = make_engine(models["llava"]), image_prompt("llava", TEXT, 1)
    too_few_tokens = dataclasses.replace(image, positions=image.positions[1:])
    too_small = dataclasses.replace(image, digest=b"2", inputs={"pixel_values": image.inputs["pixel_values"][..., :8]})
    _, (good,) = image_prompt("llava", TEXT, 3)
    results, steps = run(engine, [prompt] * 3, images=[(too_few_tokens,), (too_small,), (good,)])
    failed = {number: error for step in steps for number, error in step.failed.items()}
    assert failed.keys() == {0, 1} and len(results[2][0]) == COUNT
    assert isinstance(failed[0], RequestError) and "15 tokens, and the vision tower 16" in str(failed[0])


def test_tokens_that_do_not_match_an_images_grid_are_refused(models):
    engine, (prompt, (image,)) = make_engine(models["qwen3_vl"]), image_prompt("qwen3_vl", TEXT, 1)
    with pytest.raises(RequestError, match="image tokens do not match"):
        engine.add(SequenceRequest(0, prompt, 1, images=(dataclasses.replace(image, positions=image.positions[1:]),)))
    assert engine.step().blocked


def test_drafts_forks_and_beams_go_on_from_an_images_positions(models):
    folder, (prompt, images) = models["qwen3_vl"], image_prompt("qwen3_vl", TEXT, 1, TEXT)
    reference, inputs = load_vision_reference(folder), reference_inputs("qwen3_vl", prompt, images)
    drafts = {"decoding_type": "NGram", "max_draft_len": 3}
    engine = make_engine(folder, speculative_config=drafts | {"draft_len_schedule": {8: 3}})

    def outputs(**options):
        tokens, finished, drafted = [[], []], 0, 0
        for index in range(2):
            engine.add(SequenceRequest(index, prompt, COUNT, images=images, index=index, group=0, **options))
        while finished < 2:
            step = engine.step()
            finished, drafted = finished + len(step.finished), drafted + step.stats.draft_tokens
            for index, token in zip(step.ids, step.tokens, strict=True):
                tokens[index].append(token)
        return tokens, drafted

    tokens, drafted = outputs()
    assert tokens == [reference_answer(reference, prompt, COUNT, inputs)[0]] * 2 and drafted
    beams = reference_beams(reference, prompt, COUNT, 2, [], pad_token_id=1, num_return_sequences=2, **inputs)
    assert outputs(beam_search=BeamOptions(2))[0] == beams


def test_a_model_with_no_vision_tower_declares_no_images(tiny_llama):
    assert Capability.IMAGES not in make_engine(tiny_llama).info.capabilities
