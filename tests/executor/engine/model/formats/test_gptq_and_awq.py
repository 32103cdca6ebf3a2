"""GPTQ and AWQ, against layers that AutoGPTQ and AutoAWQ packed and expanded (see make_packed_layers.py)."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tailrace.v1.control_pb2 import WorkerConfig

from tailrace import LLM, LoadError, SamplingParams
from tailrace_executor.engine.model import sizing
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tests.executor.engine.model.formats.checks import (
    PROMPT,
    assert_runs,
    assert_same_weights,
    bits_per_weight,
    distance,
    expected_logits,
    logits_and_info,
    read_weights,
)
from tests.executor.engine.model.test_models import make_engine
from tests.tiny_models import edit_settings, editing_weights, save_tiny_model

LAYERS = load_file(Path(__file__).with_name("packed_layers.safetensors"))
SETTINGS = {
    "gptq-4": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True},
    "gptq-4-asymmetric-act-order": {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True},
    "gptq-4-short-last-group": {"quant_method": "gptq", "bits": 4, "group_size": 48, "desc_act": True},
    "gptq-8-asymmetric-by-row": {"quant_method": "gptq", "bits": 8, "group_size": -1},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
}
BITS = dict(zip(SETTINGS, (4.5, 6, 6, 9, 5), strict=True))
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A Llama whose projections are all 64 x 64."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_key_value_heads": 4}
    return save_tiny_model("llama", tmp_path_factory.mktemp("plain"), **sizes)


def pack(plain, folder, scheme, ending="_proj.weight", **settings):
    """Copies the model with the packed layer in each projection. Also returns the weights that those stand for."""
    folder = str(shutil.copytree(plain, folder, dirs_exist_ok=True))
    with editing_weights(folder) as weights:
        expanded = {name: LAYERS[f"{scheme}.expected"].float() for name in weights if name.endswith(ending)}
        for name in expanded:
            put_layer(weights, name.removesuffix(".weight"), scheme)
    edit_settings(folder, quantization_config=SETTINGS[scheme] | settings)
    return folder, expanded


def put_layer(weights, module, scheme):
    weights.pop(f"{module}.weight", None)
    for part in ("qweight", "qzeros", "scales", "g_idx"):
        if f"{scheme}.{part}" in LAYERS:
            weights[f"{module}.{part}"] = LAYERS[f"{scheme}.{part}"].clone()


@pytest.mark.parametrize("scheme", SETTINGS)
def test_a_scheme_stays_small_and_gives_its_librarys_weights_and_their_logits(scheme, plain, tmp_path):
    folder, expanded = pack(plain, tmp_path, scheme)
    matrix = read_weights(folder)[f"{UP}.weight"]
    assert_same_weights(matrix, expanded[f"{UP}.weight"])
    assert bits_per_weight(matrix) == BITS[scheme]
    assert assert_runs(folder, expected_logits(plain, expanded), SETTINGS[scheme]["quant_method"]).fused


@pytest.mark.parametrize("key", ["checkpoint_format", "format"])
def test_gptq_v2_stores_the_zero_points_themselves(key, plain, tmp_path):
    folder, expanded = pack(plain, tmp_path, "gptq-8-asymmetric-by-row", **{key: "gptq_v2"})
    with editing_weights(folder) as weights:
        weights[f"{UP}.qzeros"].view(torch.uint8).add_(1)
    assert_same_weights(read_weights(folder)[f"{UP}.weight"], expanded[f"{UP}.weight"])


def test_gptq_v1_stores_a_zero_point_of_0_as_the_highest_code(plain, tmp_path):
    folder, expanded = pack(plain, tmp_path, "gptq-4")
    with editing_weights(folder) as weights:
        weights[f"{UP}.qzeros"][0, 0] |= 15
    expected = expanded[f"{UP}.weight"].clone()
    expected[0, :32] += 8 * LAYERS["gptq-4.scales"][0, 0]  # Its zero point was 8.
    assert_same_weights(read_weights(folder)[f"{UP}.weight"], expected)


def test_gptq_layers_may_differ_lack_g_idx_and_have_a_bias_of_zeros(plain, tmp_path):
    dynamic = {r"+:.*\.1\.mlp\.up_proj": {"bits": 8, "group_size": -1}, r"-:.*lm_head": {}}
    folder, expanded = pack(plain, tmp_path, "gptq-4", dynamic=dynamic)
    with editing_weights(folder) as weights:
        put_layer(weights, UP, "gptq-8-asymmetric-by-row")
        del weights[f"{UP}.g_idx"]
        weights[f"{UP}.bias"] = torch.zeros(64)
    expanded[f"{UP}.weight"] = LAYERS["gptq-8-asymmetric-by-row.expected"]
    assert_runs(folder, expected_logits(plain, expanded), "gptq")


def test_gpt2s_transposed_layers_are_right_in_gptq_and_refused_in_awq(tmp_path):
    plain = save_tiny_model("gpt2", tmp_path / "plain", hidden_size=64)
    folder, expanded = pack(plain, tmp_path / "gptq", "gptq-4", "attn.c_proj.weight")
    assert_runs(folder, expected_logits(plain, {name: weight.T for name, weight in expanded.items()}), "gptq")
    with pytest.raises(LoadError, match="awq is not supported for a model with Conv1D"):
        make_engine(pack(plain, tmp_path / "awq", "awq", "attn.c_proj.weight")[0])


def test_a_pickle_is_read_too(plain, tmp_path):
    folder, expanded = pack(plain, tmp_path, "awq")
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert distance(logits_and_info(folder, kernels="torch")[0], expected_logits(plain, expanded)) < 0.003


@pytest.mark.warm_start
def test_two_ranks_split_layers_in_act_order(plain, tmp_path):
    folder, expanded = pack(plain, tmp_path, "gptq-4-asymmetric-act-order")
    with LLM(folder, skip_tokenizer_init=True, tensor_parallel_size=2, device="cpu") as llm:
        output = llm.generate(PROMPT, SamplingParams(max_tokens=1, return_context_logits=True))
        assert llm.info.quantization == "gptq"
        assert distance(output.context_logits, expected_logits(plain, expanded)) < 0.05


def test_the_size_counts_codes_in_the_layers_and_floats_elsewhere(plain, tmp_path, monkeypatch):
    folder, _ = pack(plain, tmp_path, "gptq-8-asymmetric-by-row")
    body = 14 * 64 * 64
    size = int(body * 8.5 / 8) + (Checkpoint(WorkerConfig(model=folder)).parameters - body) * 4
    monkeypatch.setattr(sizing, "available_memory", lambda: size)
    make_engine(folder)
    monkeypatch.setattr(sizing, "available_memory", lambda: size - 1)
    with pytest.raises(LoadError, match="too little memory: the model in gptq"):
        make_engine(folder)


@pytest.mark.parametrize(
    ("scheme", "settings", "cause"),
    [
        ("gptq-4", {"bits": 3}, "gptq and bits=3, which is not supported; bits can be 4 or 8"),
        ("gptq-4", {"dynamic": {"+:.*": {"bits": 2}}}, "bits=2"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-4", {"is_marlin_format": True}, "checkpoint_format='marlin'"),
        ("gptq-4", {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        ("gptq-4", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq-4", {"dynamic": ["all"]}, "quantization_config is not what gptq writes"),
        ("gptq-4", {"quant_method": "auto-round"}, "quantized with auto-round"),
        ("gptq-4", {"quant_method": None, "load_in_4bit": True}, "quantized with bitsandbytes"),
        ("awq", {"version": "gemv"}, "awq and version='gemv'"),
        ("awq", {"backend": "llm-awq"}, "backend='llm-awq'"),
        ("awq", {"bits": 8}, "bits=8"),
        ("awq", {"quant_method": "gptq"}, r"has the shape \[8, 512\]|bits=32"),
    ],
)
def test_other_settings_are_refused_by_name(scheme, settings, cause, plain, tmp_path):
    with pytest.raises(LoadError, match=cause):
        make_engine(pack(plain, tmp_path, scheme, **settings)[0])


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        (
            "g_idx",
            torch.zeros_like,
            "up_proj.weight cannot be read: its g_idx does not put 64 inputs into groups of 32",
        ),
        ("scales", lambda scales: scales[:, :8], "up_proj.weight cannot be read: zero points of"),
        ("scales", lambda scales: scales / 0, "up_proj.weight cannot be read: a scale .* is not finite"),
        ("qweight", torch.Tensor.float, "up_proj.qweight is float32"),
        ("qzeros", None, "would run without 3 .* such as .*up_proj.g_idx"),
        ("weight", lambda _: torch.ones(64, 64), "up_proj.weight both as floats and quantized"),
    ],
)
def test_a_damaged_layer_is_named(part, change, cause, plain, tmp_path):
    folder, _ = pack(plain, tmp_path, "gptq-4")
    with editing_weights(folder) as weights:
        old = weights.pop(f"{UP}.{part}", None)
        if change:
            weights[f"{UP}.{part}"] = change(old)
    with pytest.raises(LoadError, match=cause):
        make_engine(folder)


def test_another_methods_name_an_adapter_and_missing_weights_are_refused(plain, tmp_path):
    folder, _ = pack(plain, tmp_path, "awq")
    with pytest.raises(LoadError, match=r"quantization='gptq' is neither .* quantized with awq"):
        make_engine(folder, quantization="gptq")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=r"has no model\.safetensors"):
        make_engine(folder)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(LoadError, match="cannot be merged into awq"):
        make_engine(folder)
