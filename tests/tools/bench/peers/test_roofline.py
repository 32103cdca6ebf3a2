"""The hardware limit, on a machine and a model whose figures are round."""

from dataclasses import replace

import pytest

from tailrace_tools.bench.peers.hardware import Hardware
from tailrace_tools.bench.peers.roofline import ModelShape, hardware_limit
from tailrace_tools.bench.peers.workload import Workload
from tailrace_tools.bench.precision import Precision

HARDWARE = Hardware(float32=100e9, bfloat16=0, int8=400e9, bandwidth=10e9)
SHAPE = ModelShape(10**8, head_weights=0, stored_dtype="bfloat16", query_width=1, kv_width=1, windows=(None,))


def limit(name, prompt, count, shape=SHAPE):
    return hardware_limit(HARDWARE, shape, Workload("", [[0] * prompt], [count]), Precision(name))


@pytest.mark.parametrize(("name", "bits"), [("float32", 16), ("F16", 16), ("int8", 8.5), ("Q4_0", 4.5)])
def test_one_stream_is_bound_by_reading_the_weights(name, bits):
    assert limit(name, 1, 100) == pytest.approx(10e9 / (1e8 * bits / 8), rel=1e-3)


@pytest.mark.parametrize(("name", "rate"), [("float32", 100e9), ("bfloat16", 100e9), ("int8", 400e9), ("int4", 400e9)])
def test_a_long_prompt_is_bound_by_the_fastest_arithmetic_that_the_precision_allows(name, rate):
    assert limit(name, 1000, 1) == pytest.approx(rate / (2 * 1e8 * 1000), rel=1e-3)


def test_attention_counts_up_to_each_layers_window():
    shape = replace(SHAPE, body_weights=0, windows=(None, 2))
    keys = (1 + 2 + 3 + 4) + (1 + 2 + 2 + 2)
    assert limit("float32", 4, 1, shape) == pytest.approx(100e9 / (4 * keys))


def test_a_precision_of_unknown_size_has_no_limit():
    assert limit("Q5_K_M", 1, 1) is None
