"""Checkpoints that the compressed-tensors library writes, against what it expands them to."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from torch.nn.functional import pad

from tailrace import LoadError
from tests.executor.engine.model.formats.checks import (
    assert_runs,
    assert_same_weights,
    bits_per_weight,
    expected_logits,
    read_weights,
)
from tests.executor.engine.model.test_models import make_engine
from tests.tiny_models import edit_settings, editing_weights, load_reference, save_tiny_model

DOWN = "model.layers.1.mlp.down_proj"
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
STATIC = {"num_bits": 8, "strategy": "tensor"}
FLOAT8 = STATIC | {"type": "float"}
SCHEMES = {  # The layout, the weights' scheme, the activations' scheme, and the bits that a weight takes in memory.
    "W4A16": ("pack-quantized", INT4, None, 4.5),
    "W4A16 asymmetric": ("pack-quantized", INT4 | {"symmetric": False, "group_size": 16}, None, 6),
    "W8A16 asymmetric": ("pack-quantized", {"strategy": "channel", "symmetric": False}, None, 9),
    "W4A8": ("int-quantized", INT4, STATIC, 4.5),
    "W8A8": ("int-quantized", {"strategy": "channel"}, STATIC | {"symmetric": False}, 8.5),
    "W8A8 asymmetric by tensor": ("int-quantized", STATIC | {"symmetric": False}, STATIC, 9),
    "FP8 by tensor": ("float-quantized", FLOAT8, FLOAT8, 9),
    "FP8 by channel": ("float-quantized", FLOAT8 | {"strategy": "channel"}, FLOAT8, 9),
    "FP8 by block": ("float-quantized", FLOAT8 | {"strategy": "block", "block_structure": [48, 64]}, FLOAT8, 9),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("plain"), hidden_size=64, intermediate_size=96)


@torch.no_grad()
def compress(plain, folder, layout, weights, activations=None, **settings):
    """Saves the model as the library compresses it, and returns the weights that the library expands that to.

    With no `layout`, the library picks one.
    """
    model = load_reference(plain)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"], **settings))
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for layer in layers.values():
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.data for name, layer in layers.items()}


def calibrate(layer):
    scheme, (outputs, inputs) = layer.quantization_scheme.weights, layer.weight.shape
    rows, columns = scheme.block_structure or (
        outputs if scheme.strategy == "tensor" else 1,
        scheme.group_size or inputs,
    )
    padded = pad(layer.weight, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_stays_small_and_gives_the_librarys_weights_and_their_logits(name, plain, tmp_path):
    *scheme, bits = SCHEMES[name]
    expanded = compress(plain, tmp_path, *scheme)
    weights = read_weights(tmp_path)
    assert len(expanded) == 14
    for layer, expected in expanded.items():
        assert_same_weights(weights[layer], expected)
        assert bits_per_weight(weights[layer]) == bits
    assert assert_runs(tmp_path, expected_logits(plain, expanded), "compressed-tensors").fused


def test_scales_for_the_kv_cache_are_left_out(plain, tmp_path):
    expanded = compress(plain, tmp_path, None, FLOAT8, FLOAT8, kv_cache_scheme=FLOAT8)
    with editing_weights(tmp_path) as weights:
        assert "model.layers.0.self_attn.k_scale" in weights
    assert_runs(tmp_path, expected_logits(plain, expanded), "compressed-tensors")


@pytest.fixture(scope="module")
def packed(plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return folder, compress(plain, folder, "pack-quantized", INT4)


def test_older_files_may_give_each_input_its_group(packed, tmp_path):
    shutil.copytree(packed[0], tmp_path, dirs_exist_ok=True)
    in_order, groups = torch.arange(96) // 32, torch.arange(96) % 3
    with editing_weights(tmp_path) as weights:
        scales = weights[f"{DOWN}.weight_scale"]
        weights[f"{DOWN}.weight_g_idx"] = groups.int()
        weights["model.layers.0.mlp.down_proj.weight_g_idx"] = torch.full((96,), -1, dtype=torch.int32)
    weights, expanded = read_weights(tmp_path), packed[1]
    assert_same_weights(weights[f"{DOWN}.weight"], expanded[f"{DOWN}.weight"] / scales[:, in_order] * scales[:, groups])
    assert_same_weights(*(each["model.layers.0.mlp.down_proj.weight"] for each in (weights, expanded)))


def test_a_shape_that_the_codes_do_not_have_is_refused(packed, tmp_path):
    shutil.copytree(packed[0], tmp_path, dirs_exist_ok=True)
    with editing_weights(tmp_path) as weights:
        weights[f"{DOWN}.weight_shape"][1] = 48
    with pytest.raises(LoadError, match=r"down_proj.weight_packed of \[64, 12\] does not hold weights of \[64, 48\]"):
        make_engine(str(tmp_path))


@pytest.mark.parametrize(
    ("settings", "group", "cause"),
    [
        ({}, {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        ({"format": "marlin-24"}, {"format": None}, "format='marlin-24'"),
        ({}, {"weights": {"num_bits": 3}}, "num_bits=3"),
        ({}, {"weights": {"num_bits": 4, "type": "float"}}, "num_bits=4"),
        ({}, {"weights": {"strategy": "tensor_group"}}, "strategy='tensor_group'"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        ({"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, {}, "transform_config"),
    ],
)
def test_other_settings_are_refused_by_name(settings, group, cause, packed, tmp_path):
    shutil.copytree(packed[0], tmp_path, dirs_exist_ok=True)
    written = json.loads(Path(tmp_path, "config.json").read_text())["quantization_config"]
    groups = {name: each | group for name, each in written["config_groups"].items()}
    edit_settings(tmp_path, quantization_config=written | settings | {"config_groups": groups})
    with pytest.raises(LoadError, match=f"quantized with compressed-tensors and .*{cause}"):
        make_engine(str(tmp_path))
