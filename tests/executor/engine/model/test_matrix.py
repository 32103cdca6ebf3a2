"""Quantized matrices: rounding to them, and stacking and sharding them without changing a weight."""

import random

import gguf
import pytest
import torch

from tailrace_executor.engine.model.matrices.matrix import can_stack, from_codes, shard, stack
from tailrace_executor.engine.model.matrices.rounding import quantize
from tests.executor.engine.routes.test_kernels import random_quantized


def weights(matrix):
    return matrix.to(torch.float32)


@pytest.mark.parametrize(("kind", "theirs", "most"), [("int8", "Q8_0", 1.001), ("int4", "Q4_0", 0.96)])
def test_rounding_loses_no_more_than_llama_cpps_format_of_the_same_size(kind, theirs, most):
    torch.manual_seed(0)
    exact, theirs = torch.randn(64, 1024), gguf.GGMLQuantizationType[theirs]
    blocks, ours = gguf.quantize(exact.numpy(), theirs), quantize(exact, kind)
    assert ours.codes.nbytes + ours.scales.nbytes == blocks.nbytes
    assert (weights(ours) - exact).norm() < most * (torch.from_numpy(gguf.dequantize(blocks, theirs)) - exact).norm()


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_zeros_and_tiny_weights_round_to_zero_and_unusable_ones_are_refused(kind):
    assert not weights(quantize(torch.tensor([[0.0] * 40, [1e-30] * 40]), kind)).any()
    for bad in (torch.nan, torch.inf, 1e9):
        with pytest.raises(ValueError, match=f"not finite, or too large for {kind}"):
            quantize(torch.tensor([[1.0, bad]]), kind)


def test_a_matrix_is_never_rounded_to_more_bits_than_it_has():
    small = quantize(torch.randn(4, 32), "int4")
    assert quantize(small, "int8") is small and quantize(quantize(torch.randn(4, 32), "int8"), "int4").kind == "int4"


@pytest.mark.parametrize("kind", ["int8", "int4", "float8"])
@pytest.mark.parametrize("dimension", [0, 1])
def test_shards_hold_exactly_their_weights(kind, dimension):
    for seed in range(12):
        torch.manual_seed(seed)
        matrix = random_quantized(random.Random(seed), kind, 6, (48, 192, 210)[seed % 3])
        parts = [weights(shard(matrix, dimension, index, 3)) for index in range(3)]
        assert torch.equal(torch.cat(parts, dimension), weights(matrix))


def test_matrices_of_different_integer_formats_stack_exactly():
    torch.manual_seed(0)
    fine = from_codes("int4", torch.randint(16, (3, 64), dtype=torch.uint8), *torch.randn(2, 3, 4), group=16)
    parts = [quantize(torch.randn(5, 64), "int8"), fine, quantize(torch.randn(2, 64), "int4")]
    assert can_stack(parts) and torch.equal(weights(stack(parts)), torch.cat(list(map(weights, parts))))
    shuffled = from_codes("int8", parts[0].codes, parts[0].scales, group=32, order=torch.randperm(64))
    assert not can_stack([fine, shuffled]) and not can_stack([fine, torch.randn(2, 64)])
