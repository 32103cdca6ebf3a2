"""Changes the weights of a packed linear layer in place. The layer may be several merged ones."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tailrace_executor.engine.model.matrices.matrix import GROUP, Matrix, Quantized
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.library import address
from tailrace_executor.engine.routes.kernels.linear import PackedLinear
from tailrace_executor.engine.routes.kernels.panels import FLOAT_FORMATS, Format, arrange

_PIECE = 1 << 18  # Quantized weights that are arranged at a time.


@dataclass(eq=False)
class _RowRange:
    """The rows from `first` up to `stop` of the matrix that a layer was packed from."""

    linear: PackedLinear
    first: int
    stop: int

    @cached_property
    def sources(self) -> Tensor:
        """For each [panel, vector, lane], its row counted from `first`, or -1 if that is not within the range."""
        rows = self.linear.rows
        return (rows - self.first).where((rows >= self.first) & (rows < self.stop), -1)


class PackedBias(_RowRange):
    """The bias of a range of a packed layer's rows."""

    def tensors(self) -> list[Tensor]:
        return []

    def growth(self, dtype: torch.dtype) -> int:
        return 0

    def takes_floats_for_int8(self) -> bool:
        return False

    def write(self, values: Matrix, dtype: torch.dtype) -> None:
        assert isinstance(values, Tensor) and self.linear.packed_bias is not None
        is_own = self.sources >= 0
        self.linear.packed_bias[is_own] = values.float()[self.sources[is_own]]


class PackedRows(_RowRange):
    """The weights of a range of a packed layer's rows."""

    def tensors(self) -> list[Tensor]:
        return [self.linear.panels]

    def growth(self, dtype: torch.dtype) -> int:
        is_narrower = self.linear.struct.format in (Format.BFLOAT16, Format.FLOAT16, Format.BFLOAT16_PAIRS)
        is_held = self.linear.struct.format == FLOAT_FORMATS[dtype]
        is_held |= dtype == torch.bfloat16 and self.linear.struct.format == Format.BFLOAT16_PAIRS
        return 2 * (self.stop - self.first) * self.linear.inputs if is_narrower and not is_held else 0

    def takes_floats_for_int8(self) -> bool:
        """Not with an `order`, which a layer has if tensor parallelism splits the inputs that share a scale."""
        struct = self.linear.struct
        return (struct.format, struct.group) == (Format.INT8, GROUP) and not (struct.has_offsets or struct.order)

    def write(self, values: Matrix, dtype: torch.dtype) -> None:
        """A layer of floats that cannot hold every number of `dtype` becomes float32 for good."""
        linear, sources = self.linear, self.sources
        assert tuple(values.shape) == (self.stop - self.first, linear.inputs)  # C checks nothing.
        if isinstance(values, Quantized):
            _write_quantized(linear, values, sources)
            return
        if self.growth(dtype):
            _widen(linear)
        values = values.contiguous()
        rows = structs.NewRows(address(values), address(sources), len(sources), FLOAT_FORMATS[values.dtype])
        linear.packer.library.store_rows(linear.struct, rows)


def _widen(linear: PackedLinear) -> None:
    narrow, lanes = linear.panels, linear.rows.shape[2]
    if linear.struct.format == Format.FLOAT16:
        numbers = narrow.view(torch.float16).view(len(narrow), -1, 2, lanes)
    elif linear.struct.format == Format.BFLOAT16:
        numbers = narrow.view(torch.bfloat16).view(len(narrow), -1, lanes, 2).mT
    else:
        pairs = narrow.view(torch.bfloat16).view(len(narrow), -1, 2, lanes, 2)
        numbers = pairs.permute(0, 1, 4, 2, 3).flatten(1, 2)[:, : linear.inputs]
    wide = linear.packer.allocate(4 * numbers.numel()).view(len(narrow), -1)
    wide.view(torch.float32).view(numbers.shape).copy_(numbers)
    linear.panels, struct = wide, linear.struct
    struct.weights, struct.format, struct.group, struct.columns = address(wide), Format.FLOAT32, 1, linear.inputs


def _write_quantized(linear: PackedLinear, values: Quantized, sources: Tensor) -> None:
    """In int4 two rows share each byte, so the new rows are merged in by a mask of bits."""
    format, off_and_on = Format(linear.struct.format), torch.tensor([[0], [-1]])
    bits = replace(
        values,
        codes=off_and_on.to(torch.uint8).expand(2, values.codes.shape[1]),
        scales=off_and_on.short().view(torch.float16).expand(2, values.scales.shape[1]),
    )
    touched = (sources >= 0).flatten(1).any(1).nonzero()[:, 0]
    for panels in touched.split(max(_PIECE // (sources[0].numel() * linear.inputs), 1)):
        rows = sources[panels]
        new = arrange(values, rows.clamp(min=0), format)
        if rows.min() < 0:
            mask = arrange(bits, (rows >= 0).long(), format)
            new = new & mask | linear.panels.index_select(0, panels) & ~mask
        linear.panels.numpy()[panels.numpy()] = new.numpy()  # torch would copy them a byte at a time.
