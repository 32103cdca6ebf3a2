"""Rounds weights to int8 or int4 as they are loaded, with a scale for every 32 weights of a row.

`kernels/store.c` rounds the weights of an update to int8 in the same way. A test keeps the two equal.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tailrace_executor.engine.model.matrices.matrix import GROUP, Kind, Matrix, Quantized, row_pieces

# The values to which int4 tries to map a group's extreme weight. Past -8 it is clipped, and the rest get finer steps.
_INT4_EXTREMES = (-7.0, -7.5, -8.0, -8.5, -9.0)


def quantize(matrix: Matrix, kind: Kind) -> Quantized:
    """`kind` is int8 or int4. A matrix that is in int4, or in `kind` already, is returned as it is."""
    if isinstance(matrix, Quantized) and matrix.kind in (kind, "int4"):
        return matrix
    outputs, inputs = matrix.shape
    columns = inputs + -inputs % GROUP
    codes = torch.empty(outputs, columns // (2 if kind == "int4" else 1), dtype=torch.uint8)
    scales = torch.empty(outputs, columns // GROUP, dtype=torch.float16)
    for rows in row_pieces(matrix):
        groups = pad(matrix[rows].to(torch.float32).contiguous(), (0, columns - inputs)).unflatten(1, (-1, GROUP))
        scales[rows] = _search_int4_scales(groups) if kind == "int4" else groups.abs().amax(2) / 127
        values = groups * _reciprocal(scales[rows, :, None].float())
        if kind == "int4":
            pairs = values.round_().clamp_(-8, 7).add_(8).to(torch.uint8).flatten(1).view(torch.int16)
            codes[rows] = (pairs | pairs >> 4).to(torch.uint8)  # Two neighbouring bytes become the halves of one.
        else:
            codes[rows] = values.round_().clamp_(-128, 127).add_(128).flatten(1)
    if not scales.isfinite().all():
        raise ValueError(f"it has weights that are not finite, or too large for {kind}")
    return Quantized(kind=kind, codes=codes, scales=scales, offsets=None, inputs=inputs)


def _search_int4_scales(groups: Tensor) -> Tensor:
    """For each group, the scale with the least squared error among a few ways to round it."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    # int4 reaches -8 but only +7, so the scale takes the sign that makes the extreme weight's value negative.
    unit = groups * _reciprocal(low.where(-low > high, high))
    gains, scales = [], []
    for extreme in _INT4_EXTREMES:
        values = (unit * extreme).round_().clamp_(-8, 7)
        overlap = (values * groups).sum(2)
        scales.append(overlap * _reciprocal(values.square_().sum(2)))  # The least-squares fit to these values.
        gains.append(overlap * scales[-1])  # How much of the weights' squares that fit explains.
    return torch.stack(scales, 2).gather(2, torch.stack(gains, 2).argmax(2, keepdim=True))[..., 0]


def _reciprocal(values: Tensor) -> Tensor:
    """0 for a group of zeros."""
    return values.reciprocal().nan_to_num_(nan=torch.nan, posinf=0, neginf=0)
