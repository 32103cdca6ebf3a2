"""With `deterministic`, a token's logits depend on nothing but its prefix. Also tests hidden states."""

import random

import pytest
import torch

from tailrace import LoadError
from tailrace_executor.engine import AdapterSource, EditableLogits, LogitsRows, Sampling, SequenceRequest
from tailrace_executor.engine.routes.kernels.library import usable_builds
from tests.adapters import save_adapter
from tests.executor.engine.model.test_models import make_engine
from tests.tiny_models import PRECISIONS, VOCAB, assert_close, load_reference, save_tiny_model

# Heads of whole vectors take the decoding kernel, which without the option splits the keys past 256 tokens.
SIZES = {"head_dim": 16, "max_position_embeddings": 512}
OPTIONS = {"float32": {}} | PRECISIONS


def region(tensor):
    return LogitsRows(tensor.numpy().data.cast("B"), 4 * tensor.shape[1])


def finish(engine, count):
    tokens, logprobs, steps = {}, {}, []
    while sum(len(step.finished) for step in steps) < count:
        steps.append(step := engine.step())
        assert not step.failed
        for number, token in zip(step.ids, step.tokens, strict=True):
            tokens.setdefault(number, []).append(token)
        for number, rows in (*step.prompt_logprobs.items(), *step.logprobs.items()):
            logprobs[number] = logprobs.get(number, b"") + rows.tobytes()
    return tokens, logprobs, steps


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def decoded_and_prefilled(folder, options, seed, threads, adapter=None):
    """Pairs of logits and logprobs: as decoded in a busy engine, and as prefilled alone. Also the busy steps."""
    pick = random.Random(seed)
    shared = [pick.randrange(3, 12) for _ in range(290)]
    prompts = [[*shared[: pick.randrange(1, 60)], pick.randrange(VOCAB)] for _ in range(4)] + [shared[:245], shared]
    drafts = {"decoding_type": "NGram", "draft_len_schedule": {8: 3}}
    cache = {"tokens_per_block": pick.choice([4, 16]), "max_tokens": 336}
    busy = make_engine(
        folder, max_num_tokens=pick.randrange(7, 90), kv_cache_config=cache, speculative_config=drafts, **options
    )
    adapters = [adapter, None] * 3
    decoded = [torch.zeros(40, VOCAB) for _ in prompts]
    for number, prompt in enumerate(prompts):
        sampling = Sampling(temperature=1.0, seed=number)
        wanted = {"logprobs": 2, "generation_logits": region(decoded[number]), "adapter": adapters[number]}
        busy.add(SequenceRequest(number, prompt, 40, sampling=sampling, **wanted))
    threads(pick.randrange(2, 4))
    tokens, logprobs, steps = finish(busy, len(prompts))
    threads(1)
    alone, pairs = make_engine(folder, **options), []
    for number, prompt in enumerate(prompts):
        prefilled, start = torch.zeros(41, VOCAB), len(prompt) - 1
        alone.reset_prefix_cache()
        scores = {"context_logits": region(prefilled), "prompt_logprobs": 2, "prompt_logits_start": start}
        alone.add(SequenceRequest(0, prompt + tokens[number], 1, adapter=adapters[number], **scores))
        again = finish(alone, 1)[1][0][: len(logprobs[number])]
        pairs.append(torch.equal(decoded[number], prefilled[:40]) and again == logprobs[number])
    return pairs, steps


@pytest.mark.parametrize("precision", OPTIONS)
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gpt_oss"])
def test_logits_and_logprobs_are_the_same_however_a_token_was_computed(family, precision, threads, tmp_path):
    folder, options = save_tiny_model(family, tmp_path, **SIZES), OPTIONS[precision] | {"deterministic": True}
    are_equal, steps = decoded_and_prefilled(folder, options, f"{family} {precision}", threads)
    assert all(are_equal)
    assert any(step.stats.draft_tokens for step in steps) and any(any(step.prefilled.values()) for step in steps)
    assert family in ("mistral", "gpt_oss") or any(step.stats.preempted for step in steps)


@pytest.mark.parametrize("build", usable_builds())
@pytest.mark.parametrize(("precision", "head_dim"), [("bfloat16", 16), ("int8", 6)])
def test_that_holds_on_every_build_and_with_an_adapter(build, precision, head_dim, threads, tmp_path):
    folder = save_tiny_model("llama", tmp_path / "model", **SIZES | {"head_dim": head_dim})
    adapter = AdapterSource("a", save_adapter(folder, tmp_path / "adapter"))
    options = OPTIONS[precision] | {"deterministic": True, "kernels": build}
    assert all(decoded_and_prefilled(folder, options, build, threads, adapter)[0])


def test_without_the_option_they_differ(threads, tmp_path):
    assert not any(decoded_and_prefilled(save_tiny_model("llama", tmp_path, **SIZES), {}, 0, threads)[0])


@pytest.mark.parametrize(("family", "kernels"), [("gpt2", "auto"), ("llama", "torch")])
def test_a_route_that_cannot_keep_the_promise_is_refused(family, kernels, tmp_path):
    with pytest.raises(LoadError, match=r"deterministic=True needs the fused route.*runs on the stock route"):
        make_engine(save_tiny_model(family, tmp_path), kernels=kernels, deterministic=True)


@pytest.mark.usefixtures("quick_triton")
@pytest.mark.parametrize(("family", "kernels"), [("llama", "auto"), ("llama", "triton"), ("gpt2", "auto")])
def test_hidden_states_are_transformers_through_chunks_forks_drafts_and_edits(family, kernels, tmp_path):
    folder, prompt = save_tiny_model(family, tmp_path), [5, 6, 7] * 7
    drafts = {"decoding_type": "DraftTarget", "speculative_model": folder, "draft_len_schedule": {8: 3}}
    engine = make_engine(folder, kernels=kernels, max_num_tokens=13, speculative_config=drafts)
    context, outputs = torch.zeros(len(prompt) - 2, 32), [torch.zeros(12, 32) for _ in range(3)]
    editable = EditableLogits(memoryview(bytearray(4 * VOCAB)))
    engine.add(SequenceRequest(9, [8, 9], 30))
    for index, hidden in enumerate(outputs):
        options = {"generation_hidden_states": region(hidden), "prompt_logits_start": 2}
        options |= {"editable_logits": editable} if index == 2 else {"group": 0, "index": index}
        engine.add(
            SequenceRequest(index, prompt, 12, context_hidden_states=None if index else region(context), **options)
        )
    step = engine.step
    engine.step = lambda: (setattr(editable, "is_edited", True), step())[1]
    tokens, _, steps = finish(engine, 4)
    assert any(each.stats.accepted_tokens for each in steps)
    reference = load_reference(folder).requires_grad_(False)
    expected = reference(torch.tensor([prompt + tokens[0]]), output_hidden_states=True).hidden_states[-1][0]
    assert_close(context, expected[2 : len(prompt)])
    for hidden in outputs:
        assert_close(hidden, expected[len(prompt) - 1 : -1])
