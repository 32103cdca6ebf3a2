"""Hidden states: a real model's against transformers, and then their way to the caller, from a scripted engine."""

import copy
import gc
import json
import pickle
import threading

import pytest
import torch

from tailrace import LLM, AdditionalModelOutput, DisaggregatedParams, RequestError, SamplingParams
from tests.engines import HIDDEN_SIZE
from tests.helpers import ECHO, arenas, scripted_llm
from tests.serving import serving, tiny_flags
from tests.tiny_models import assert_close, load_reference

pytestmark = pytest.mark.warm_start

PROMPT = list(range(5, 26))
WITH_PROMPT = {"additional_model_outputs": ["hidden_states"]}
OUTPUT_ONLY = {"additional_model_outputs": [AdditionalModelOutput("hidden_states", gather_context=False)]}


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(*tiny_flags(tiny_llama, blocks=64), "--max-num-tokens", 8) as server:
        yield server


@pytest.fixture(scope="module", params=["zmq", "grpc"])
def llm(request, server):
    with LLM.connect(server.address, transport=request.param) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return load_reference(tiny_llama).requires_grad_(False)


def hidden_of(output):
    context = output.additional_context_outputs
    return context and context["hidden_states"], output.additional_generation_outputs["hidden_states"]


def expected_of(reference, output):
    rows = reference(torch.tensor([PROMPT + output.token_ids]), output_hidden_states=True).hidden_states[-1][0]
    return rows[: len(PROMPT)], rows[len(PROMPT) - 1 : -1]


@pytest.mark.parametrize("options", [{}, {"n": 3}, {"n": 2, "best_of": 4}], ids=["one", "n", "best_of"])
def test_they_are_transformers_last_hidden_state_and_rebuild_the_logits(llm, reference, options):
    logits = {"return_context_logits": True, "return_generation_logits": True}
    params = SamplingParams(max_tokens=6, temperature=1, seed=1, ignore_eos=True, **logits, **WITH_PROMPT, **options)
    result = llm.generate(PROMPT, params)
    assert len({tuple(output.token_ids) for output in result.outputs}) == params.n
    for output in result.outputs:
        hidden, logits = hidden_of(output), (result.context_logits, output.generation_logits)
        for ours, theirs, our_logits in zip(hidden, expected_of(reference, output), logits, strict=True):
            assert_close(ours, theirs)
            assert_close(ours @ reference.lm_head.weight.T, our_logits)
    assert llm.info.hidden_size == reference.config.hidden_size


def test_only_the_prompts_rows_that_are_asked_for_are_kept_from_the_prefix_cache(llm, reference):
    llm.generate(PROMPT)
    for options, cached in [(WITH_PROMPT, 0), (WITH_PROMPT | {"prompt_logits_start": 9}, 8), (OUTPUT_ONLY, 20)]:
        result = llm.generate(PROMPT, SamplingParams(max_tokens=3, ignore_eos=True, **options))
        (context, generated), expected = hidden_of(result.outputs[0]), expected_of(reference, result.outputs[0])
        assert result.cached_tokens == cached and result.context_logits is result.outputs[0].generation_logits is None
        assert_close(generated, expected[1])
        if options is OUTPUT_ONLY:
            assert context is None
        else:
            assert_close(context, expected[0][options.get("prompt_logits_start", 0) :])


def test_they_come_in_the_logits_dtype(llm, reference):
    output = llm.generate(PROMPT, SamplingParams(max_tokens=3, logits_dtype="bfloat16", **WITH_PROMPT)).outputs[0]
    for ours, theirs in zip(hidden_of(output), expected_of(reference, output), strict=True):
        torch.testing.assert_close(ours, theirs.bfloat16())


def test_what_cannot_work_is_refused_by_name(llm):
    for options, cause in [
        ({"additional_model_outputs": ["attention"]}, "takes only 'hidden_states', not 'attention'"),
        ({"additional_model_outputs": [7]}, "takes names and AdditionalModelOutputs, not 7"),
        ({"additional_model_outputs": [AdditionalModelOutput("hidden_states", "no")]}, "cannot have .*'no'"),
        (OUTPUT_ONLY | {"use_beam_search": True, "n": 2}, "use_beam_search does not combine with additional_model_"),
        (OUTPUT_ONLY | {"prompt_logits_start": 1}, "prompt_logits_start needs .* the prompt's hidden states"),
    ]:
        with pytest.raises(RequestError, match=cause):
            llm.generate(PROMPT, SamplingParams(**options))
    with pytest.raises(RequestError, match="additional_model_outputs does not combine with disaggregated_params"):
        llm.generate(PROMPT, SamplingParams(**WITH_PROMPT), disaggregated_params=DisaggregatedParams("context_only"))


def test_across_an_update_each_row_is_from_the_weights_that_its_version_names(server, reference):
    trained = copy.deepcopy(reference)
    for parameter in trained.parameters():
        parameter.mul_(1.2)
    is_updated = threading.Event()

    def go_slowly_until_the_update(*_):
        is_updated.wait(0.2)

    params = SamplingParams(max_tokens=100, ignore_eos=True, logits_processor=go_slowly_until_the_update, **OUTPUT_ONLY)
    with LLM.connect(server.address) as llm:
        result = next(llm.generate_async(PROMPT, params, streaming=True))
        try:
            llm.update_weights(trained.state_dict(), mode="keep", weight_version=5)
            is_updated.set()
            (output,) = result.result(60).outputs
        finally:
            llm.update_weights(reference.state_dict(), mode="abort", weight_version=0)
    assert output.weight_versions[0] == 0 and output.weight_versions[-1] == result.weight_version == 5
    expected = {0: expected_of(reference, output)[1], 5: expected_of(trained, output)[1]}
    for index, (row, version) in enumerate(zip(hidden_of(output)[1], output.weight_versions, strict=True)):
        assert_close(row, expected[version][index])


def tokens_of(rows):
    """The scripted engine fills a row with minus its token."""
    assert rows.shape[1] == HIDDEN_SIZE and (rows == rows[:, :1]).all()
    return (-rows[:, 0]).int().tolist()


def test_each_step_of_a_stream_has_a_row_for_each_token_up_to_a_stop_string(echo):
    params = SamplingParams(max_tokens=500, stop=" five", **WITH_PROMPT)
    for step in echo.generate_async("one two three four five six", params, streaming=True):
        context, generated = hidden_of(step.outputs[0])
        assert tokens_of(generated) == step.outputs[0].token_ids and tokens_of(context) == step.prompt_token_ids
    assert step.outputs[0].stop_reason == " five" and generated.untyped_storage().nbytes() == 5 * 4 * HIDDEN_SIZE


def test_an_aborted_request_keeps_the_rows_of_its_tokens_and_a_long_prompt_arrives_whole(echo):
    prompt = list(range(100, 1300))  # Its rows take several of gRPC's messages.
    result = echo.generate_async(prompt, SamplingParams(max_tokens=9000, **WITH_PROMPT), streaming=True)
    next(result).abort()
    (output,) = result.result(20).outputs
    assert output.finish_reason == "cancelled"
    assert [tokens_of(rows) for rows in hidden_of(output)] == [prompt, output.token_ids]


def test_they_are_none_unless_asked_for_and_empty_in_a_refused_request(echo):
    plain = echo.generate([5, 6], SamplingParams(max_tokens=1, return_generation_logits=True)).outputs[0]
    assert plain.additional_context_outputs is plain.additional_generation_outputs is None
    refused = echo.generate_async([], SamplingParams(**WITH_PROMPT))
    with pytest.raises(RequestError):
        refused.result(20)
    context, generated = hidden_of(refused.outputs[0])
    assert context is None and generated.shape == (0, HIDDEN_SIZE)


def test_a_copy_has_its_own_rows_and_the_prompts_only_once(echo):
    result = echo.generate(PROMPT, SamplingParams(max_tokens=2, n=3, temperature=1, **WITH_PROMPT))
    stored = pickle.dumps(result)
    copies = [pickle.loads(stored).outputs[2], copy.deepcopy(result).outputs[2], copy.deepcopy(result.outputs[2])]
    data = json.loads(json.dumps(result.to_dict(logits=True)))["outputs"][2]
    assert [
        tokens_of(torch.tensor(data[f"additional_{half}_outputs"]["hidden_states"]))
        for half in ("context", "generation")
    ] == [PROMPT, PROMPT[:2]]
    for rows in hidden_of(result.outputs[2]):
        rows.zero_()
    for output in copies:
        assert [tokens_of(rows) for rows in hidden_of(output)] == [PROMPT, PROMPT[:2]]
    assert len(stored) < 2 * len(PROMPT) * 4 * HIDDEN_SIZE


def test_they_are_views_of_the_arena_within_its_budget_and_give_their_memory_back():
    row, before = 4 * HIDDEN_SIZE, set(arenas())
    params = SamplingParams(max_tokens=38, stop_token_ids=[6], **WITH_PROMPT)
    gc.disable()
    try:
        with scripted_llm(engine=ECHO, max_logits_bytes=40 * row) as llm:
            with pytest.raises(RequestError, match=r"the request's hidden states may take .*; max_logits_bytes is"):
                llm.generate([5, 6, 7], params)
            addresses = {hidden_of(llm.generate([5, 6], params).outputs[0])[1].data_ptr() for _ in range(30)}
            assert len(addresses) <= 6
            kept = [hidden_of(each.outputs[0]) for each in llm.generate([[n, 6] for n in range(10, 20)], params)]
    finally:
        gc.enable()
    assert [tokens_of(rows) for pair in kept for rows in pair] == [[n, 6] for n in range(10, 20) for _ in range(2)]
    assert [size for inode, size in arenas().items() if inode not in before] == [10 * 4 * row]
    del kept
    assert set(arenas()) <= before
