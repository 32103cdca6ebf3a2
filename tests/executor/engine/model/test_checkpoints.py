"""What is read from a checkpoint: every tensor, its end tokens, its context and its fingerprint."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tailrace.v1.control_pb2 import WorkerConfig
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from tailrace import LLM, LoadError, SamplingParams
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.fingerprint import fingerprint
from tailrace_executor.tokenizer import Tokenizer
from tests.adapters import save_adapter
from tests.executor.engine.model.test_models import COUNT, make_engine, run, some_prompts
from tests.helpers import GPT2, SMOL
from tests.tiny_models import (
    assert_close,
    edit_settings,
    editing_weights,
    load_reference,
    reference_answer,
    save_tiny_model,
)

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def llama(tiny_llama, tmp_path):
    return str(shutil.copytree(tiny_llama, tmp_path / "llama"))


def logits_of(folder, **options):
    ((_, context, _),), _ = run(make_engine(folder, **options), [[5, 6, 7]], context={0})
    return context


def quantize(folder, suffix, dtype=torch.float8_e4m3fn):
    """Scales by a power of two, and returns the weight that the quantized one stands for."""
    with editing_weights(folder) as weights:
        weights[f"{UP}.weight"] = quantized = (weights[f"{UP}.weight"] * 64).to(dtype)
        if suffix:
            weights[f"{UP}.{suffix}"] = torch.full((1, 1), 1 / 64)
    return quantized.float() / 64


@pytest.mark.parametrize(
    ("suffix", "dtype", "method", "cause"),
    [
        ("weight_scale", torch.float8_e4m3fn, None, r"up_proj\.weight is float8_e4m3fn"),
        (None, torch.float8_e4m3fn, "fp8", r"up_proj\.weight is float8_e4m3fn"),
        ("weight_scale", torch.float8_e5m2, "fp8", r"up_proj\.weight is float8_e5m2"),
        ("weight_scale_inv", torch.float8_e4m3fn, None, r"up_proj\.weight is float8_e4m3fn"),
        ("weight_scale", torch.float8_e4m3fn, "bitsandbytes", "quantized with bitsandbytes"),
        ("weight_scale", torch.float8_e4m3fn, "modelopt", "quantized with modelopt"),
        ("weight_scale", torch.float16, None, r"such as .*up_proj\.weight_scale"),
        (None, torch.float8_e5m2, None, "is float8_e5m2"),
        (None, torch.int8, None, "is int8"),
    ],
)
def test_quantized_weights_are_refused_by_name(llama, suffix, dtype, method, cause):
    quantize(llama, suffix, dtype)
    if method:
        edit_settings(llama, quantization_config={"quant_method": method})
    with pytest.raises(LoadError, match=cause):
        make_engine(llama)


@pytest.mark.parametrize("layout", ["shards", "pickle"])
def test_every_file_of_a_checkpoint_is_checked(llama, tmp_path, layout):
    quantize(llama, None, torch.int8)
    folder = tmp_path / "llama"
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if layout == "pickle":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        shards = {name: "b.safetensors" if name.startswith(UP) else "a.safetensors" for name in weights}
        for shard in set(shards.values()):
            save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    with pytest.raises(LoadError, match="is int8"):
        make_engine(llama)


def test_block_fp8_is_expanded_exactly(llama, tiny_llama, caplog):
    reference = load_reference(tiny_llama).requires_grad_(False)
    reference.get_submodule(UP).weight.copy_(quantize(llama, "weight_scale_inv"))
    edit_settings(llama, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_close(logits_of(llama, kernels="torch"), reference(torch.tensor([[5, 6, 7]])).logits[0])
    assert not caplog.text


def test_mxfp4_is_expanded_exactly(tmp_path):
    plain, packed = (save_tiny_model("gpt_oss", tmp_path / name, intermediate_size=32) for name in ("plain", "packed"))
    with editing_weights(plain) as floats, editing_weights(packed) as weights:
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, _, outputs = weights.pop(name).shape
            codes = torch.randint(0, 5, (experts, outputs, 32), dtype=torch.uint8)  # They stand for 0, 0.5 ... 2.
            weights[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).unsqueeze(2)
            weights[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 3, dtype=torch.uint8)
            floats[name] = codes.mT / 2 / 2**3
    edit_settings(packed, quantization_config={"quant_method": "mxfp4"})
    assert_close(logits_of(packed), logits_of(plain))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", f"{UP}.bias"),
        ("llama", "lm_head.bias"),
        ("llama", "model.embed_tokens.weight_scale"),
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "layers.0.self_attn.k_scale"),
        ("llama", "model.layers.2.mlp.up_proj.weight"),
        ("llama", f"base_model.model.{UP}.lora_A.weight"),
        ("gpt2", "transformer.h.0.attn.c_attn.bias_scale"),  # transformers leaves this out of its report.
    ],
)
def test_a_tensor_of_a_module_that_runs_is_not_dropped(family, name, tmp_path):
    with editing_weights(folder := save_tiny_model(family, tmp_path)) as weights:
        weights[name] = torch.ones(4)
    with pytest.raises(LoadError, match=f"would run without 1 .* such as {name}"):
        make_engine(folder)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", "v_head.summary.weight"),
        ("llama", "model.vision_tower.layers.0.mlp.up_proj.weight"),
        ("llama", "mtp.layers.0.mlp.up_proj.weight"),
        ("llama", "model.layers.2.eh_proj.weight"),
        ("gpt2", "transformer.h.0.attn.masked_bias"),
        ("gpt2", "h.0.attn.bias"),
    ],
)
def test_a_tensor_that_takes_no_part_is_named_in_a_warning(family, name, tmp_path, caplog):
    folder = save_tiny_model(family, tmp_path, num_nextn_predict_layers=1)
    expected = logits_of(folder)
    assert not caplog.text
    with editing_weights(folder) as weights:
        weights[name] = torch.ones(4)
    assert torch.equal(logits_of(folder), expected)
    assert "does not use" in caplog.text and ".".join(name.split(".")[-2:]) in caplog.text


def test_a_zero_bias_and_a_copy_of_a_tied_head_change_nothing(tmp_path):
    folder = save_tiny_model("llama", tmp_path, tie_word_embeddings=True)
    expected = logits_of(folder)
    with editing_weights(folder) as weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights[f"{UP}.bias"] = torch.zeros(48)
    assert torch.equal(logits_of(folder), expected)


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("model.norm.weight", 31, r"model\.norm\.weight has the shape \[31\], and config\.json implies \[32\]"),
        ("norm.weight", 32, r"two different tensors for model\.norm\.weight"),
    ],
)
def test_a_tensor_of_another_shape_or_stored_twice_is_refused(llama, name, size, cause):
    with editing_weights(llama) as weights:
        weights[name] = torch.ones(size)
    with pytest.raises(LoadError, match=cause):
        make_engine(llama)


def test_a_parameter_that_its_class_calls_optional_is_not_left_random(llama, monkeypatch):
    monkeypatch.setattr(LlamaForCausalLM, "_keys_to_ignore_on_load_missing", ["lm_head.weight"])
    assert make_engine(llama).info.fingerprint
    with editing_weights(llama) as weights:
        del weights["lm_head.weight"]
    with pytest.raises(LoadError, match=r"lacks 1 weights, such as lm_head\.weight"):
        make_engine(llama)


def test_an_adapter_in_the_models_folder_is_applied_or_refused(llama, tiny_llama, monkeypatch):
    save_adapter(tiny_llama, llama)
    assert_close(logits_of(llama), reference_answer(load_reference(llama), [5, 6, 7], 1)[1])
    monkeypatch.setattr("tailrace_executor.engine.model.checkpoint.is_peft_available", lambda: False)
    with pytest.raises(LoadError, match="comes with an adapter"):
        make_engine(llama)


def test_a_weight_file_that_is_cut_short_is_a_load_error(llama, tmp_path):
    path = tmp_path / "llama" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LoadError, match=r"cannot load model .*SafetensorError"):
        make_engine(llama)


def test_the_end_tokens_are_those_that_either_file_names(llama, tmp_path):
    edit_settings(llama, "generation_config.json", eos_token_id=[7, 8])
    edit_settings(llama, eos_token_id=[8, 9])
    assert make_engine(llama).info.end_token_ids == (7, 8, 9)

    path = tmp_path / "llama" / "config.json"
    path.write_text(path.read_text().replace("eos_token_id", "unused"))
    assert make_engine(llama).info.end_token_ids == (7, 8)  # Not 2, which is only the default of Llama's class.


def test_the_end_token_of_a_nested_text_config_counts(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 160, "num_key_value_heads": 1, "head_dim": 8, "eos_token_id": 9}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    edit_settings(tmp_path, "generation_config.json", eos_token_id=7)
    edit_settings(tmp_path, eos_token_id=8)
    assert make_engine(str(tmp_path), max_seq_len=64).info.end_token_ids == (7, 8, 9)


def test_the_tokenizer_knows_its_end_token():
    assert Tokenizer(SMOL, WorkerConfig(model=SMOL)).end_token_ids == (2,)


@pytest.mark.warm_start
def test_the_tokenizers_end_token_ends_an_output(tiny_llama):
    assert make_engine(tiny_llama).info.ends_at_tokenizer_eos
    with LLM('{"info": {"ends_at_tokenizer_eos": true}}', SMOL, engine="tests.engines:DeclaringEngine") as llm:
        cases = ({}, {"ignore_eos": True}, {"end_id": 6})
        outputs = [llm.generate([5, 2, 6], SamplingParams(max_tokens=4, **each)).outputs[0] for each in cases]
    assert [each.token_ids for each in outputs] == [[5, 2], [5, 2, 6, 5], [5, 2, 6]]


@pytest.mark.warm_start
def test_a_tokenizers_end_token_beyond_the_models_vocabulary_is_left_out(tiny_llama):
    # min_tokens makes the sampler index the logits with each end token.
    with LLM(tiny_llama, GPT2) as llm:
        assert len(llm.generate([5], SamplingParams(max_tokens=3, min_tokens=3)).outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    ("family", "rope", "context"),
    [
        ("llama", {"rope_type": "yarn", "factor": 4.0}, 1024),
        ("llama", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200}, 800),
        ("llama", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ("llama", {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}, 256),
        ("llama", {"rope_type": "linear", "factor": 2.0}, 512),
        ("llama", {"rope_type": "dynamic", "factor": 2.0}, 256),
        ("llama", {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 256),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, 256),
        ("gpt2", {"rope_type": "linear", "factor": 4.0}, 256),
    ],
)
@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
def test_rope_scaling_sets_the_context(family, rope, context, tmp_path):
    edit_settings(folder := save_tiny_model(family, tmp_path), rope_parameters=None, rope_scaling=rope)
    assert Checkpoint(WorkerConfig(model=folder)).context_length == context


def test_yarn_gives_transformers_answers_past_the_stated_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    folder = save_tiny_model("qwen3", tmp_path, max_position_embeddings=32, rope_parameters=rope)
    engine, (prompt,) = make_engine(folder), some_prompts([100])
    ((tokens, _, generation),), _ = run(engine, [prompt])
    expected = reference_answer(load_reference(folder), prompt, COUNT)
    assert engine.info.max_seq_len == 128 and tokens == expected[0]
    assert_close(generation, expected[2])
    with pytest.raises(LoadError, match="context of 128 tokens"):
        make_engine(folder, max_seq_len=129)


def test_the_fingerprint_follows_the_weights_and_not_the_folder(llama, tiny_llama):
    original = make_engine(tiny_llama).info.fingerprint
    assert make_engine(llama).info.fingerprint == original
    with editing_weights(llama) as weights:
        weights[f"{UP}.weight"] = weights[f"{UP}.weight"].flip(1)
    assert make_engine(llama).info.fingerprint != original


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_change_to_a_weight_or_a_stored_buffer_gives_a_new_fingerprint(tiny_llama, monkeypatch, dtype):
    monkeypatch.setattr("tailrace_executor.engine.model.fingerprint._PIECE_BYTES", 256)
    model = load_reference(tiny_llama).to(dtype).requires_grad_(False)
    model.register_buffer("router_bias", torch.tensor(0.0))
    up, gate = model.get_submodule(UP).weight, model.model.layers[1].mlp.gate_proj.weight
    changes = [
        lambda: None,
        lambda: up.copy_(up.flip(0)),
        lambda: up.copy_(up.roll(1, 1)),
        lambda: up.copy_(up.roll(4, 0)),  # This moves whole pieces.
        lambda: up[-1].view(torch.uint8)[-2:-1].bitwise_xor_(1),
        lambda: torch.utils.swap_tensors(up, gate),
        lambda: model.router_bias.add_(1),
    ]
    seen = set()
    for change in changes:
        change()
        seen.add(fingerprint(model, dtype))
    assert len(seen) == len(changes)
