"""GGUF files: their blocks against the gguf package, and their models against transformers."""

import random
import shutil
import struct
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from tailrace.v1.control_pb2 import WorkerConfig

from tailrace import LLM, LoadError, LoRARequest, SamplingParams
from tailrace_executor.engine.model import sizing
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.formats.gguf import blocks
from tailrace_executor.engine.model.loading import load_model
from tailrace_executor.engine.model.precision import pick_precision
from tailrace_executor.tokenizer import Tokenizer
from tailrace_rpc.gguf.header import read_header
from tests.adapters import load_adapted, save_adapter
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
from tests.executor.engine.model.formats.gguf_files import encode, write_file, write_model
from tests.executor.engine.model.test_models import make_engine
from tests.serving import tailrace
from tests.tiny_models import WINDOW, assert_close, load_reference, save_tiny_model

BITS = {"Q4_0": 4.5, "Q4_1": 5, "Q5_0": 8.5, "Q5_1": 9, "Q8_0": 8.5}
BITS |= {"Q2_K": 6, "Q3_K": 5, "Q4_K": 5, "Q5_K": 9, "Q6_K": 9}
# As in llama.cpp's mixes, the layers that the fused route merges differ in type.
MIX = {"attn_v": Type.Q6_K, "attn_k": Type.Q5_K, "ffn_gate": Type.Q3_K, "ffn_up": Type.Q2_K, "ffn_down": Type.Q5_0}
MIX |= {"token_embd": Type.Q8_0, "": Type.Q4_K}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A quantized Llama with a tied head, and the logits of its weights."""
    folder = tmp_path_factory.mktemp("mixed")
    sizes = {"hidden_size": 256, "intermediate_size": 64, "head_dim": 64, "initializer_range": 0.05}
    plain = save_tiny_model("llama", folder / "plain", tie_word_embeddings=True, **sizes)
    expanded = write_model(plain, path := str(folder / "tiny-Q4_K_M.gguf"), types=MIX)
    return path, expected_logits(plain, expanded)


@pytest.mark.parametrize("name", BITS)
def test_blocks_stay_small_and_hold_the_gguf_packages_weights(name, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_PIECE", 3 * 512)
    data = encode(np.random.default_rng(0).normal(0, 0.1, (7, 512)).astype(np.float32), kind := Type[name])
    path = write_file(tmp_path / "one.gguf", "llama", {}, {"one": (data, kind)})
    matrix, expected = blocks.read(read_header([path]).tensors["one"]), torch.tensor(gguf.dequantize(data, kind))
    assert_same_weights(matrix, expected)
    if name.endswith("_0"):  # Their scales are float16 already.
        assert torch.equal(matrix.to(torch.float32), expected)
    assert bits_per_weight(matrix) == blocks.bits_in_memory(kind) == BITS[name]


def test_a_mix_of_types_gives_the_logits_of_its_weights(mixed):
    info = assert_runs(*mixed, "gguf")
    assert (info.fused, info.end_token_ids) == (True, (2, 4))
    assert make_engine(mixed[0], dtype="auto").info.kv_cache_dtype == "bfloat16"
    assert mixed[0] not in Path("/proc/self/maps").read_text()


def test_for_cuda_the_weights_are_expanded(mixed):
    checkpoint = Checkpoint(config := WorkerConfig(model=mixed[0], dtype="float32", kv_cache_config={"dtype": "auto"}))
    precision = pick_precision(config, checkpoint, torch.device("cuda"))
    model, _ = load_model(checkpoint, precision, False, lambda stage: None)
    assert type(model.module.lm_head) is torch.nn.Linear
    assert model.module.lm_head.weight is model.module.model.embed_tokens.weight
    assert distance(model.reference_logits([PROMPT])[0], mixed[1]) < 0.003


@pytest.mark.parametrize(("name", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_a_file_of_floats_runs_in_float32(name, dtype, tiny_llama, tmp_path):
    expanded = write_model(tiny_llama, path := tmp_path / "floats.gguf", types={"": Type[name]})
    assert read_weights(path)["lm_head.weight"].dtype == dtype
    logits, info = logits_and_info(path, dtype="auto", quantization="gguf")
    assert (info.quantization, info.kv_cache_dtype) == ("", "float32")
    assert_close(logits, expected_logits(tiny_llama, expanded))
    assert make_engine(str(path), quantization="int8").info.quantization == "int8"


def rope(kind, **more):
    return {"rope_type": kind, "rope_theta": 100.0, **more}


SLIDING = {"attention.sliding_window": WINDOW}
ARCHITECTURES = {  # The family in transformers, its settings, and what llama.cpp's converter writes for those.
    "llama": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": rope("linear", factor=2.0)},
        {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0, "rope.dimension_count": 8, "vocab_size": 160},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": False, "layer_types": None}, {"attention.key_length": None}),
    "qwen3": (
        "qwen3",
        {"head_dim": 16, "rope_parameters": rope("yarn", factor=4.0, original_max_position_embeddings=64)},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64},
    ),
    "gemma2": (
        "gemma2",
        {"query_pre_attn_scalar": 8, "final_logit_softcapping": 3.0},
        SLIDING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 8, "num_hidden_layers": 6, "layer_types": None},
        SLIDING,
    ),
    "phi3": (
        "phi3",
        {"rope_parameters": rope("default", partial_rotary_factor=0.5)},
        SLIDING | {"rope.dimension_count": 4, "rope.scaling.original_context_length": 256},
    ),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_architecture_gives_transformers_logits(architecture, tmp_path):
    family, changes, settings = ARCHITECTURES[architecture]
    plain = save_tiny_model(family, tmp_path / "plain", **changes)
    write_model(plain, path := tmp_path / "F32.gguf", architecture, settings=settings)
    assert_close(logits_and_info(path, kernels="torch")[0], expected_logits(plain))
    expanded = write_model(plain, path, architecture, {"attn_": Type.Q4_0, "embd": Type.Q8_0}, settings)
    assert distance(logits_and_info(path)[0], expected_logits(plain, expanded)) < 0.05


def test_llama_3s_scaling_comes_from_a_tensor(tmp_path):
    scaling = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
    plain = save_tiny_model("llama", tmp_path / "plain", rope_parameters=scaling)
    divisors = 100.0 ** -(torch.arange(4) / 4) / load_reference(plain).model.rotary_emb.inv_freq
    write_model(plain, path := tmp_path / "scaled.gguf", extra={"rope_freqs.weight": divisors.tolist()})
    logits, info = logits_and_info(path)
    assert info.fused and info.max_seq_len == 256
    assert_close(logits, expected_logits(plain))


def test_phi3s_longrope_comes_from_two_tensors(tmp_path):
    short, long = [1.0, 2.0, 3.0, 4.0], [2.0, 4.0, 8.0, 16.0]
    scaling = rope("longrope", short_factor=short, long_factor=long, attention_factor=1.25)
    plain = save_tiny_model("phi3", tmp_path / "plain", rope_parameters=scaling, original_max_position_embeddings=64)
    settings = SLIDING | {"rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": 1.25}
    extra = {"rope_factors_short.weight": short, "rope_factors_long.weight": long}
    write_model(plain, path := tmp_path / "scaled.gguf", "phi3", settings=settings, extra=extra)
    assert_close(logits_and_info(path, max_seq_len=64)[0], expected_logits(plain))
    with pytest.raises(LoadError, match="max_seq_len"):
        make_engine(str(path))


def test_a_split_file_needs_all_its_parts(tiny_llama, tmp_path):
    write_model(tiny_llama, tmp_path / "split.gguf", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    assert_close(logits_and_info(first)[0], expected_logits(tiny_llama))
    with pytest.raises(LoadError, match="one of 3 parts"):
        make_engine(str(shutil.copy(first, tmp_path / "renamed.gguf")))
    second.unlink()
    with pytest.raises(LoadError, match=r"split-00002-of-00003\.gguf is missing"):
        make_engine(str(first))


def test_the_size_is_that_of_the_weights_in_memory(mixed, monkeypatch):
    weights = read_weights(mixed[0]).values()
    size = sum(bits_per_weight(each) * len(each) * each.inputs / 8 for each in weights if len(each.shape) == 2)
    monkeypatch.setattr(sizing, "available_memory", lambda: int(size * 1.01))
    make_engine(mixed[0])
    monkeypatch.setattr(sizing, "available_memory", lambda: int(size * 0.99))
    with pytest.raises(LoadError, match="too little memory: the model in gguf"):
        make_engine(mixed[0])


@pytest.mark.warm_start
def test_the_sdk_chats_with_the_files_tokenizer_on_two_ranks(mixed):
    path, expected = mixed
    with LLM(Path(path), tensor_parallel_size=2, device="cpu") as llm:
        assert (llm.info.quantization, llm.info.has_chat_template) == ("gguf", True)
        output = llm.generate(PROMPT, SamplingParams(max_tokens=1, return_context_logits=True))
        assert distance(output.context_logits, expected) < 0.05
        output = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=4))
        assert output.prompt_token_ids == [3, 6, 4]
        assert llm.tokenizer.encode("hi") == llm.generate("hi", SamplingParams(max_tokens=1)).prompt_token_ids == [1, 6]


@pytest.mark.warm_start
def test_an_adapter_for_the_original_model_applies(tiny_llama, tmp_path):
    write_model(tiny_llama, path := tmp_path / "tiny.gguf")
    adapter = save_adapter(tiny_llama, tmp_path / "adapter")
    params = SamplingParams(max_tokens=1, return_context_logits=True)
    with LLM(path) as llm:
        output = llm.generate(PROMPT, params, lora_request=LoRARequest("adapter", 1, adapter))
        assert_close(output.context_logits, load_adapted(tiny_llama, adapter)(torch.tensor([PROMPT])).logits[0])


@pytest.mark.warm_start
def test_the_command_line_generates(mixed):
    result = tailrace("generate", "--model", mixed[0], "--max-tokens", 8, "hi")
    assert result.returncode == 0 and result.stdout.strip(), result.stderr


@pytest.fixture
def cached_repository(mixed, tiny_llama, tmp_path, monkeypatch):
    """The files of org/repo, in a Hugging Face cache that is used offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--org--repo", "0" * 40
    (folder := repository / "snapshots" / commit / "big").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    write_model(tiny_llama, folder / "tiny-f16.gguf", split_max_tensors=16)
    for name in ("tiny-Q4_K_M", "tiny-BF16", "mmproj-F16", "tiny-Q8_0", "other.Q8_0"):
        shutil.copy(mixed[0], folder.parent / f"{name}.gguf")


@pytest.mark.usefixtures("cached_repository")
def test_a_repository_is_named_with_a_file_or_a_type():
    split = ("org/repo:F16", "org/repo/big/tiny-f16-00001-of-00002.gguf")
    for name in ("org/repo:Q4_K_M", "org/repo:q4_k_m", "org/repo/tiny-Q8_0.gguf", *split):
        config = WorkerConfig(model=name)
        assert Checkpoint(config).quantization == ("" if name in split else "gguf")
        assert Tokenizer(name, config).encode("hi", add_special_tokens=True) == [1, 6]
    with pytest.raises(LoadError, match="org/repo has no such GGUF file"):
        make_engine("org/repo:Q4_K")
    with pytest.raises(LoadError, match=r"could mean other\.Q8_0\.gguf or tiny-Q8_0\.gguf"):
        make_engine("org/repo:Q8_0")


def test_a_file_is_known_by_its_start_and_a_folder_or_a_missing_file_is_explained(mixed, tmp_path):
    assert make_engine(str(shutil.copy(mixed[0], tmp_path / "blob"))).info.quantization == "gguf"
    with pytest.raises(LoadError, match="there is no file"):
        make_engine(str(tmp_path / "absent.gguf"))
    with pytest.raises(LoadError, match=r"name its file, such as .*tiny-Q4_K_M\.gguf"):
        make_engine(str(Path(mixed[0]).parent))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "granite"}, "GGUF architecture, 'granite', is not supported"),
        ({"settings": {"expert_count": 8}}, "llama.expert_count = 8, which is not supported"),
        ({"settings": {"attention.causal": False}}, "llama.attention.causal = False"),
        ({"settings": {"logit_scale": 2.0}}, "llama.logit_scale = 2.0"),
        ({"settings": {"rope.scaling.type": "spiral"}}, "rope.scaling.type = 'spiral'"),
        ({"settings": {"rope.dimension_count": 4}}, "rope.dimension_count = 4"),
        ({"settings": {"attention.head_count": [4, 2]}}, r"head_count = \[4, 2\]"),
        ({"settings": {"attention.head_count": 0}}, "head_count = 0"),
        ({"settings": {"block_count": None}}, "has no llama.block_count"),
        ({"settings": {"block_count": 3}}, "lacks 9 weights"),
        ({"settings": {"block_count": 1 << 30}}, "too few for its"),
        ({"settings": {"feed_forward_length": 64}}, r"down_proj.weight has the shape \[32, 48\]"),
        ({"extra": {"blk.0.attn_q.scale": [2.0]}}, "no place for its tensor blk.0.attn_q.scale"),
        ({"extra": {"rope_freqs.weight": [1.0]}}, "rope_freqs.weight"),
        ({"types": {"attn_q": Type.MXFP4}}, "blk.0.attn_q.weight is MXFP4, which is not supported"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_would_run_wrong_is_refused_by_name(options, cause, tiny_llama, tmp_path):
    write_model(tiny_llama, path := tmp_path / "other.gguf", **options)
    with pytest.raises(LoadError, match=cause):
        make_engine(str(path))


def test_a_damaged_file_is_a_load_error(mixed, tmp_path):
    whole, path = Path(mixed[0]).read_bytes(), tmp_path / "damaged.gguf"
    cases = [(b"", "not a GGUF file"), (b"version https://git-lfs", "starts with b'version ', as a Git LFS")]
    cases += [(whole[:size], "cut short") for size in (6, 20, 900, 5000, len(whole) - 40)]
    for key in (b"tokenizer.ggml.tokens", b"tokenizer.ggml.scores"):
        count = whole.index(key) + len(key) + 8
        cases.append((whole[:count] + struct.pack("<Q", 1 << 60) + whole[count + 8 :], "damaged"))
    scale = read_header([mixed[0]]).tensors["token_embd.weight"].start
    cases.append((whole[:scale] + b"\xff\xff" + whole[scale + 2 :], "token_embd.weight cannot be read: .* not finite"))
    for data, cause in cases:
        path.write_bytes(data)
        with pytest.raises(LoadError, match=cause):
            make_engine(str(path))


def test_a_changed_byte_in_the_header_raises_nothing_but_a_load_error(mixed, tmp_path):
    whole, pick, refused = Path(mixed[0]).read_bytes(), random.Random(0), 0
    config = WorkerConfig(model=str(path := tmp_path / "damaged.gguf"))
    for place in pick.sample(range(min(each.start for each in read_header([mixed[0]]).tensors.values())), 100):
        path.write_bytes(whole[:place] + pick.randbytes(1) + whole[place + 1 :])
        try:
            Checkpoint(config), Tokenizer(config.model, config)
        except LoadError:
            refused += 1
    assert refused > 20
