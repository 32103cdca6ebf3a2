"""The weight matrix of a linear layer or an embedding, as [outputs, inputs]: a tensor of floats, or `Quantized`.

Every quantized format of a checkpoint is read into `Quantized`, and the kernels pack their weights from it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

Kind = Literal["int4", "int8", "float8"]

GROUP = 32  # The most weights that share a scale. Formats with larger groups have their scales repeated.
_PIECE = 1 << 18  # Weights that are converted at a time, so that the temporaries stay in the processor's cache.


@dataclass(frozen=True, kw_only=True, eq=False)
class Quantized:
    """Each weight is `value(code) * scale + offset`. A group of 16 or 32 columns of a row shares a scale and offset.

    The value of a code is `code - 8` in int4, `code - 128` in int8, and the code's bits read as e4m3 in float8.
    There are a multiple of 32 columns. Those past `inputs` are padding. A format's reader makes one with `from_codes`.
    """

    kind: Kind
    codes: Tensor  # uint8, as [outputs, columns]. int4 has two columns in a byte, the even one in its low half.
    scales: Tensor  # [outputs, groups]. float16, or float32 for float8.
    offsets: Tensor | None  # Like `scales`. Never for float8.
    inputs: int
    # The input that each column multiplies, or -1 for none, as int32. None if column i multiplies input i.
    order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def columns(self) -> int:
        return self.codes.shape[1] * (2 if self.kind == "int4" else 1)

    @property
    def group(self) -> int:
        return self.columns // self.scales.shape[1]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        def select(tensor: Tensor) -> Tensor:  # Indexing with a tensor would copy a number at a time.
            return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)

        offsets = None if self.offsets is None else select(self.offsets)
        return replace(self, codes=select(self.codes), scales=select(self.scales), offsets=offsets)

    def unpacked_codes(self) -> Tensor:
        """One code in each byte."""
        return torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1) if self.kind == "int4" else self.codes

    def to(self, dtype: torch.dtype) -> Tensor:
        """The weights as ordinary floats."""
        weights = torch.empty(self.shape, dtype=dtype)
        for rows in row_pieces(self):
            weights[rows] = self[rows]._expand()
        return weights

    def _expand(self) -> Tensor:
        if self.kind == "float8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = self.unpacked_codes().float().sub_(8 if self.kind == "int4" else 128)
        groups = values.unflatten(1, (-1, self.group)).mul_(self.scales[..., None].float())
        if self.offsets is not None:
            groups.add_(self.offsets[..., None].float())
        if self.order is None:
            return values[:, : self.inputs]
        return values.index_select(1, self.order.argsort()[-self.inputs :])


Matrix = Tensor | Quantized


def from_codes(
    kind: Kind, codes: Tensor, scales: Tensor, offsets: Tensor | None = None, *, group: int, order: Tensor | None = None
) -> Quantized:
    """`codes` is uint8 as [outputs, inputs], with one code in each byte. `order` is a permutation of the inputs.

    `scales` and `offsets` have a column for every `group` inputs, and a row for each output or one for all.
    Raises ValueError for what the kernels could not represent.
    """
    outputs, inputs = codes.shape
    padding = -inputs % GROUP
    group = min(group, inputs + padding) if group < inputs else inputs + padding
    if group % 16:
        raise ValueError(f"its weights are quantized in groups of {group}, and only multiples of 16 are supported")
    small_group = 16 if group % GROUP else GROUP
    sources = torch.arange(0, inputs + padding, small_group).clamp(max=inputs - 1) // group

    def for_small_groups(values: Tensor) -> Tensor:
        if values.shape not in ((outputs, sources[-1] + 1), (1, sources[-1] + 1)):
            raise ValueError(f"scales of {list(values.shape)} do not fit {outputs} x {inputs} weights")
        values = values.to(torch.float32 if kind == "float8" else torch.float16)
        if not values.isfinite().all():
            raise ValueError("a scale of its quantized weights is not finite, or too large for float16")
        return values.expand(outputs, -1).index_select(1, sources)

    codes = pad(codes, (0, padding)) if padding else codes
    return Quantized(
        kind=kind,
        codes=codes[:, 0::2] | codes[:, 1::2] << 4 if kind == "int4" else codes.contiguous(),
        scales=for_small_groups(scales),
        offsets=for_small_groups(offsets) if offsets is not None and offsets.any() else None,
        inputs=inputs,
        order=None if order is None else pad(order.int(), (0, padding), value=-1),
    )


def row_pieces(matrix: Matrix, multiple: int = 1) -> Iterator[slice]:
    """Ranges of rows that are small enough to convert at once. All but the last have a multiple of `multiple` rows."""
    step = max(_PIECE // matrix.shape[1] // multiple, 1) * multiple
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def can_stack(matrices: Sequence[Matrix]) -> bool:
    """Whether one format can hold all of these exactly."""

    def family(matrix: Matrix) -> object:
        if isinstance(matrix, Tensor):
            return None
        return matrix.kind == "float8", matrix.columns, None if matrix.order is None else matrix.order.tolist()

    return all(family(each) == family(matrices[0]) for each in matrices[1:])


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of one after another's, in the narrowest format that holds them all. They must pass `can_stack`."""
    if len(matrices) == 1:
        return matrices[0]
    parts = [each for each in matrices if isinstance(each, Quantized)]
    if not parts:
        return torch.cat([each for each in matrices if isinstance(each, Tensor)])
    kind: Kind = "int8" if any(part.kind == "int8" for part in parts) else parts[0].kind
    group = min(part.group for part in parts)
    codes, scales, offsets = [], [], []
    for part in parts:
        codes.append(part.codes if part.kind == kind else part.unpacked_codes() + (128 - 8))
        scales.append(part.scales.repeat_interleave(part.group // group, 1))
        own = torch.zeros_like(part.scales) if part.offsets is None else part.offsets
        offsets.append(own.repeat_interleave(part.group // group, 1))
    has_offsets = any(part.offsets is not None for part in parts)
    stacked_offsets = torch.cat(offsets) if has_offsets else None
    return replace(parts[0], kind=kind, codes=torch.cat(codes), scales=torch.cat(scales), offsets=stacked_offsets)


def shard(matrix: Matrix, dimension: int, index: int, count: int) -> Matrix:
    """A copy of one of `count` equal parts of the outputs (dimension 0) or of the inputs (dimension 1)."""
    size = matrix.shape[dimension] // count
    if isinstance(matrix, Tensor):
        return matrix.narrow(dimension, index * size, size).clone(memory_format=torch.contiguous_format)
    if dimension == 0:
        return matrix[torch.arange(index * size, (index + 1) * size)]
    # A run of 32 columns cannot be cut. Keep every run with an input of this part; its other columns become padding.
    order = (torch.arange(matrix.columns, dtype=torch.int32) if matrix.order is None else matrix.order) - index * size
    runs = order.where((order >= 0) & (order < size), -1).view(-1, GROUP)
    kept = (runs >= 0).any(1)

    def of_kept_runs(values: Tensor) -> Tensor:
        return values.reshape(len(values), len(runs), -1)[:, kept].flatten(1)

    order = runs[kept].flatten()
    return Quantized(
        kind=matrix.kind,
        codes=of_kept_runs(matrix.codes),
        scales=of_kept_runs(matrix.scales),
        offsets=None if matrix.offsets is None else of_kept_runs(matrix.offsets),
        inputs=size,
        order=None if order.tolist() == list(range(size)) else order,
    )
