"""Arranges a weight matrix in the panels that the C kernels read. `kernels/panel.h` gives each format's layout."""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from tailrace_executor.engine.model.matrices.matrix import Matrix, Quantized, row_pieces


class Format(IntEnum):
    """The enum in kernels.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    FLOAT8 = 3
    BFLOAT16_PAIRS = 4
    INT8 = 5
    INT4 = 6


FLOAT_FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}


def narrowest_format(matrix: Matrix) -> Format:
    """The smallest format that holds every weight exactly."""
    if isinstance(matrix, Quantized):
        return Format[matrix.kind.upper()]
    if matrix.dtype in (torch.bfloat16, torch.float16):
        return FLOAT_FORMATS[matrix.dtype]
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(matrix[rows].to(dtype).to(matrix.dtype), matrix[rows]) for rows in row_pieces(matrix)):
            return FLOAT_FORMATS[dtype]
    return Format.FLOAT32


def panel_rows(rows: int, lanes: int, gated: bool) -> Tensor:
    """The matrix's row for each [panel, vector, lane]. The last panel is padded by repeating a row."""
    outputs, per_panel = (rows // 2, lanes) if gated else (rows, 2 * lanes)
    numbers = torch.arange(outputs + -outputs % per_panel).clamp_(max=outputs - 1)
    if gated:
        return torch.stack([numbers.view(-1, lanes), numbers.view(-1, lanes) + outputs], 1)
    return numbers.view(-1, 2, lanes)


def arrange(matrix: Matrix, rows: Tensor, format: Format) -> Tensor:
    """The bytes of the panels that `rows`, a slice of `panel_rows`, describes, as [panel, byte]."""
    selected = matrix[rows.flatten()]
    if isinstance(selected, Quantized):
        return _arrange_quantized(selected, rows.shape)
    if format == Format.BFLOAT16_PAIRS:
        selected = pad(selected.bfloat16(), (0, selected.shape[1] % 2)).view(torch.int32)
    else:
        selected = selected.to(getattr(torch, format.name.lower()))
    order = (0, 3, 2, 1) if format == Format.BFLOAT16 else (0, 3, 1, 2)
    return selected.view(*rows.shape, -1).permute(order).contiguous().flatten(1).view(torch.uint8)


def _arrange_quantized(selected: Quantized, shape: torch.Size) -> Tensor:
    def by_group(values: Tensor) -> Tensor:
        """From [panel, vector, lane, column] to [panel, group, byte]."""
        by_column = values.permute(0, 3, 1, 2).contiguous()
        return by_column.view(len(values), selected.scales.shape[1], -1).view(torch.uint8)

    codes = selected.unpacked_codes().unflatten(0, shape)
    if selected.kind == "int4":
        codes = codes[:, :1] | codes[:, 1:] << 4
    parts = [codes if selected.kind == "float8" else codes.view(torch.int32)]  # Integer codes move in quads.
    parts += [each.unflatten(0, shape) for each in (selected.scales, selected.offsets) if each is not None]
    return torch.cat([by_group(part) for part in parts], 2).flatten(1)
