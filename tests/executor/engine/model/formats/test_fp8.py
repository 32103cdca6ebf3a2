"""FP8 checkpoints. Those with blocks are compared with transformers, which defines that layout."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from tests.executor.engine.model.formats.checks import (
    PROMPT,
    assert_runs,
    bits_per_weight,
    expected_logits,
    logits_and_info,
    read_weights,
)
from tests.tiny_models import assert_close, edit_settings, editing_weights, save_tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
UP = "model.layers.1.mlp.up_proj.weight"


def to_fp8(folder, scales_for, suffix="_scale_inv", block=None, endings="_proj.weight"):
    """Stores random codes, with `scales_for(shape of the weight)`. Returns the codes and scales by weight."""
    stored = {}
    with editing_weights(folder) as weights:
        for name in [name for name in weights if name.endswith(endings)]:
            stored[name] = (weights[name] * 64).to(torch.float8_e4m3fn), scales_for(weights[name].shape)
            weights[name], weights[name + suffix] = stored[name]
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_settings(folder, quantization_config=settings)
    return stored


def random_scales(*shape):
    return (0.5 + torch.rand(shape)) / 64


def by_block(rows, columns):
    return lambda shape: random_scales(*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))


@torch.no_grad()
def transformers_logits(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    expand = FineGrainedFP8Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=expand, **options)
    return model(torch.tensor([PROMPT])).logits[0]


def test_blocks_stay_small_and_give_transformers_logits(tmp_path):
    to_fp8(folder := save_tiny_model("llama", tmp_path, **SIZES), by_block(16, 32), block=[16, 32])
    assert bits_per_weight(read_weights(folder)[UP]) == 9
    assert assert_runs(folder, transformers_logits(folder), "fp8").fused


def test_the_last_block_may_be_short(tmp_path):
    stored = to_fp8(folder := save_tiny_model("llama", tmp_path, **SIZES), by_block(64, 48), block=[64, 48])
    codes, scales = stored[UP]
    expected = codes.float() * torch.kron(scales, torch.ones(64, 48))[:96, :64]
    assert torch.equal(read_weights(folder)[UP].to(torch.float32), expected)


@pytest.mark.parametrize("scale_shape", [lambda rows: (), lambda rows: (rows,), lambda rows: (rows, 1)])
def test_a_scale_for_the_tensor_or_each_output_and_none_for_activations(scale_shape, tmp_path):
    plain = save_tiny_model("llama", tmp_path / "plain", **SIZES)
    folder = shutil.copytree(plain, tmp_path / "fp8")
    stored = to_fp8(folder, lambda shape: random_scales(*scale_shape(shape[0])), "_scale")
    with editing_weights(folder) as weights:
        for name in ("mlp.up_proj.input_scale", "mlp.gate_proj.activation_scale", "self_attn.kv_scale"):
            weights[f"model.layers.0.{name}"] = torch.tensor(3.0)
    expanded = {name: codes.float() * scales.view(-1, 1) for name, (codes, scales) in stored.items()}
    assert_runs(folder, expected_logits(plain, expanded), "fp8")


def test_a_mixture_of_experts_gives_transformers_logits(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 2}
    stored = to_fp8(
        folder := save_tiny_model("qwen3_moe", tmp_path, **SIZES, **experts), by_block(32, 32), block=[32, 32]
    )
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in stored
    assert_close(logits_and_info(folder, kernels="torch")[0], transformers_logits(folder))
    assert logits_and_info(folder)[1].kernels != "torch"


@pytest.mark.parametrize(
    "scales_for",
    [by_block(8, 8), lambda shape: torch.randint(120, 123, (shape[0], shape[1] // 32), dtype=torch.uint8)],
    ids=["small blocks", "exponents"],
)
def test_what_the_kernels_cannot_hold_is_expanded(scales_for, tmp_path):
    to_fp8(folder := save_tiny_model("llama", tmp_path, **SIZES), scales_for)
    assert_close(logits_and_info(folder)[0], transformers_logits(folder))
