"""Each kernel against plain torch, on sizes that fill no vector, tile or block evenly."""

import ctypes
import functools
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.attention import KernelAttention
from tailrace_executor.engine.routes.kernels.library import Library, load, usable_builds
from tailrace_executor.engine.routes.kernels.linear import PackedLinear
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span
from tailrace_executor.engine.routes.torch_attention import TorchAttention

ROOT = Path(__file__).parents[4]


@pytest.fixture(scope="module", params=[*usable_builds(), "sixteen lanes"])
def library(request, tmp_path_factory):
    """The last has the AVX-512 build's tiles and packing, in instructions that any CPU has."""
    if request.param in usable_builds():
        return load(request.param)
    path = tmp_path_factory.mktemp("kernels") / "wide.so"
    flags = ["-O1", "-shared", "-fPIC", "-fopenmp", "-Wno-psabi", "-DLANES=16"]
    subprocess.run(["cc", *flags, *ROOT.glob("kernels/*.c"), "-lm", "-o", path], check=True)
    return Library(str(path))


@pytest.fixture(scope="module", autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@settings(max_examples=60)
@given(
    rows=st.integers(0, 20) | st.just(131),
    inputs=st.integers(1, 70) | st.just(1100),
    outputs=st.integers(1, 70),
    stored=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    biased=st.booleans(),
    gated=st.booleans(),
)
def test_a_packed_linear_layer_agrees_with_float64(library, rows, inputs, outputs, stored, biased, gated):
    torch.manual_seed(0)
    weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(stored).float()
    x, bias = torch.randn(rows, inputs), torch.randn(len(weight)) * biased
    expected = x.double() @ weight.double().T + bias
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    actual = PackedLinear(library, weight, bias if biased else None, gated=gated)(x)
    torch.testing.assert_close(actual, expected.float(), atol=2e-5, rtol=2e-5)


def test_rounding_does_not_pile_up_over_many_inputs(library):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 16384) / 128, torch.randn(7, 16384)
    error = PackedLinear(library, weight, None)(x) - x.double() @ weight.double().T
    assert error.std() < 6e-7  # One running sum gives 2e-6.


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_every_finite_sixteen_bit_weight_stays_sixteen_bits_and_exact(library, stored):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(stored).float()
    weight = weight[weight.isfinite()][:, None]
    packed = PackedLinear(library, weight, None)
    assert packed._weights.dtype == stored and torch.equal(packed(torch.ones(1, 1)), weight.T)


def test_one_weight_that_needs_more_bits_keeps_them(library):
    for odd in (1 + 2**-20, torch.inf):
        weight = torch.ones(300_000, 1)
        weight[-1] = odd
        assert torch.equal(PackedLinear(library, weight, None)(torch.ones(1, 1)), weight.T)


def test_kernels_that_are_there_and_do_not_load_are_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(f"{load.__module__}._file", lambda build: tmp_path / f"lib{build}.so")
    monkeypatch.setattr(f"{load.__module__}.load", load.__wrapped__)
    assert usable_builds() == () and not caplog.text
    (tmp_path / "libportable.so").write_bytes(b"cut short")
    assert usable_builds() == () and "libportable.so" in caplog.text


@pytest.mark.parametrize("mirror", structs.MIRRORS)
def test_a_struct_that_differs_from_its_mirror_is_refused_at_load(library, mirror, monkeypatch):
    size = ctypes.sizeof(mirror)
    longer = type(mirror.__name__, (mirror,), {"_fields_": [("added", ctypes.c_int64)]})
    monkeypatch.setattr(f"{load.__module__}.MIRRORS", [longer])
    with pytest.raises(OSError, match=f"struct {mirror.__name__} has {size} bytes in .*, and {size + 8} in Python"):
        Library(library._name)


def test_a_library_that_exports_no_sizes_is_refused():
    with pytest.raises(OSError, match="does not export the size of its struct Linear; reinstall"):
        Library("libm.so.6")


def test_every_mirror_is_checked_and_has_the_fields_of_its_c_struct():
    source = re.sub(r"//.*", "", "".join(path.read_text() for path in ROOT.glob("kernels/*.[ch]")))
    bodies = {name: body for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", source)}
    in_c = {
        name: re.findall(r"(\w+)(?:\)\[\w+\])?[,;]", bodies[name])
        for name in re.findall(r"EXPORT_SIZE\((\w+)\);", source)
    }
    assert {mirror.__name__: [name for name, _ in mirror._fields_] for mirror in structs.MIRRORS} == in_c


def test_input_of_the_wrong_width_never_reaches_the_kernel(library):
    with pytest.raises(TypeError, match="3 float32 inputs was given 2"):
        PackedLinear(library, torch.ones(4, 3), None)(torch.ones(1, 2))


def compare_attention(make, seed, device="cpu"):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group, block = pick.choice([1, 2]), pick.choice([1, 3, 4, 40]), pick.choice([1, 5, 32])
    shape = LayerShape(kv_heads * group, kv_heads, *pick.choices([6, 16, 33, 80], [1, 3, 1, 3], k=2), 0.2, None)
    stops = [pick.randint(1, 110) for _ in range(3)]
    free = pick.sample(range(400), 400)
    starts = [stops[0] - 1, max(stops[1] - pick.randint(1, 4 if group == 40 else 70), 0), max(stops[2] - 2, 0)]
    spans = [Span(a, b, [free.pop() for _ in range(-(-b // block))]) for a, b in zip(starts, stops, strict=True)]
    caches = [KvCache([shape], 400, block, torch.float32, torch.device(device)) for _ in range(2)]
    for ours, theirs in zip(*(cache.keys + cache.values for cache in caches), strict=True):
        ours.fill_(torch.nan)  # Whatever is not this sequence's past must not be read.
        for span in spans:
            for position in range(span.start):
                ours[:, span.blocks[position // block] * block + position % block].normal_()
        theirs.copy_(ours)
    sizes = [(shape.heads, shape.key_size), (kv_heads, shape.key_size), (kv_heads, shape.value_size)]
    qkv = [torch.randn(sum(stops) - sum(starts), *size, device=device) for size in sizes]
    sinks = pick.choice([None, torch.randn(shape.heads, device=device)])
    arguments = (*qkv, shape.scaling, pick.choice([None, 1, 7, 60]), pick.choice([None, 2.0]), sinks)
    actual = make(caches[0], spans, lambda: None)(*arguments)
    torch.testing.assert_close(actual, TorchAttention(caches[1], spans, lambda: None)(*arguments), atol=2e-5, rtol=0)
    torch.testing.assert_close(*(cache.keys + cache.values for cache in caches), atol=0, rtol=0, equal_nan=True)


def test_the_attention_kernel_agrees_with_plain_torch(library):
    for seed in range(40):
        compare_attention(functools.partial(KernelAttention, library), seed)


TRITON_SCRIPT = """
import sys
from tailrace_executor.engine import runner
from tailrace_executor.engine.routes.kernels.triton_attention import TritonAttention
from tests.executor.engine.routes.test_kernels import compare_attention
from tests.executor.engine.model.test_models import make_engine

for seed in range(12):
    compare_attention(TritonAttention, seed, sys.argv[1])
runner._pick_kernels = lambda *_: "triton"
assert make_engine(sys.argv[2], sys.argv[1]).info.kernels == "triton"  # It passed the check at load.
"""


def test_the_triton_kernel_agrees_with_plain_torch(tiny_llama):
    """Without a GPU it runs in Triton's interpreter, which is chosen at import."""
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    subprocess.run([sys.executable, "-c", TRITON_SCRIPT, device, tiny_llama], env=environment, cwd=ROOT, check=True)


def test_the_triton_kernel_compiles_for_a_gpu(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from tailrace_executor.engine.routes.kernels.triton_attention import _attend

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = 5 * ["*bf16"] + 2 * ["*i64"] + ["fp32", "i32", "i32"] + 9 * ["constexpr"]
    constants = dict(zip(_attend.arg_names[10:], (30.0, 9, 3, 64, 64, 64, 32, 32, 32), strict=True))
    source = triton.compiler.ASTSource(_attend, dict(zip(_attend.arg_names, types, strict=True)), constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
