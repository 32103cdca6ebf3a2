"""The torch engine with 16-bit floats and with quantized weights, on each route."""

import subprocess
import sys

import pytest
import torch

from tailrace import LoadError
from tailrace_executor.engine.routes.kernels.library import usable_builds
from tailrace_executor.engine.routes.kernels.linear import Packer
from tests.executor.engine.model.test_models import make_engine, run, some_prompts
from tests.executor.engine.model.tiny_mixtures import load_rounded_mixture
from tests.tiny_models import PRECISIONS, SUPPORTED, assert_near, save_tiny_model

FAMILIES = [(family, "auto") for family in SUPPORTED if family != "llama"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("family", "kernels"), [*FAMILIES, *(("llama", each) for each in ("torch", *usable_builds()))])
def test_a_family_stays_near_transformers_with_the_same_weights(family, kernels, precision, tmp_path, caplog):
    every_expert = {"num_experts_per_tok": 4} if family == "gpt_oss" else {}  # Rounding could change the choice.
    folder, prompts = save_tiny_model(family, tmp_path, **every_expert), some_prompts([32, 1, 14, 17])
    cache = {"max_tokens": 72, "tokens_per_block": 4}  # So that sequences are chunked, cached and preempted.
    options = {"dtype": "auto"} | PRECISIONS[precision]
    engine = make_engine(folder, kernels=kernels, max_num_tokens=11, kv_cache_config=cache, **options)
    fusable = family in ("llama", "mistral", "qwen2", "qwen3", "gpt_oss") and kernels != "torch"
    assert (engine.info.quantization or engine.info.dtype, engine.info.fused) == (precision, fusable)
    assert not caplog.text
    results, _ = run(engine, prompts, context=range(len(prompts)))

    reference = load_rounded_mixture(folder, precision)
    ours = [torch.cat([context, generation[1:]]) for _, context, generation in results]
    sequences = [prompt + tokens[:-1] for prompt, (tokens, *_) in zip(prompts, results, strict=True)]
    assert_near(torch.cat(ours), torch.cat([reference(torch.tensor([each])).logits[0] for each in sequences]))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_sequence_decodes_the_same_alone_and_in_a_batch(tmp_path, precision):
    folder = save_tiny_model("llama", tmp_path, head_dim=16, max_position_embeddings=512)
    options = {"dtype": "auto", "kv_cache_config": {"enable_block_reuse": False}, "max_num_tokens": 512}
    prompts = some_prompts([300, 9, 40])
    alone, batched = (
        run(make_engine(folder, **options | PRECISIONS[precision]), each)[0][0] for each in (prompts[:1], prompts)
    )
    assert torch.equal(alone[2], batched[2])


@pytest.mark.parametrize(
    ("options", "stored", "expected"),
    [
        ({}, "bfloat16", "float32"),
        ({"dtype": "float16"}, "bfloat16", "float16"),
        ({"quantization": "int8"}, "bfloat16", "bfloat16"),
        ({"quantization": "int4"}, "float32", "float16"),
        ({"quantization": "int8", "dtype": "float32"}, "bfloat16", "float32"),
        ({"kv_cache_config": {"dtype": "float16"}}, "bfloat16", "float16"),
        ({"dtype": "bfloat16", "kv_cache_config": {"dtype": "float32"}, "kernels": "torch"}, "float32", "float32"),
    ],
)
def test_the_type_of_the_cache(tmp_path, options, stored, expected):
    engine = make_engine(save_tiny_model("llama", tmp_path, dtype=stored), **{"dtype": "auto"} | options)
    assert engine.info.kv_cache_dtype == expected and engine._runner.cache.keys[0].dtype == getattr(torch, expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantization": "int3"}, "quantization='int3' is neither 'int8', 'int4' .* pass int8 or int4"),
        ({"dtype": "int8"}, "not 'int8'; for integer weights, pass quantization='int8'"),
        ({"quantization": "awq"}, "which is not quantized"),
        ({"kv_cache_config": {"dtype": "fp8"}}, "KV cache's dtype must be one of .* not 'fp8'"),
    ],
)
def test_a_precision_that_does_not_exist_is_refused(tiny_llama, options, cause):
    with pytest.raises(LoadError, match=cause):
        make_engine(tiny_llama, **options)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_the_probe_finds_a_kernel_that_is_off_by_less_than_rounding_could_hide(tiny_llama, monkeypatch, precision):
    real = Packer.merge

    def merge(self, parts, *, gated=False):
        spoiled = [part._replace(bias=torch.full((len(part.weight),), 0.02)) for part in parts]
        return real(self, spoiled if gated else parts, gated=gated)

    monkeypatch.setattr(Packer, "merge", merge)
    with pytest.raises(LoadError, match=r"differ from separate runs, by 0\.0"):
        make_engine(tiny_llama, kernels=usable_builds()[-1], **PRECISIONS[precision])


PEAK_SCRIPT = """
import sys
from tests.executor.engine.model.test_models import make_engine

def status(name):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith(name))

make_engine(sys.argv[1], quantization="int4")  # Imports all that loading needs.
open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
before = status("VmRSS")
make_engine(sys.argv[2], quantization="int4", kv_cache_config={"max_tokens": 256})
print(status("VmHWM") - before)
"""


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_loading_never_holds_the_whole_model_in_floats(tmp_path, family):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 32, "initializer_range": 0.02}
    sizes |= {"num_local_experts": 4, "num_hidden_layers": 8, "num_key_value_heads": 2} if family == "mixtral" else {}
    sizes["layer_types"] = ["full_attention"] * sizes["num_hidden_layers"]
    large = save_tiny_model(family, tmp_path / "large", **sizes, dtype="bfloat16")
    tiny = save_tiny_model(family, tmp_path / "tiny", num_key_value_heads=2)
    command = [sys.executable, "-c", PEAK_SCRIPT, tiny, large]
    packed = (tmp_path / "large/model.safetensors").stat().st_size * 4.5 / 16
    assert int(subprocess.check_output(command)) < 1.25 * packed + (32 << 20)
