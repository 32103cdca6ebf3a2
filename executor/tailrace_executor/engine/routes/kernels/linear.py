"""Linear layers for the C kernels. Weights are stored in 16 bits where that is exact, and the math is float32."""

import torch
from torch import Tensor

from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.library import Library, address

_FORMATS = (torch.float32, torch.bfloat16, torch.float16)  # In the order of the C enum.
_PIECE = 1 << 18  # Elements converted at a time, so that they stay in the processor's cache.


class PackedLinear(torch.nn.Module):
    """Takes and returns float32. If `gated`, the weight is gate_proj above up_proj, and the output silu(gate) * up."""

    def __init__(self, library: Library, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> None:
        super().__init__()
        self._library = library
        self.inputs, self.outputs = weight.shape[1], len(weight) // (2 if gated else 1)
        lanes = library.lanes()
        weight = _narrowest(weight)
        # kernels.h describes both layouts.
        order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
        self._weights = _panels(weight, lanes, gated).permute(order).contiguous()
        self._bias = None if bias is None else _panels(bias.float()[:, None], lanes, gated).contiguous()
        self.struct = structs.Linear(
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
    """The weight in bfloat16 or float16 if one of them holds every value exactly, and otherwise in float32."""
    rows = max(_PIECE // weight.shape[1], 1)
    for dtype in _FORMATS[1:]:
        narrow = torch.empty(weight.shape, dtype=dtype)
        pieces = zip(narrow.split(rows), weight.split(rows), strict=True)
        # An infinite weight gives a NaN here and so stays in float32, as it must: the kernels' conversion from
        # float16 does not handle infinities.
        if all(float(piece.copy_(wide).float().sub_(wide).abs_().amax()) == 0 for piece, wide in pieces):
            return narrow
    return weight.float()


def _panels(matrix: Tensor, lanes: int, gated: bool) -> Tensor:
    """Groups the rows into panels of two SIMD vectors, as [panel, vector, lane, input], padded with zeros."""

    def padded(rows: Tensor, size: int) -> Tensor:
        return torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % size)) if len(rows) % size else rows

    if gated:
        return torch.stack([padded(half, lanes).unflatten(0, (-1, lanes)) for half in matrix.chunk(2)], 1)
    return padded(matrix, 2 * lanes).reshape(-1, 2, lanes, matrix.shape[1])
