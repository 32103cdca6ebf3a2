"""Mixtures of experts in the engine. `test_kernels.py` compares their kernel with float64."""

import contextlib
import os

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tailrace import LLM, LoadError
from tailrace_executor.engine.model import loading, sizing
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.experts import Clamp
from tailrace_executor.engine.model.matrices.matrix import Quantized
from tailrace_executor.engine.model.precision import pick_precision
from tailrace_executor.engine.routes import expert_choices
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.experts import PackedExperts
from tailrace_executor.engine.routes.kernels.library import usable_builds
from tailrace_executor.engine.routes.kernels.panels import Format
from tailrace_executor.worker.config import resolve_config
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tests.adapters import save_adapter
from tests.executor.engine.lora import test_adapters
from tests.executor.engine.model.formats.checks import distance, expected_logits, logits_and_info
from tests.executor.engine.model.formats.test_fp8 import by_block, to_fp8, transformers_logits
from tests.executor.engine.model.formats.test_gptq_and_awq import pack as pack_layers
from tests.executor.engine.model.test_models import COUNT, make_engine, run, some_prompts
from tests.executor.engine.model.tiny_mixtures import FUSED, STOCK, load_rounded_mixture, save_mixture
from tests.executor.engine.parallel.test_ranks import check_answers
from tests.tiny_models import PRECISIONS, assert_close, edit_settings, editing_weights, load_reference, reference_answer

PROMPTS = some_prompts([32, 1, 14, 17])
CHUNKED = {"max_num_tokens": 11, "kv_cache_config": {"max_tokens": 72, "tokens_per_block": 4}}  # And preempted.
FASTEST = usable_builds()[-1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {family: save_mixture(family, tmp_path_factory.mktemp(family)) for family in FUSED | STOCK}


def packed_experts(engine):
    route = engine._runner.route
    if route.fused:
        return [mixture.experts for mixture in route._mixtures]
    return [module for module in route._model.module.modules() if isinstance(module, PackedExperts)]


def formats_of(engine):
    return {linear.format for experts in packed_experts(engine) for linears in experts._arrays for linear in linears}


def all_logits(engine, reference):
    """Ours for every position of the prompts and their outputs, and the reference's for the same tokens."""
    results, _ = run(engine, PROMPTS, context=range(len(PROMPTS)))
    ours = [torch.cat([context, generation[1:]]) for _, context, generation in results]
    sequences = [prompt + tokens[:-1] for prompt, (tokens, *_) in zip(PROMPTS, results, strict=True)]
    with torch.no_grad():
        return torch.cat(ours), torch.cat([reference(torch.tensor([each])).logits[0] for each in sequences])


def load(folder, **options):
    config = resolve_config(WorkerConfig(model=folder, **options))
    checkpoint = Checkpoint(config)
    return checkpoint, pick_precision(config, checkpoint, torch.device("cpu"))


@pytest.mark.parametrize(
    ("family", "kernels"),
    [*((family, FASTEST) for family in FUSED | STOCK), *(("qwen3_moe", each) for each in usable_builds()[:-1])],
)
def test_a_family_gives_transformers_logits_with_packed_experts(saved, family, kernels):
    engine = make_engine(saved[family], kernels=kernels, **CHUNKED)
    assert engine.info.fused == (family in FUSED) and len(packed_experts(engine)) == 2
    assert_close(*all_logits(engine, load_reference(saved[family])))


def test_a_softmax_over_the_chosen_experts_alone(tmp_path):
    folder = save_mixture("qwen3_moe", tmp_path, norm_topk_prob=True, num_experts_per_tok=3)
    assert_close(*all_logits(make_engine(folder, kernels=FASTEST), load_reference(folder)))


@pytest.mark.usefixtures("quick_triton")
@pytest.mark.parametrize(("family", "kernels"), [("qwen3_moe", "triton"), ("gpt_oss", "torch"), ("mixtral", "torch")])
def test_other_kernels_keep_transformers_experts_and_the_fingerprint(saved, family, kernels):
    device = "cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu"
    engine = make_engine(saved[family], device, kernels=kernels)
    experts = engine._runner.route._model.module.model.layers[0].mlp.experts
    assert not engine.info.fused and type(experts).__module__.startswith("transformers.")
    assert engine._runner.fingerprint == make_engine(saved[family], kernels=FASTEST)._runner.fingerprint


def test_experts_with_another_gate_stay_transformers_own_in_the_dtype_asked_for(tmp_path):
    folder = save_mixture("mixtral", tmp_path, hidden_act="gelu")
    engine = make_engine(folder, kernels=FASTEST)
    assert not engine.info.fused and not packed_experts(engine)
    assert_close(*all_logits(engine, load_reference(folder)))
    model, _ = loading.load_model(*load(folder, dtype="bfloat16"), True, lambda stage: None)
    assert model.module.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "precision", "kernels"),
    [
        *((family, precision, FASTEST) for family in FUSED for precision in PRECISIONS),
        ("qwen2_moe", "int8", FASTEST),
        ("granitemoe", "int4", FASTEST),
        ("gpt_oss", "int4", "torch"),
    ],
)
def test_a_lower_precision_stays_near_transformers_with_the_same_weights(saved, family, precision, kernels):
    engine = make_engine(saved[family], kernels=kernels, **{"dtype": "auto"} | PRECISIONS[precision] | CHUNKED)
    formats = {Format.BFLOAT16 if each == Format.BFLOAT16_PAIRS else each for each in formats_of(engine)}
    assert formats == (set() if kernels == "torch" else {Format[precision.upper()]})
    reference = load_rounded_mixture(saved[family], precision)
    ours, theirs = all_logits(engine, reference)
    # Rounding gives some tokens another expert: more without VNNI, where the activations for int8 have a bit less.
    share = 0.5 if precision == "int8" and kernels in ("portable", "avx2", "avx512") else 0.75
    assert (ours - theirs).std(1).quantile(share) < 0.04 * theirs.std()
    if "quantization" in PRECISIONS[precision] and kernels != "torch":
        engine.reset_prefix_cache()
        with packed_experts(engine)[0]._packer.without_rounding():
            ours, theirs = all_logits(engine, reference)
        assert (ours - theirs).std(1).quantile(0.9) < 0.004 * theirs.std()


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {}), ("mixtral", {"quantization": "int4"}), ("gpt_oss", {"quantization": "int8"})],
)
def test_logits_are_the_same_bits_in_any_batch_and_with_any_threads(saved, family, options):
    def logits(prompts, threads):
        engine = make_engine(saved[family], kv_cache_config={"enable_block_reuse": False}, **options)
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return torch.cat(run(engine, prompts, context={0})[0][0][1:])
        finally:
            torch.set_num_threads(before)

    prompts = some_prompts([40, 200, 9, 150])
    assert torch.equal(logits(prompts[:1], 1), logits(prompts, 3))


def test_a_router_that_is_a_linear_layer_is_not_quantized(tmp_path):
    folder = save_mixture("hunyuan_v1_moe", tmp_path, num_experts=6, moe_topk=2)
    model, _ = loading.load_model(*load(folder, quantization="int8"), True, lambda stage: None)
    mlp = model.module.model.layers[0].mlp
    assert isinstance(mlp.gate.wg.matrix, torch.Tensor) and isinstance(mlp.shared_mlp.up_proj.matrix, Quantized)


def test_the_size_of_the_model_counts_experts_as_quantized(tmp_path):
    checkpoint, precision = load(save_mixture("mixtral", tmp_path, num_local_experts=32), quantization="int4")
    assert 4.5 < 8 * sizing._model_bytes(checkpoint, precision, True) / checkpoint.parameters < 5


def test_a_pickle_is_built_in_the_dtype_asked_for_and_then_packed(tmp_path, monkeypatch):
    folder, dtypes, build = save_mixture("mixtral", tmp_path), [], Checkpoint.build
    with editing_weights(folder) as weights:
        weights |= {name: each.bfloat16().float() for name, each in weights.items()}
    expected = logits_and_info(folder, dtype="bfloat16")[0]
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    os.remove(tmp_path / "model.safetensors")
    monkeypatch.setattr(Checkpoint, "build", lambda self, *rest: dtypes.append(rest[0]) or build(self, *rest))
    logits, info = logits_and_info(folder, dtype="bfloat16")
    assert info.fused and dtypes == [torch.bfloat16] and torch.equal(logits, expected)


@pytest.mark.parametrize("fault", ["missing", "shape"])
def test_a_checkpoint_with_a_faulty_expert_is_refused(tmp_path, fault):
    with editing_weights(folder := save_mixture("mixtral", tmp_path)) as weights:
        weight = weights.pop(name := "model.layers.1.block_sparse_moe.experts.5.w2.weight")
        weights |= {name: weight[:, 1:]} if fault == "shape" else {}
    with pytest.raises(LoadError, match=r"down_proj|conversion"):
        make_engine(folder)


def test_fp8_experts_stay_in_fp8(tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 64, "moe_intermediate_size": 32}
    to_fp8(folder := save_mixture("qwen3_moe", tmp_path, **sizes), by_block(32, 32), block=[32, 32])
    assert formats_of(make_engine(folder)) == {Format.FLOAT8}
    assert_close(logits_and_info(folder)[0], transformers_logits(folder))


@pytest.mark.parametrize("scheme", ["gptq-4-asymmetric-act-order", "awq"])
def test_integer_experts_keep_their_codes(scheme, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 16}
    plain = save_mixture("qwen3_moe", tmp_path / "plain", num_key_value_heads=4, **sizes)
    packed, expanded = pack_layers(plain, tmp_path / "packed", scheme)
    with editing_weights(plain) as weights:
        weights |= {name: each.clone() for name, each in expanded.items()}
    assert formats_of(make_engine(packed)) == {Format.INT4}
    assert distance(logits_and_info(packed)[0], expected_logits(plain)) < 0.05


def test_mxfp4_experts_stay_small_and_exact(tmp_path):
    plain, packed = (save_mixture("gpt_oss", tmp_path / name, intermediate_size=64) for name in ("plain", "packed"))
    with editing_weights(plain) as floats, editing_weights(packed) as weights:
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales).float()
    edit_settings(packed, quantization_config={"quant_method": "mxfp4"})
    engine = make_engine(packed, kernels=FASTEST)
    assert (engine.info.quantization, formats_of(engine)) == ("mxfp4", {Format.FLOAT8})
    assert_close(*all_logits(engine, reference := load_reference(plain)))

    checkpoint, on_gpu = load(packed)[0], load(plain)[1]  # A GPU expands the weights.
    expanded = loading.load_model(checkpoint, on_gpu, False, lambda stage: None)[0].module.state_dict()
    torch.testing.assert_close(expanded, reference.state_dict(), atol=0, rtol=0)


def with_close_calls(family, folder):
    """A model whose routers all but tie between two experts for every token."""
    with editing_weights(folder := save_mixture(family, folder, num_experts_per_tok=3)) as weights:
        for router in (each for name, each in weights.items() if name.endswith("gate.weight") and len(each) == 6):
            router[1::2] = router[0::2] + 2e-4 * torch.randn_like(router[0::2])
    return folder


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_the_probe_accepts_a_route_that_breaks_close_calls_the_other_way(family, tmp_path, monkeypatch):
    folder, record = with_close_calls(family, tmp_path), expert_choices.ExpertChoices.recording

    @contextlib.contextmanager
    def recording(choices):
        """Afterwards the near twins change places, which moves the routers' logits as little as rounding does."""
        with record(choices):
            yield
        for name, router in choices._model.module.named_modules():
            if name.endswith("mlp.gate"):
                router.weight.copy_(router.weight.view(3, 2, -1).flip(1).flatten(0, 1))

    monkeypatch.setattr(expert_choices.ExpertChoices, "recording", recording)
    make_engine(folder, kernels=FASTEST, quantization="int8")
    monkeypatch.setattr(expert_choices.ExpertChoices, "settling", lambda *_: contextlib.nullcontext())
    with pytest.raises(LoadError, match="differ from separate runs"):
        make_engine(folder, kernels=FASTEST, quantization="int8")


@pytest.mark.parametrize("fault", ["gate", "one expert fewer", "softmax"])
def test_the_probe_finds_a_fault_in_the_experts_or_the_router(saved, fault, monkeypatch):
    pack, router = PackedExperts.__init__, structs.Router
    if fault == "gate":
        monkeypatch.setattr(PackedExperts, "__init__", lambda *first: pack(*first[:3], Clamp(1.5, 1.6)))
    else:
        change = {"one expert fewer": {"top_k": 1}, "softmax": {"normalizes": 0}}[fault]
        settings = {"top_k": 2, "normalizes": 1} | change
        monkeypatch.setattr(structs, "Router", lambda linear, *_: router(linear, **settings))
    with pytest.raises(LoadError, match="differ from separate runs"):
        make_engine(saved["gpt_oss"], kernels=FASTEST, quantization="int8")


def test_adapters_on_attention(saved, tmp_path):
    folder, modules = saved["qwen3_moe"], ["q_proj", "v_proj", "o_proj"]
    paths = [save_adapter(folder, tmp_path, target_modules=modules), None] * 2
    test_adapters.check(folder, PROMPTS, paths, test_adapters.run(folder, PROMPTS, paths, enable_lora=True))


def test_a_mixture_drafts_for_itself(saved):
    folder = saved["mixtral"]
    engine = make_engine(folder, speculative_config={"speculative_model": folder, "draft_len_schedule": {99: 4}})
    ((tokens, _, logits),), steps = run(engine, PROMPTS[:1])
    expected = reference_answer(load_reference(folder), PROMPTS[0], COUNT)
    assert tokens == expected[0] and sum(step.stats.accepted_tokens for step in steps) > COUNT // 2
    assert_close(logits, expected[2])


@pytest.mark.warm_start
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "qwen2_moe"])
def test_two_ranks_split_each_expert(saved, family):
    with LLM(saved[family], None, True, device="cpu", tensor_parallel_size=2, max_num_tokens=16) as llm:
        assert (llm.info.kernels, llm.info.fused) == (FASTEST, family in FUSED)
        check_answers(llm, saved[family])
