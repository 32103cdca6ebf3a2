"""Linear layers for the C kernels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tailrace_executor.engine.model.layers import Weights
from tailrace_executor.engine.model.matrices.matrix import Matrix, Quantized, stack
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.library import Library, address
from tailrace_executor.engine.routes.kernels.panels import Format, arrange, narrowest_format, panel_rows

_PIECE = 1 << 18  # Weights that are arranged at a time, so that they stay in the processor's cache.


def _empty_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)


class Packer:
    """Packs a model's linear layers, and holds the workspace that they share. So only one of them may run at a time."""

    def __init__(
        self,
        library: Library,
        dtype: torch.dtype = torch.float32,
        allocate: Callable[[int], Tensor] = _empty_bytes,
        observe: Callable[[Weights, "PackedLinear", int], None] = lambda part, linear, first_row: None,
    ) -> None:
        """With a `dtype` of bfloat16, activations may be rounded to that. `allocate` gives bytes for the weights.

        `observe` is told where each layer went, so that its weights can be updated.
        """
        self.library = library
        self.allocate = allocate
        self.observe = observe
        self._uses_pairs = dtype == torch.bfloat16 and bool(library.multiplies_bfloat16())
        self._workspace = structs.Workspace(passes=1)
        self._prepared = _empty_bytes(0)
        self._row_bytes = 0  # The most that any layer, or its experts, needs in the workspace for one row.

    def pack(self, matrix: Matrix, bias: Tensor | None = None, *, gated: bool = False) -> "PackedLinear":
        """If `gated`, the matrix is gate_proj above up_proj, and the layer's output is silu(gate) * up."""
        return self.merge([Weights(matrix, bias)], gated=gated)

    def merge(self, parts: Sequence[Weights], *, gated: bool = False, order: Tensor | None = None) -> "PackedLinear":
        """Packs layers that share their input as one. With an `order`, their rows are taken in that order."""
        matrix, bias = stack([part.weight for part in parts]), None
        if any(part.bias is not None for part in parts):
            bias = torch.cat([torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts])
        format = narrowest_format(matrix)
        if format == Format.BFLOAT16 and self._uses_pairs:
            format = Format.BFLOAT16_PAIRS
        rows = panel_rows(len(matrix), self.library.lanes(), gated)
        rows = rows if order is None else order[rows]
        panel_bytes = arrange(matrix, rows[:1], format).numel()
        weights = self.allocate(len(rows) * panel_bytes).view(-1, panel_bytes)
        step = max(_PIECE // (rows[0].numel() * matrix.shape[1]), 1)
        for panels, their_rows in zip(weights.split(step), rows.split(step), strict=True):
            panels.copy_(arrange(matrix, their_rows, format))
        linear = PackedLinear(self, matrix, format, gated, rows, weights, None if bias is None else bias.float()[rows])
        self.reserve(self.library.prepared_bytes(linear.struct))
        for part, first_row in zip(parts, accumulate((len(each.weight) for each in parts), initial=0), strict=False):
            self.observe(part, linear, first_row)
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
        self,
        packer: Packer,
        matrix: Matrix,
        format: Format,
        gated: bool,
        rows: Tensor,
        panels: Tensor,
        bias: Tensor | None,
    ) -> None:
        """`rows` has the matrix's row for each [panel, vector, lane], and `bias` has that shape too."""
        super().__init__()
        self.packer, self.rows, self.panels, self.packed_bias = packer, rows, panels, bias
        self.inputs, self.outputs = matrix.shape[1], len(matrix) // (2 if gated else 1)
        self.nbytes = panels.nbytes
        self.struct = struct = structs.Linear(inputs=self.inputs, outputs=self.outputs, format=format, gated=gated)
        order = None
        if isinstance(matrix, Quantized):
            struct.group, struct.columns, struct.has_offsets = matrix.group, matrix.columns, matrix.offsets is not None
            order = matrix.order
        else:
            struct.group = 2 if format == Format.BFLOAT16_PAIRS else 1
            struct.columns = self.inputs + -self.inputs % struct.group
        self._order = order
        struct.weights, struct.bias, struct.order = map(address, (panels, bias, order))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:
            raise TypeError(f"a linear layer of {self.inputs} inputs was given {x.shape[-1]}")
        wide, rows = x.float().contiguous(), x.numel() // self.inputs
        y = wide.new_empty(*x.shape[:-1], self.outputs)
        self.packer.library.linear(self.struct, wide.data_ptr(), rows, self.packer.workspace(rows), y.data_ptr())
        return y.to(x.dtype)
