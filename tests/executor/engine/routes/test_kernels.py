"""Each kernel against plain torch, on sizes that fill no vector, tile or block evenly."""

import ctypes
import functools
import platform
import random
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_executor.engine.model.experts import Clamp, Expert
from tailrace_executor.engine.model.layers import LayerShape, Weights
from tailrace_executor.engine.model.matrices.matrix import from_codes
from tailrace_executor.engine.model.matrices.rounding import quantize
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.attention import KernelAttention
from tailrace_executor.engine.routes.kernels.experts import PackedExperts
from tailrace_executor.engine.routes.kernels.library import Feature, Library, load, usable_builds
from tailrace_executor.engine.routes.kernels.linear import Packer
from tailrace_executor.engine.routes.kernels.panels import FLOAT_FORMATS
from tailrace_executor.engine.routes.kernels.rewriting import PackedRows
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span
from tailrace_executor.engine.routes.torch_attention import TorchAttention
from tests.executor.engine.routes import builds

ROOT = Path(__file__).parents[4]


@pytest.fixture(scope="module", params=builds.ALL)
def library(request, tmp_path_factory):
    with builds.open_build(request.param, tmp_path_factory.mktemp("kernels")) as library:
        yield library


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
    actual = Packer(library).pack(weight, bias if biased else None, gated=gated)(x)
    torch.testing.assert_close(actual, expected.float(), atol=2e-5, rtol=2e-5)


def test_rounding_does_not_pile_up_over_many_inputs(library):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 16384) / 128, torch.randn(7, 16384)
    error = Packer(library).pack(weight)(x) - x.double() @ weight.double().T
    assert error.std() < 6e-7  # One running sum gives 2e-6.


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_every_finite_sixteen_bit_weight_stays_sixteen_bits_and_exact(library, stored):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(stored).float()
    weight = weight[weight.isfinite()][:, None]
    packed = Packer(library).pack(weight)
    assert packed.struct.format == FLOAT_FORMATS[stored] and torch.equal(packed(torch.ones(1, 1)), weight.T)


def test_one_weight_that_needs_more_bits_keeps_them(library):
    for odd in (1 + 2**-20, torch.inf):
        weight = torch.ones(300_000, 1)
        weight[-1] = odd
        assert torch.equal(Packer(library).pack(weight)(torch.ones(1, 1)), weight.T)


def random_quantized(pick, kind, outputs, inputs):
    """With any of the features that checkpoints have: small groups, offsets, and columns in another order."""
    group = pick.choice([16, 32, 64])
    codes = torch.randint(16 if kind == "int4" else 256, (outputs, inputs), dtype=torch.uint8)
    if kind == "float8":
        codes[codes & 127 == 127] = 0  # NaN.
    shape = outputs, -(-inputs // group)
    scales = torch.randn(shape) / {"int4": 4, "int8": 64, "float8": 100}[kind] / inputs**0.5
    offsets = pick.choice([None, torch.randn(shape) / inputs**0.5]) if kind != "float8" else None
    return from_codes(kind, codes, scales, offsets, group=group, order=pick.choice([None, torch.randperm(inputs)]))


@pytest.mark.parametrize("kind", ["int8", "int4", "float8", "bfloat16"])
@settings(max_examples=30)
@given(
    rows=st.integers(1, 14) | st.just(131),
    inputs=st.integers(1, 130),
    outputs=st.integers(1, 70),
    gated=st.booleans(),
    pick=st.randoms(),
)
def test_narrow_arithmetic_agrees_with_float64(library, kind, rows, inputs, outputs, gated, pick):
    torch.manual_seed(0)
    shape = outputs * (1 + gated), inputs
    matrix = (
        (torch.randn(shape) / inputs**0.5).bfloat16() if kind == "bfloat16" else random_quantized(pick, kind, *shape)
    )
    x, bias, weights = torch.randn(rows, inputs), torch.randn(len(matrix)), matrix.to(torch.float64)
    expected = x.double() @ weights.T + bias
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    packer = Packer(library, torch.bfloat16)
    linear = packer.pack(matrix, bias, gated=gated)
    with packer.without_rounding():
        # A gate multiplies each projection's error by the other's value.
        torch.testing.assert_close(linear(x), expected.float(), atol=4e-3 if gated else 1e-3, rtol=2e-4)
    if not gated:
        # As if every activation moved by 1/127 of the largest, and all in the direction of their weights.
        most_error = (x.abs().amax(1, keepdim=True) / 127) * weights.abs().sum(1)
        assert ((linear(x) - expected).abs() <= most_error + 1e-5).all()


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("pattern", [(1, 1), (-1, -1), (1, -1), (1, 0), (0.503, 0.497), (-0.5, -0.5)])
def test_the_largest_integer_products_do_not_overflow(library, kind, pattern):
    top = 15 if kind == "int4" else 255
    codes = torch.tensor([[top, top], [top, 0], [0, top], [0, 0]], dtype=torch.uint8).repeat(1, 32)
    matrix, x = from_codes(kind, codes, torch.ones(4, 1), group=64), torch.tensor([pattern * 32], dtype=torch.float32)
    error = Packer(library).pack(matrix)(x) - x @ matrix.to(torch.float32).T
    assert error.abs().max() <= 0.01 * top * x.abs().sum()


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 16, 32])
def test_weights_with_the_signs_of_the_activations_do_not_overflow(library, kind, count):
    """Each row has `count` activations of nearly one size, and an output with the largest weights of the same signs."""
    torch.manual_seed(0)
    x = torch.randn(64, 32).sign() * torch.empty(64, 32).uniform_(0.97, 1) * (torch.rand(64, 32).argsort(1) < count)
    top = 15 if kind == "int4" else 255
    matrix = from_codes(kind, (torch.cat([x > 0, x < 0]) * top).to(torch.uint8), torch.ones(128, 1), group=32)
    error = Packer(library).pack(matrix)(x) - x @ matrix.to(torch.float32).T
    assert error.abs().max() <= 0.01 * top * count


def test_an_outlier_costs_only_its_own_group_any_precision(library):
    torch.manual_seed(0)
    weight, x = torch.randn(8, 128), torch.randn(3, 128)
    weight[:, :32], x[:, 5] = 0, 1e4
    matrix = quantize(weight, "int8")
    expected = x @ matrix.to(torch.float32).T
    assert (Packer(library).pack(matrix)(x) - expected).std() < 0.02 * expected.std()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_is_not_rounded_away(library, bad):
    x = torch.zeros(2, 64)
    x[1, 40] = bad
    for matrix in (quantize(torch.ones(4, 64), "int8"), quantize(torch.ones(4, 64), "int4"), torch.ones(4, 64)):
        y = Packer(library, torch.bfloat16).pack(matrix)(x)
        assert not y[0].any() and not y[1].isfinite().any()


@pytest.mark.parametrize("kind", ["int8", "int4", "float8", "float32", "bfloat16", "float16"])
def test_a_packed_matrix_gives_back_its_rows_as_an_embedding(library, kind):
    for seed in range(6):
        torch.manual_seed(seed)
        matrix = torch.randn(70, 67).to(getattr(torch, kind)) if kind[-2:] in ("32", "16") else None
        matrix = random_quantized(random.Random(seed), kind, 70, 67) if matrix is None else matrix
        packed, tokens, rows = Packer(library, torch.bfloat16).pack(matrix), torch.randperm(70), torch.empty(70, 67)
        library.embed(packed.struct, tokens.data_ptr(), 70, rows.data_ptr())
        torch.testing.assert_close(rows, matrix.to(torch.float32)[tokens], atol=1e-7, rtol=1e-6)


FORMATS = ["int8", "int4", "float8", "float32", "bfloat16", "float16"]


def random_expert(pick, kind, size, width):
    def weights(outputs, inputs):
        bias = pick.choice([None, torch.randn(outputs)])
        if kind[-2:] in ("32", "16"):
            return Weights((torch.randn(outputs, inputs) / inputs**0.5).to(getattr(torch, kind)), bias)
        return Weights(random_quantized(pick, kind, outputs, inputs), bias)

    return Expert(weights(2 * width, size), weights(size, width))


def mix_in_float64(experts, clamp, x, chosen, weights):
    def linear(layer, x):
        return x @ layer.weight.to(torch.float64).T + (0 if layer.bias is None else layer.bias)

    y = 0
    for number, expert in enumerate(experts):
        gate, up = linear(expert.gate_up, x.double()).chunk(2, 1)
        if clamp:
            gate, up = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit) + 1
        output = linear(expert.down, gate * (gate * (clamp.alpha if clamp else 1)).sigmoid() * up)
        y += output * (weights * (chosen == number)).sum(1, keepdim=True)
    return y.float()


@pytest.mark.parametrize("kind", [*FORMATS, "mixed"])
def test_experts_agree_with_float64(library, kind):
    for seed, (rows, count, top_k) in enumerate([(1, 5, 3), (0, 2, 1), (2, 1, 1), (9, 7, 2), (14, 4, 4)]):
        pick = random.Random(seed)
        torch.manual_seed(seed)
        size, width, clamp = pick.randint(1, 100), pick.randint(1, 70), Clamp(1.0, 1.7) if seed % 3 == 0 else None
        kinds = pick.choices(FORMATS if kind == "mixed" else [kind], k=count)
        experts = [random_expert(pick, each, size, width) for each in kinds]
        beyond = int(rows > 2)  # Some rows choose an expert twice, and some choose one that does not exist.
        call = torch.randn(rows, size), torch.randint(-beyond, count + beyond, (rows, top_k)), torch.rand(rows, top_k)
        packer = Packer(library, torch.bfloat16)
        with packer.without_rounding():
            actual = PackedExperts(packer, experts, clamp)(*call)
        tolerance = 2e-5 if kind in ("float32", "float16", "float8") else 4e-3
        torch.testing.assert_close(actual, mix_in_float64(experts, clamp, *call), atol=tolerance, rtol=2e-5)


@pytest.mark.parametrize("kind", ["int4", "bfloat16"])
def test_a_row_gets_the_same_bits_from_its_experts_alone_and_among_more_than_fit_a_block(library, kind):
    torch.manual_seed(0)
    experts = [random_expert(random.Random(seed), kind, 1500, 5) for seed in range(3)]
    call = torch.randn(110, 1500), torch.tensor([[2, 0]] * 109 + [[1, 2]]), torch.rand(110, 2)
    packed = PackedExperts(Packer(library, torch.bfloat16), experts)
    together, expected = packed(*call), mix_in_float64(experts, None, *call)
    assert ((together - expected).norm(dim=1) < 0.1 * expected.norm(dim=1).mean()).all()
    for row in (0, 60, 109):
        assert torch.equal(packed(*(each[row : row + 1] for each in call))[0], together[row])


@pytest.mark.parametrize(
    ("features", "fastest"),
    [
        ("", "portable"),
        ("AVX2 AVX_VNNI", "avxvnni"),
        ("AVX2 AVX512", "avx512"),
        ("AVX2 AVX512 AVX512_VNNI AVX512_BF16", "avx512bf16"),
        ("AVX2 AVX_VNNI AVX512 AVX512_VNNI AVX512_BF16 AMX", "avx512vnni"),
    ],
)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several builds")
def test_the_build_follows_the_features_of_the_cpu(features, fastest, monkeypatch):
    monkeypatch.setattr(load("portable"), "cpu_features", lambda: sum(Feature[name].value for name in features.split()))
    assert usable_builds()[-1] == fastest


def test_the_features_of_the_cpu_are_those_that_linux_lists():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    names = ["avx2", "avx_vnni", "avx512bw", "avx512_vnni", "avx512_bf16", "amx_bf16"]
    listed = {feature for feature, name in zip(Feature, names, strict=True) if name in flags}
    assert set(Feature(load("portable").cpu_features())) == listed


def test_kernels_that_are_there_and_do_not_load_are_reported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(f"{load.__module__}._file", lambda build: tmp_path / f"lib{build}.so")
    monkeypatch.setattr(f"{load.__module__}.load", load.__wrapped__)
    assert usable_builds() == () and not caplog.text
    (tmp_path / "libportable.so").write_bytes(b"cut short")
    assert usable_builds() == () and "libportable.so" in caplog.text


@pytest.mark.parametrize("mirror", structs.MIRRORS)
def test_a_struct_that_differs_from_its_mirror_is_refused_at_load(mirror, monkeypatch):
    size = ctypes.sizeof(mirror)
    longer = type(mirror.__name__, (mirror,), {"_fields_": [("added", ctypes.c_int64)]})
    monkeypatch.setattr(f"{load.__module__}.MIRRORS", [longer])
    with pytest.raises(OSError, match=f"struct {mirror.__name__} has {size} bytes in .*, and {size + 8} in Python"):
        Library(load("portable")._name)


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
    with pytest.raises(TypeError, match="3 inputs was given 2"):
        Packer(library).pack(torch.ones(4, 3))(torch.ones(1, 2))
    experts = PackedExperts(Packer(library), [random_expert(random.Random(0), "float32", 3, 4)])
    with pytest.raises(TypeError, match=r"3 inputs were given .* of \[1, 2\]"):
        experts(torch.ones(1, 2), torch.zeros(1, 1), torch.ones(1, 1))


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(8))
def test_attention_over_many_keys_agrees_with_float64_in_each_type_of_cache(library, dtype, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    group, size, window = (1, 2, 3, 4, 5, 7, 8, 9)[seed], pick.choice([16, 48, 80, 22]), pick.choice([None, None, 40])
    cache = KvCache([LayerShape(2 * group, 2, size, size, 0.2, window)], 100, 16, dtype, torch.device("cpu"))
    (keys,), (values,), sinks = cache.keys, cache.values, torch.randn(2 * group)
    keys.normal_(), values.normal_()
    blocks, stops = pick.sample(range(100), 100), (pick.randint(257, 800), pick.randint(40, 200))
    spans = [Span(stops[0] - 1, stops[0], blocks[:50]), Span(stops[1] - 35, stops[1], blocks[50:])]
    query, key, value = (torch.randn(36, heads, size) for heads in (2 * group, 2, 2))
    actual = KernelAttention(library, cache, spans, lambda: None)(query, key, value, 0.2, window, None, sinks)

    written = cache.slot_mapping(spans)
    assert torch.equal(keys[:, written], key.transpose(0, 1).to(dtype))
    assert torch.equal(values[:, written], value.transpose(0, 1).to(dtype))
    rounds_queries = dtype == torch.bfloat16 and library.multiplies_bfloat16()
    for row, (span, stop) in enumerate((each, p + 1) for each in spans for p in range(each.start, each.stop)):
        seen = cache.slot_mapping([Span(max(stop - (window or stop), 0), stop, span.blocks)])
        k, v = (each[:, seen].double().repeat_interleave(group, 0) for each in (keys, values))
        scores = torch.cat([(k @ query[row, :, :, None].double())[..., 0] * 0.2, sinks[:, None]], 1)
        expected = (scores.softmax(1)[:, None, :-1] @ v)[:, 0].float()
        torch.testing.assert_close(actual[row], expected, atol=0.03 if rounds_queries and row else 2e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_to_nearest_even_and_never_to_infinity_in_float16(library, dtype):
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    exact = exact[exact.abs() < 1e30].unique()
    numbers = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.0001, torch.tensor([1e6, -1e6, torch.nan])])
    value = torch.nn.functional.pad(numbers, (0, -len(numbers) % 1001)).view(-1, 1, 1001)
    cache = KvCache([LayerShape(1, 1, 1, 1001, 1, None)], 1, len(value), dtype, torch.device("cpu"))
    zeros = torch.zeros(len(value), 1, 1)
    KernelAttention(library, cache, [Span(0, len(value), [0])], lambda: None)(zeros, zeros, value, 1, 1)
    expected = value.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).transpose(0, 1)
    torch.testing.assert_close(cache.values[0], expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("inputs", [3, 67, 90, 1024])
def test_new_rows_are_rounded_to_int8_exactly_as_loading_does(library, dtype, inputs):
    torch.manual_seed(0)
    old, rows = torch.randn(1074, inputs), torch.randn(1041, inputs)
    rows *= torch.logspace(-9, 4, len(rows))[:, None]  # From scales that round to 0, through subnormal ones.
    rows[0], rows[1] = 0, torch.arange(inputs) % 32 - 15.5
    rows[1, ::32] = 127  # The scale is 1, so every other weight is halfway between two codes.
    rows = rows.to(dtype)
    expected = quantize(torch.cat([old[:5], rows.float(), old[-28:]]), "int8")
    for gated in (False, True):
        packer = Packer(library)
        holder = PackedRows(packer.pack(quantize(old, "int8"), gated=gated), 5, 5 + len(rows))
        assert holder.takes_floats_for_int8()
        holder.write(rows, torch.float32)
        assert torch.equal(holder.linear.panels, packer.pack(expected, gated=gated).panels)
