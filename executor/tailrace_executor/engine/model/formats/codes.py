"""The arithmetic that the safetensors formats share: packed codes, grids of scales, zero points and act-order."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from tailrace_executor.engine.model.matrices.matrix import Kind, Quantized, from_codes

INTEGER_KINDS: dict[int, Kind] = {4: "int4", 8: "int8"}


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Spreads each row of int32 words into one uint8 for each code. A word's lowest bits come first."""
    packed = words.flatten().view(torch.uint8).view(len(words), -1)
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def with_zero_points(
    bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int, group_of_input: Tensor | None = None
) -> Quantized:
    """Weights of `(code - zero) * scale`, with unsigned codes and zeros. With no zeros, the middle code stands for 0.

    With act-order, `group_of_input` scatters each group over the inputs. The columns are then sorted by group.
    """
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError(f"zero points of {list(zeros.shape)} do not fit scales of {list(scales.shape)}")
    offsets = None if zeros is None else (2 ** (bits - 1) - zeros.float()) * scales.float()
    order = None
    if group_of_input is not None:
        in_order = torch.arange(codes.shape[1]) // group
        groups, columns = group_of_input.long().sort(stable=True)
        if not torch.equal(groups, in_order):
            raise ValueError(f"its g_idx does not put {codes.shape[1]} inputs into groups of {group}")
        if not torch.equal(group_of_input.long(), in_order):
            codes, order = codes.index_select(1, columns), columns
    return from_codes(INTEGER_KINDS[bits], codes, scales, offsets, group=group, order=order)


def grid_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of scales as [blocks of rows, blocks of columns]. Those by tensor or by channel may lack dimensions."""
    return (*shape, 1, 1)[:2] if len(shape) < 2 else shape


def block_size(length: int, count: int, stated: Collection[int]) -> int:
    """The size of the `count` blocks that cover `length`. If it is one of the `stated` sizes, the last may be short."""
    if count in (1, length):
        return length // count
    if fitting := {size for size in stated if size > 0 and math.ceil(length / size) == count}:
        if len(fitting) > 1:
            raise ValueError(f"its {count} scales for {length} weights fit blocks of each size in {sorted(fitting)}")
        return fitting.pop()
    if not count or length % count:
        raise ValueError(f"{count} scales do not fit {length} weights")
    return length // count


def for_each_row(grid: Tensor, rows: int, stated: Collection[int]) -> Tensor:
    """Repeats the scales or zero points of each block of rows, to give [rows, blocks of columns]."""
    grid = grid.reshape(grid_shape(tuple(grid.shape)))
    return grid.repeat_interleave(block_size(rows, len(grid), stated), 0)[:rows]
