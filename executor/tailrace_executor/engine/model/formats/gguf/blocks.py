"""Reads a GGUF tensor. A quantized row is a run of blocks, each with the codes and scales of 32 or 256 weights.

The gguf package can only expand blocks to floats. These functions take them apart and leave the codes as they are.
"""

import math
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tailrace_executor.engine.model.matrices.matrix import Matrix, Quantized, from_codes, stack
from tailrace_rpc.gguf.header import TensorEntry

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_PIECE = 1 << 22  # Weights that are taken apart at a time, which bounds the temporaries.


class _Unpacked(NamedTuple):
    """Each has a row for each block. A weight is `code * scale + minimum`, or `(code - middle code) * scale`."""

    codes: Tensor
    scales: Tensor
    minimums: Tensor | None = None


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each run of `run` bytes holds `run` values in its lowest `bits` bits, the next `run` above those, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (packed.view(len(packed), -1, 1, run) >> shifts).bitwise_and_(2**bits - 1).flatten(1)


def _half(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _q4_0(scale: Tensor, codes: Tensor) -> _Unpacked:
    return _Unpacked(_fields(codes, 4, 16), _half(scale))


def _q4_1(scale: Tensor, minimum: Tensor, codes: Tensor) -> _Unpacked:
    return _Unpacked(_fields(codes, 4, 16), _half(scale), _half(minimum))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> _Unpacked:
    return _Unpacked(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(scale))


def _q5_1(scale: Tensor, minimum: Tensor, high: Tensor, low: Tensor) -> _Unpacked:
    return _q5_0(scale, high, low)._replace(minimums=_half(minimum))


def _q8_0(scale: Tensor, signed_codes: Tensor) -> _Unpacked:
    return _Unpacked(signed_codes ^ 128, _half(scale))


# In a K-quant, each group's scale and minimum are small integers, which count a unit that the block shares.
def _q2_k(groups: Tensor, codes: Tensor, scale_unit: Tensor, minimum_unit: Tensor) -> _Unpacked:
    return _Unpacked(_fields(codes, 2, 32), (groups & 15) * _half(scale_unit), (groups >> 4) * -_half(minimum_unit))


def _q3_k(high: Tensor, low: Tensor, scales_low: Tensor, scales_high: Tensor, unit: Tensor) -> _Unpacked:
    scales = _fields(scales_low, 4, 8) | _fields(scales_high, 2, 4) << 4
    return _Unpacked(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, (scales.float() - 32) * _half(unit))


def _q4_k(scale_unit: Tensor, minimum_unit: Tensor, groups: Tensor, codes: Tensor) -> _Unpacked:
    # Scales and minimums have 6 bits. Those of the last four groups keep their top 2 above those of the first four.
    first_scales, first_minimums, last = groups.split(4, 1)
    scales = torch.cat([first_scales & 63, last & 15 | first_scales >> 6 << 4], 1)
    minimums = torch.cat([first_minimums & 63, last >> 4 | first_minimums >> 6 << 4], 1)
    return _Unpacked(_fields(codes, 4, 32), scales * _half(scale_unit), minimums * -_half(minimum_unit))


def _q5_k(scale_unit: Tensor, minimum_unit: Tensor, groups: Tensor, high: Tensor, low: Tensor) -> _Unpacked:
    unpacked = _q4_k(scale_unit, minimum_unit, groups, low)
    return unpacked._replace(codes=unpacked.codes | _fields(high, 1, 32) << 4)


def _q6_k(low: Tensor, high: Tensor, signed_scales: Tensor, unit: Tensor) -> _Unpacked:
    return _Unpacked(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, signed_scales.view(torch.int8) * _half(unit))


class _Layout(NamedTuple):
    unpack: Callable[..., _Unpacked]
    sizes: list[int]  # The bytes of a block that each argument of `unpack` takes.
    bits: int  # Of a code.
    group: int  # The weights that share a scale.
    has_minimums: bool

    @property
    def kept_bits(self) -> int:
        return 4 if self.bits <= 4 else 8


_LAYOUTS = {
    Type.Q4_0: _Layout(_q4_0, [2, 16], bits=4, group=32, has_minimums=False),
    Type.Q4_1: _Layout(_q4_1, [2, 2, 16], bits=4, group=32, has_minimums=True),
    Type.Q5_0: _Layout(_q5_0, [2, 4, 16], bits=5, group=32, has_minimums=False),
    Type.Q5_1: _Layout(_q5_1, [2, 2, 4, 16], bits=5, group=32, has_minimums=True),
    Type.Q8_0: _Layout(_q8_0, [2, 32], bits=8, group=32, has_minimums=False),
    Type.Q2_K: _Layout(_q2_k, [16, 64, 2, 2], bits=2, group=16, has_minimums=True),
    Type.Q3_K: _Layout(_q3_k, [32, 64, 8, 4, 2], bits=3, group=16, has_minimums=False),
    Type.Q4_K: _Layout(_q4_k, [2, 2, 12, 128], bits=4, group=32, has_minimums=True),
    Type.Q5_K: _Layout(_q5_k, [2, 2, 12, 32, 128], bits=5, group=32, has_minimums=True),
    Type.Q6_K: _Layout(_q6_k, [128, 64, 16, 2], bits=6, group=16, has_minimums=False),
}


def check_type(entry: TensorEntry) -> None:
    if entry.type not in FLOAT_TYPES and entry.type not in _LAYOUTS:
        supported = ", ".join(each.name for each in (*FLOAT_TYPES, *_LAYOUTS))
        raise ValueError(
            f"its tensor {entry.name} is {entry.type.name}, which is not supported; the supported types are {supported}"
        )


def bits_in_memory(kind: Type) -> float:
    """What a weight of this type takes once it is read, with its share of the scales."""
    if layout := _LAYOUTS.get(kind):
        return layout.kept_bits + (32 if layout.has_minimums else 16) / layout.group
    return FLOAT_TYPES[kind].itemsize * 8


def read(entry: TensorEntry) -> Matrix:
    """The file is read and not mapped, so its pages never count toward this process's memory."""
    with open(entry.path, "rb") as file:
        file.seek(entry.start)
        if entry.type in FLOAT_TYPES:
            return _read_bytes(file, entry.size).view(FLOAT_TYPES[entry.type]).view(entry.shape)
        rows, inputs = math.prod(entry.shape[:-1]), entry.shape[-1]
        step = max(_PIECE // inputs, 1)
        sizes = (min(step, rows - start) * entry.size // rows for start in range(0, rows, step))
        matrix = stack([_unpack(_read_bytes(file, size), entry.type, inputs) for size in sizes])
    return matrix if len(entry.shape) == 2 else matrix.to(torch.float32).view(entry.shape)


def _read_bytes(file: BinaryIO, size: int) -> Tensor:
    data = torch.empty(size, dtype=torch.uint8)
    if file.readinto(data.numpy()) != size:  # type: ignore[attr-defined]
        raise ValueError("the file is cut short")
    return data


def _unpack(data: Tensor, kind: Type, inputs: int) -> Quantized:
    layout, (_, block_bytes) = _LAYOUTS[kind], GGML_QUANT_SIZES[kind]
    codes, scales, minimums = layout.unpack(*data.view(-1, block_bytes).split(layout.sizes, 1))
    # In `Quantized` the middle code of 4 or 8 bits stands for the offset. Narrower codes move up to surround it.
    middle, groups = 2 ** (layout.bits - 1), inputs // layout.group
    return from_codes(
        "int4" if layout.kept_bits == 4 else "int8",
        codes.add_(2 ** (layout.kept_bits - 1) - middle).reshape(-1, inputs),
        scales.reshape(-1, groups),
        None if minimums is None else (minimums + middle * scales).reshape(-1, groups),
        group=layout.group,
    )
