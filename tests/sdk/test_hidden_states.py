"""Hidden states of a real model, against transformers, over both transports."""

import pytest
import torch

from tailrace import LLM, AdditionalModelOutput, DisaggregatedParams, RequestError, SamplingParams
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
