"""Linear layers whose weights are packed for the C kernels, in the fewest bits that lose nothing."""

import torch
from torch import Tensor

from tailrace_executor.engine.routes.kernels.library import Library, Linear, address

_FORMATS = (torch.float32, torch.bfloat16, torch.float16)  # In the order of the C enum.
_PIECE = 1 << 18  # Elements converted at a time, so that they stay in the processor's cache.


class PackedLinear(torch.nn.Module):
    """float32 in and out. If `gated`, the weight's rows are gates and then values, and it gives silu(gate) * value."""

    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> None:
        super().__init__()
        self._library = library
        self.inputs, self.outputs = weight.shape[1], len(weight) // (2 if gated else 1)
        lanes = library.lanes()
        weight = _narrowest(weight)
        order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
        self._weights = _panels(weight, lanes, gated).permute(order).contiguous()
        self._bias = None if bias is None else _panels(bias.float()[:, None], lanes, gated).contiguous()
        self.struct = Linear(
            address(self._weights), address(self._bias), self.inputs, self.outputs, _FORMATS.index(weight.dtype), gated
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs or x.dtype != torch.float32:
            raise TypeError(f"a linear layer of {self.inputs} float32 inputs was given {x.shape[-1]} of {x.dtype}")
        x = x.contiguous()
        y = x.new_empty(*x.shape[:-1], self.outputs)
        self._library.linear(self.struct, x.data_ptr(), x.numel() // self.inputs, y.data_ptr())
        return y


def _narrowest(weight: Tensor) -> Tensor:
    rows = max(_PIECE // weight.shape[1], 1)
    for dtype in _FORMATS[1:]:
        narrow = torch.empty(weight.shape, dtype=dtype)
        pieces = zip(narrow.split(rows), weight.split(rows), strict=True)
        # The difference is NaN for an infinity, which the kernels cannot widen from float16.
        if all(float(piece.copy_(wide).float().sub_(wide).abs_().amax()) == 0 for piece, wide in pieces):
            return narrow
    return weight.float()


def _panels(matrix: Tensor, lanes: int, gated: bool) -> Tensor:
    """[panel, vector, lane, input], padded with zeros."""

    def padded(rows: Tensor, size: int) -> Tensor:
        return torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % size)) if len(rows) % size else rows

    if gated:
        return torch.stack([padded(half, lanes).unflatten(0, (-1, lanes)) for half in matrix.chunk(2)], 1)
    return padded(matrix, 2 * lanes).reshape(-1, 2, lanes, matrix.shape[1])
