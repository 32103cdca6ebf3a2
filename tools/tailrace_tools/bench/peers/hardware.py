"""Measures the CPU's arithmetic rate at each precision, and its memory bandwidth.

The products run in oneDNN, which torch includes. Torch's default for float32 is MKL, which reaches half the rate on
AMD. Each figure is the best of several ways and many tries, since interference can only make a try slower.
"""

import contextlib
import math
import platform
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

# Rows, inputs and outputs. The first stays in the cache of a few cores; the second has work for many.
_SHAPES = ((512, 1024, 1024), (2048, 2048, 2048))
_STREAM_BYTES = 1 << 30  # Several times the largest caches.
_SECONDS_EACH = 0.25

# Sets up an operation, and returns a call that runs it.
_Way = Callable[[], Callable[[], object]]


@dataclass(frozen=True)
class Hardware:
    """Arithmetic is in operations per second, of which a multiply-add is two. 0 means that torch cannot run it."""

    float32: float
    bfloat16: float
    int8: float
    bandwidth: float  # Bytes read per second.

    def __str__(self) -> str:
        rates = {"float32": self.float32, "bfloat16": self.bfloat16, "int8": self.int8}
        listed = ", ".join(f"{rate / 1e9:,.0f} in {name}" for name, rate in rates.items() if rate)
        return f"{self.bandwidth / 1e9:.1f} GB/s; GOP/s: {listed}"


def describe_cpu() -> str:
    """The CPU's name and the features that decide a comparison. A virtual machine's name alone says little."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    present = fields.get("flags", fields.get("Features", "")).split()
    telling = "avx2 avx_vnni avx512f avx512_vnni avx512_bf16 amx_bf16 amx_int8 asimddp i8mm bf16 sve".split()  # noqa: SIM905
    return ", ".join([name, f"{torch.get_num_threads()} threads", *(each for each in telling if each in present)])


@torch.inference_mode()
def measure_hardware() -> Hardware:
    return Hardware(
        float32=_arithmetic_rate(partial(_packed_product, torch.float32), partial(_plain_product, torch.float32)),
        bfloat16=_arithmetic_rate(partial(_packed_product, torch.bfloat16)),
        int8=_arithmetic_rate(_packed_int8_product),
        bandwidth=_bandwidth(),
    )


def _arithmetic_rate(*products: Callable[[int, int, int], Callable[[], object]]) -> float:
    return max(2 * math.prod(shape) / _best_seconds(partial(each, *shape) for each in products) for shape in _SHAPES)


def _plain_product(dtype: torch.dtype, rows: int, inputs: int, outputs: int) -> Callable[[], object]:
    return partial(torch.mm, torch.rand(rows, inputs, dtype=dtype), torch.rand(inputs, outputs, dtype=dtype))


def _packed_product(dtype: torch.dtype, rows: int, inputs: int, outputs: int) -> Callable[[], object]:
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.rand(outputs, inputs, dtype=dtype), rows)
    activations = torch.rand(rows, inputs, dtype=dtype)
    return partial(torch.ops.mkldnn._linear_pointwise, activations, weight, None, "none", [], "")


def _packed_int8_product(rows: int, inputs: int, outputs: int) -> Callable[[], object]:
    activations = torch.randint(0, 128, (rows, inputs), dtype=torch.uint8)
    weight = torch.randint(-64, 64, (outputs, inputs), dtype=torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(weight, [rows, inputs])
    scales, zero_points = torch.ones(outputs), torch.zeros(outputs, dtype=torch.int64)
    operands = (activations, 1.0, 0, packed, scales, zero_points, None)
    return partial(torch.ops.onednn.qlinear_pointwise, *operands, 1.0, 0, torch.float32, "none", [], "")


def _bandwidth() -> float:
    """One sequential read leaves a core waiting on memory. Reading several rows at once keeps more loads in flight."""
    data = torch.ones(_STREAM_BYTES // 4)
    matrix, vector = data.view(-1, 4096), torch.ones(1, 4096)
    ways: list[_Way] = [
        lambda: data.sum,
        lambda: partial(torch.mv, matrix, vector[0]),
        lambda: partial(torch.ops.mkldnn._linear_pointwise, vector, matrix, None, "none", [], ""),
    ]
    return data.nbytes / _best_seconds(ways)


def _best_seconds(ways: Iterable[_Way]) -> float:
    """The shortest run of any of the ways, or infinity if this torch and CPU can run none."""
    best = math.inf
    for way in ways:
        with contextlib.suppress(RuntimeError, AttributeError):
            call = way()
            call()  # oneDNN generates its code on the first call.
            deadline = time.perf_counter() + _SECONDS_EACH
            while (began := time.perf_counter()) < deadline:
                call()
                best = min(best, time.perf_counter() - began)
    return best
