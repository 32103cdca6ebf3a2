"""The torch engine, in this process, on tiny random models of each family."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from tailrace.v1.control_pb2 import WorkerConfig
from transformers import AutoTokenizer
from transformers.models.llama import modeling_llama

from tailrace import LoadError
from tailrace_executor.engine import EngineContext, LogitsRows, SequenceRequest
from tailrace_executor.engine.routes.kernels import library
from tailrace_executor.engine.routes.kernels.library import usable_builds
from tailrace_executor.engine.torch_engine import TorchEngine
from tailrace_executor.worker.config import resolve_config
from tests.helpers import PYTHIA
from tests.tiny_models import (
    REFUSED,
    SUPPORTED,
    VOCAB,
    WINDOW,
    assert_close,
    editing_weights,
    load_reference,
    reference_answer,
    save_tiny_model,
)

ROUTES = [("cpu", kernels) for kernels in ("torch", *usable_builds())]
ROUTES += [("cuda", "torch"), ("cuda", "triton")] if torch.cuda.is_available() else [("cpu", "triton")]
COUNT = 20


def make_engine(folder, device="cpu", dtype="float32", context=None, **options):
    return TorchEngine(
        resolve_config(WorkerConfig(model=folder, device=device, dtype=dtype, **options)), context or EngineContext()
    )


def run(engine, prompts, context=(), images=None):
    """Each prompt's tokens, context logits and generation logits, and the steps that it took."""
    results, steps = [], []
    for number, prompt in enumerate(prompts):
        logits = [torch.zeros(rows, VOCAB) for rows in (len(prompt), COUNT)]
        first, rest = (LogitsRows(tensor.numpy().data.cast("B"), 4 * VOCAB) for tensor in logits)
        first = first if number in context else None
        own = images[number] if images else ()
        engine.add(SequenceRequest(number, prompt, COUNT, context_logits=first, generation_logits=rest, images=own))
        results.append(([], *logits))
    while sum(len(step.finished) + len(step.failed) for step in steps) < len(prompts):
        steps.append(step := engine.step())
        for number, token in zip(step.ids, step.tokens, strict=True):
            results[number][0].append(token)
    return results, steps


def some_prompts(lengths):
    pick = random.Random(1)
    shared = [pick.randrange(3, VOCAB) for _ in range(12)]
    return [(shared + [pick.randrange(3, VOCAB) for _ in range(length)])[:length] for length in lengths]


@pytest.fixture(scope="module", params=SUPPORTED)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def solved(family, tmp_path_factory):
    """A model's folder, some prompts, and transformers' answers to them, which every route must give."""
    folder = save_tiny_model(family, tmp_path_factory.mktemp(family))
    prompts, reference = some_prompts([4 * WINDOW, 1, 14, 2 * WINDOW + 1, 5]), load_reference(folder)
    return folder, prompts, [reference_answer(reference, prompt, COUNT) for prompt in prompts]


@pytest.mark.usefixtures("quick_triton")
@pytest.mark.parametrize(("device", "kernels"), ROUTES)
def test_a_family_gives_transformers_answers_chunked_cached_and_preempted(family, solved, device, kernels):
    folder, prompts, answers = solved
    # Where every layer frees what is behind its window, it takes a smaller cache to cause a preemption.
    cache = {"max_tokens": 52 if family in ("mistral", "phi3") else 72, "tokens_per_block": 4}
    engine = make_engine(folder, device, kernels=kernels, max_num_tokens=11, kv_cache_config=cache)
    fusable = family in ("llama", "mistral", "qwen2", "qwen3") and kernels != "torch"
    fusable |= family == "gpt_oss" and kernels in usable_builds()
    assert (engine.info.kernels, engine.info.fused) == (kernels, fusable)
    for layer in engine._runner.cache.keys + engine._runner.cache.values:
        layer.fill_(torch.nan)  # Unwritten memory may hold anything.
    results, steps = run(engine, prompts, context={0, 1, 3})

    for number, (expected, (tokens, context, generation)) in enumerate(zip(answers, results, strict=True)):
        assert tokens == expected[0]
        assert_close(generation, expected[2])
        if number in (0, 1, 3):
            assert_close(context, expected[1])
    assert sum(step.stats.preempted for step in steps) and any(step.prefilled.get(2) for step in steps)
    assert steps[-1].stats.used_blocks == 0


@pytest.mark.usefixtures("quick_triton")
@pytest.mark.parametrize(("device", "kernels"), ROUTES)
def test_a_long_prompt_beside_short_ones_with_biases_and_odd_sizes(device, kernels, tmp_path):
    odd = {"attention_bias": True, "mlp_bias": True, "intermediate_size": 43, "head_dim": 6, "num_key_value_heads": 1}
    folder = save_tiny_model("llama", tmp_path, max_position_embeddings=1024, **odd)
    prompts = some_prompts([700, 3, 90])
    results, _ = run(make_engine(folder, device, kernels=kernels, max_num_tokens=1024), prompts, context={0, 1, 2})
    for prompt, (tokens, context, _) in zip(prompts, results, strict=True):
        expected = reference_answer(load_reference(folder), prompt, COUNT)
        assert tokens == expected[0]
        assert_close(context, expected[1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_near_float32(tiny_llama, dtype):
    engine, (prompt,) = make_engine(tiny_llama, dtype=dtype), some_prompts([30])
    ((_, context, _),), _ = run(engine, [prompt], context={0})
    exact = reference_answer(load_reference(tiny_llama), prompt, 1)[1]
    assert engine.info.dtype == dtype and 0 < (context - exact).std() < 0.05 * exact.std()


@pytest.mark.parametrize(
    ("family", "cause"),
    [("lfm2_moe", "conv layers"), ("llama4_text", "chunked_attention"), ("bloom", "AttentionInterface")],
)
def test_a_model_that_would_be_silently_wrong_is_refused_by_name(family, cause, tmp_path):
    assert family in REFUSED
    with pytest.raises(LoadError, match=f"unsupported architecture '{family}'.*{cause}"):
        make_engine(save_tiny_model(family, tmp_path))


def test_longrope_runs_only_where_it_does_not_depend_on_the_batch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
    folder = save_tiny_model("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=64)
    with pytest.raises(LoadError, match=r"longrope.*max_seq_len=64"):
        make_engine(folder)
    (prompt,) = some_prompts([40])
    ((tokens, *_),), _ = run(make_engine(folder, max_seq_len=64), [prompt])
    assert tokens == reference_answer(load_reference(folder), prompt, COUNT)[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_probe_finds_state_that_leaks_between_positions(tiny_llama, monkeypatch, dtype):
    real = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: real(self, x + 0.05 * x.roll(1, 1)))
    with pytest.raises(LoadError, match="differ from separate runs"):
        make_engine(tiny_llama, dtype=dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_family_passes_the_close_check_in_sixteen_bits(family, solved, dtype, caplog):
    assert make_engine(solved[0], dtype=dtype).info.dtype == dtype and not caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_llama4_is_refused_alike_in_every_dtype(dtype, tmp_path, monkeypatch):
    with pytest.raises(LoadError, match="chunked_attention"):
        make_engine(save_tiny_model("llama4_text", tmp_path, attention_chunk_size=4), dtype=dtype)

    unchunked = {"no_rope_layers": [1, 0], "layer_types": ["full_attention"] * 2}
    folder = save_tiny_model("llama4_text", tmp_path, floor_scale=64, **unchunked)
    for limits in ({}, {"max_seq_len": 63}, {"max_num_tokens": 63}):
        with pytest.raises(LoadError, match=r"attn_temperature_tuning.*below 64"):
            make_engine(folder, dtype=dtype, **limits)
    assert make_engine(folder, dtype=dtype, max_seq_len=63, max_num_tokens=63).info.max_seq_len == 63

    # Where the fault is within the probe's reach, the probe finds it without help.
    monkeypatch.setattr("tailrace_executor.engine.runner.check_step_size", lambda *_: None)
    with pytest.raises(LoadError, match="differ from separate runs"):
        make_engine(save_tiny_model("llama4_text", tmp_path, floor_scale=4, **unchunked), dtype=dtype)


def test_pythia_runs_in_float16_though_its_eager_attention_overflows():
    tokenizer, engine = AutoTokenizer.from_pretrained(PYTHIA), make_engine(PYTHIA, dtype="float16")
    engine.add(SequenceRequest(0, tokenizer.encode("The capital of France is"), 3))
    assert (
        tokenizer.decode([token for _ in range(3) for token in engine.step().tokens]) == " the capital of"
    )  # As in float32.


def test_a_model_that_overflows_float16_is_refused_with_advice(tmp_path):
    with editing_weights(folder := save_tiny_model("llama", tmp_path)) as weights:
        weights["lm_head.weight"] *= 1e5
    assert make_engine(folder, dtype="bfloat16").info.dtype == "bfloat16"
    with pytest.raises(LoadError, match="not finite; try dtype='bfloat16'"):
        make_engine(folder, dtype="float16")


def test_a_layer_that_skips_the_hook_is_found(tiny_llama, monkeypatch):
    real = modeling_llama.LlamaAttention.forward

    def forward(self, hidden_states, **options):
        return real(self, hidden_states, **options) if self.layer_idx else (hidden_states, None)

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", forward)
    with pytest.raises(LoadError, match="1 of its 2 layers"):
        make_engine(tiny_llama)


def test_a_window_that_the_hook_is_not_told_of_is_found(tmp_path):
    with pytest.raises(LoadError, match="sliding window"):
        make_engine(save_tiny_model("llama", tmp_path, sliding_window=100))


def test_missing_weights_are_not_left_random(tmp_path):
    folder = save_tiny_model("llama", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match=r"lacks 1 weights, such as model\.norm\.weight"):
        make_engine(folder)


def test_a_step_that_runs_out_of_memory_fails_its_sequences_and_the_engine_goes_on(tiny_llama, monkeypatch):
    engine = make_engine(tiny_llama)
    with monkeypatch.context() as patch:
        patch.setattr(engine, "_run", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        _, (step,) = run(engine, [[5, 6]])
    assert isinstance(step.failed[0], MemoryError) and step.stats.used_blocks == 0
    assert run(engine, [[5, 6]])[0][0][0] == reference_answer(load_reference(tiny_llama), [5, 6], COUNT)[0]


def test_an_end_token_outside_the_vocabulary_is_dropped(tmp_path):
    assert make_engine(save_tiny_model("llama", tmp_path, eos_token_id=[7, 50256])).info.end_token_ids == (7,)


def test_the_torch_engine_shows_progress_within_a_step(tiny_llama, monkeypatch):
    monkeypatch.setattr("tailrace_executor.engine.routes.fused._WORK_PER_CALL", 1)  # As if the model were large.
    beats = []
    engine = make_engine(tiny_llama, context=EngineContext(progress=lambda: beats.append(1)))
    engine.add(SequenceRequest(0, [5] * 20, 1))
    engine.step()
    assert len(beats) >= 2  # One for each layer.


def test_a_model_that_the_kernels_get_wrong_runs_on_plain_torch(tiny_llama, monkeypatch, caplog):
    real = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: 2 * real(self, x))
    engine = make_engine(tiny_llama)
    assert engine.info.kernels == "torch" and "runs on plain torch" in caplog.text
    assert run(engine, [[5, 6]])[0][0][0] == reference_answer(load_reference(tiny_llama), [5, 6], COUNT)[0]
    with pytest.raises(LoadError, match=r"kernels='portable'.*differ from separate runs"):
        make_engine(tiny_llama, kernels="portable")


def test_the_default_is_the_fastest_build_and_plain_torch_where_there_is_none(tiny_llama, monkeypatch):
    assert make_engine(tiny_llama).info.kernels == usable_builds()[-1]
    monkeypatch.setattr(library, "load", lambda build: library.Library(f"{tiny_llama}/lib{build}.so"))
    assert make_engine(tiny_llama).info.kernels == "torch"


@pytest.mark.parametrize("options", [{"kernels": "avx3"}, {"kernels": "triton"}])
def test_kernels_that_cannot_run_are_refused_with_those_that_can(tiny_llama, options, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(LoadError, match=r"cannot run here.*use auto, torch"):
        make_engine(tiny_llama, **options)
