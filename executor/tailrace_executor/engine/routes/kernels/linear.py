"""Linear layers for the C kernels."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tailrace_executor.engine.model.matrix import Matrix, Quantized
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.library import Library, address
from tailrace_executor.engine.routes.kernels.panels import Format, arrange, narrowest_format, panel_rows

_PIECE = 1 << 18  # Weights that are arranged at a time, so that they stay in the processor's cache.


def _empty_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)


class Packer:
    """Packs a model's linear layers, and holds the workspace that they share. So only one of them may run at a time."""

    def __init__(
        self, library: Library, dtype: torch.dtype = torch.float32, allocate: Callable[[int], Tensor] = _empty_bytes
    ) -> None:
        """With a `dtype` of bfloat16, activations may be rounded to that. `allocate` gives bytes for the weights."""
        self.library = library
        self._uses_pairs = dtype == torch.bfloat16 and bool(library.multiplies_bfloat16())
        self._allocate = allocate
        self._workspace = structs.Workspace(passes=1)
        self._prepared = _empty_bytes(0)
        self._row_bytes = 0  # The most that any layer, or its experts, needs in the workspace for one row.

    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False) -> "PackedLinear":
        """If `gated`, the matrix is gate_proj above up_proj, and the layer's output is silu(gate) * up."""
        format = narrowest_format(matrix)
        if format == Format.BFLOAT16 and self._uses_pairs:
            format = Format.BFLOAT16_PAIRS
        rows = panel_rows(len(matrix), self.library.lanes(), gated)
        panel_bytes = arrange(matrix, rows[:1], format).numel()
        weights = self._allocate(len(rows) * panel_bytes).view(-1, panel_bytes)
        step = max(_PIECE // (rows[0].numel() * matrix.shape[1]), 1)
        for panels, their_rows in zip(weights.split(step), rows.split(step), strict=True):
            panels.copy_(arrange(matrix, their_rows, format))
        linear = PackedLinear(self, matrix, format, gated, weights, None if bias is None else bias.float()[rows])
        self.reserve(self.library.prepared_bytes(linear.struct))
        return linear

    def reserve(self, row_bytes: int) -> None:
        """Later workspaces have at least this much room for each row."""
        self._row_bytes = max(self._row_bytes, row_bytes)

    def workspace(self, rows: int) -> structs.Workspace:
        """With room for `rows` rows of any layer's input."""
        if (size := rows * self._row_bytes * self._workspace.passes) > self._prepared.numel():
            self._prepared = _empty_bytes(size)
            self._workspace.prepared = address(self._prepared)
        return self._workspace

    @contextlib.contextmanager
    def without_rounding(self) -> Iterator[None]:
        """Within this, the layers take twice as long, and make up for nearly all the rounding of their activations."""
        self._workspace.passes = 2
        try:
            yield
        finally:
            self._workspace.passes = 1


class PackedLinear(torch.nn.Module):
    """Make one with `Packer.pack`."""

    def __init__(
        self, packer: Packer, matrix: Matrix, format: Format, gated: bool, weights: Tensor, bias: Tensor | None
    ) -> None:
        super().__init__()
        self._packer = packer
        self.inputs, self.outputs = matrix.shape[1], len(matrix) // (2 if gated else 1)
        self.nbytes = weights.nbytes
        self.struct = struct = structs.Linear(inputs=self.inputs, outputs=self.outputs, format=format, gated=gated)
        order = None
        if isinstance(matrix, Quantized):
            struct.group, struct.columns, struct.has_offsets = matrix.group, matrix.columns, matrix.offsets is not None
            order = matrix.order
        else:
            struct.group = 2 if format == Format.BFLOAT16_PAIRS else 1
            struct.columns = self.inputs + -self.inputs % struct.group
        self._tensors = weights, bias, order
        struct.weights, struct.bias, struct.order = map(address, self._tensors)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:
            raise TypeError(f"a linear layer of {self.inputs} inputs was given {x.shape[-1]}")
        wide, rows = x.float().contiguous(), x.numel() // self.inputs
        y = wide.new_empty(*x.shape[:-1], self.outputs)
        self._packer.library.linear(self.struct, wide.data_ptr(), rows, self._packer.workspace(rows), y.data_ptr())
        return y.to(x.dtype)
