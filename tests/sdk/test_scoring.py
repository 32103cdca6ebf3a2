"""Logprobs as tensors, 16-bit logits, and scoring from a position on."""

import random
from dataclasses import replace

import pytest
import torch

from tailrace import LLM, RequestError, SamplingParams
from tests.helpers import wait_until
from tests.serving import serving, tiny_flags
from tests.tiny_models import VOCAB, assert_close, load_reference

pytestmark = pytest.mark.warm_start

CONTEXT = 256


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(*tiny_flags(tiny_llama, blocks=256), "--max-num-tokens", 96) as server:
        yield server


@pytest.fixture(scope="module", params=["zmq", "grpc"])
def llm(request, server):
    with LLM.connect(server.address, transport=request.param) as llm:
        yield llm


@pytest.fixture(scope="module")
def logits_of(tiny_llama):
    model = load_reference(tiny_llama)
    return lambda ids: model(torch.tensor([ids])).logits[0].detach()


def fresh(length, pick=random.Random(0)):  # noqa: B008
    return pick.choices(range(3, VOCAB), k=length)


def check(tensors, dicts, logits, tokens, top):
    expected = logits.log_softmax(1)
    own = expected.gather(1, torch.tensor(tokens)[:, None])
    assert tensors.token_ids.tolist() == tokens and tensors.top_token_ids.shape == (len(tokens), top)
    assert_close(tensors.logprobs, own[:, 0])
    assert_close(tensors.top_logprobs, expected.topk(top).values)
    assert_close(tensors.top_logprobs, expected.gather(1, tensors.top_token_ids.long()))
    assert (tensors.ranks - (expected > own).sum(1) - 1).abs().max() <= 1  # Near-ties may swap.
    for row, entry in enumerate(dicts):
        assert list(entry)[:top] == tensors.top_token_ids[row].tolist()
        assert entry[tokens[row]].logprob == tensors.logprobs[row]


@pytest.mark.parametrize("length, top", [(9, 0), (9, 3), (200, 64)])
def test_tensors_and_dicts_for_prompt_and_output(llm, logits_of, length, top):
    prompt, params = fresh(length), SamplingParams(max_tokens=4, n=2, temperature=1, seed=1, ignore_eos=True)
    for output in llm.generate(prompt, replace(params, logprobs=top, prompt_logprobs=top)).outputs:
        ids = prompt + output.token_ids
        logits = logits_of(ids)
        check(output.prompt_logprob_tensors, output.prompt_logprobs, logits[:length], ids[1 : length + 1], top)
        check(output.logprob_tensors, output.logprobs, logits[length - 1 : -1], ids[length:], top)
    plain = llm.generate(prompt, params).outputs[0]
    assert plain.logprob_tensors is plain.prompt_logprob_tensors is None


def test_large_logprobs_use_the_arena_and_give_it_back(echo):
    params = SamplingParams(max_tokens=1, prompt_logprobs=64)
    wait_until(lambda: not echo.get_totals()["logitsBytes"])
    output = echo.generate(list(range(5, 1029)), params).outputs[0]
    if echo.info.transport == "zmq":
        wait_until(lambda: 500_000 < echo.get_totals()["logitsBytes"] < 600_000)
    kept = output.prompt_logprob_tensors
    del output
    wait_until(lambda: not echo.get_totals()["logitsBytes"])
    echo.generate([7] * 1024, params)
    assert kept.top_token_ids[:, 0].tolist() == [*range(6, 1029), 5]
    (aborted := echo.generate_async([7] * 1024, params)).abort()
    assert len(aborted.result().outputs[0].prompt_logprob_tensors.ranks) == 1024 * aborted.outputs[0].length


@pytest.mark.parametrize("dtype", [torch.float16, "bfloat16"])
def test_logits_in_16_bits(llm, dtype):
    prompt, params = fresh(30), SamplingParams(max_tokens=3, return_context_logits=True, return_generation_logits=True)
    wide, narrow = llm.generate(prompt, params), llm.generate(prompt, replace(params, logits_dtype=dtype))
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    torch.testing.assert_close(narrow.context_logits, wide.context_logits.to(dtype))
    torch.testing.assert_close(narrow.outputs[0].generation_logits, wide.outputs[0].generation_logits.to(dtype))


@pytest.mark.parametrize("start", [150, -5])
def test_choices_submitted_together_share_their_prefix(llm, logits_of, start):
    shots = fresh(150)
    prompts = [shots + fresh(5) for _ in range(4)]
    params = SamplingParams(max_tokens=1, prompt_logprobs=2, return_context_logits=True, prompt_logits_start=start)
    results = llm.generate(prompts, params, use_tqdm=False)
    assert sorted(result.cached_tokens for result in results) == [0, 148, 148, 148]
    for prompt, result in zip(prompts, results, strict=True):
        (output,), logits = result.outputs, logits_of(prompt)[150:]
        assert_close(result.context_logits, logits)
        check(output.prompt_logprob_tensors, output.prompt_logprobs, logits, prompt[151:] + output.token_ids, 2)


@pytest.mark.parametrize("start", [0, 101, CONTEXT - 1])
def test_a_cached_prompt_that_fills_the_context_gives_every_row_asked_for(llm, logits_of, start):
    llm.generate(prompt := fresh(CONTEXT))
    result = llm.generate(prompt, SamplingParams(return_context_logits=True, prompt_logits_start=start))
    assert result.cached_tokens == start // 4 * 4
    assert_close(result.context_logits, logits_of(prompt)[start:])


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"prompt_logits_start": 1}, "needs return_context_logits or prompt_logprobs"),
        ({"prompt_logits_start": 3, "prompt_logprobs": 0}, "from -3 to 2"),
        ({"prompt_logits_start": -4, "prompt_logprobs": 0}, "from -3 to 2"),
        ({"logits_dtype": "int8", "return_generation_logits": True}, "logits_dtype must be one of"),
    ],
)
def test_bad_options(llm, options, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate([5, 6, 7], SamplingParams(**options))
