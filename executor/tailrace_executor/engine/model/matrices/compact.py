"""Linear layers and embeddings that keep their weights as small as they were stored, and widen them as they read them.

They are the probe's reference, the source from which the kernels pack, and how plain torch runs quantized weights.

A weight may also be *deferred*: it stays in the checkpoint's file, and is read for each use. That lets a rank run the
whole model for the probe, though it has memory only for its shard.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tailrace_executor.engine.model.matrices.matrix import Matrix, row_pieces
from tailrace_executor.memory import release_free_memory

Source = Matrix | Callable[[], Matrix]  # A weight, or a function that reads a deferred one.


class CompactModule(torch.nn.Module):
    def __init__(self, source: Source, dtype: torch.dtype) -> None:
        """`dtype` is that of the model's activations."""
        super().__init__()
        self.source = source
        # transformers reads a model's dtype and device from its first parameter, and some models have no other.
        self.anchor = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)

    @property
    def matrix(self) -> Matrix:
        if not callable(self.source):
            return self.source
        release_free_memory()
        with _disable_current_modes():  # The probe's float32 math must not keep the weight from being rounded.
            matrix = self.source()
            return matrix.to(self.anchor.device) if isinstance(matrix, Tensor) else matrix

    @property
    def weight(self) -> Tensor:
        """For the few models whose code reads a layer's weight itself."""
        return self.matrix.to(self.anchor.dtype)


class CompactLinear(CompactModule):
    def __init__(self, source: Source, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(source, dtype)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        matrix = self.matrix
        pieces = row_pieces(matrix) if x.is_cpu else [slice(None)]
        y = torch.cat([x @ matrix[rows].to(x.dtype).T for rows in pieces], -1)
        return y if self.bias is None else y + self.bias


class CompactEmbedding(CompactModule):
    def forward(self, ids: Tensor) -> Tensor:
        matrix = self.matrix
        return matrix[ids.flatten()].to(self.anchor.dtype).view(*ids.shape, matrix.shape[1])


def read_deferred(model: torch.nn.Module) -> None:
    """Reads each weight that is still deferred, and keeps it. Modules that shared one go on sharing it."""
    read: dict[object, Matrix] = {}
    for module in model.modules():
        if isinstance(module, CompactModule) and callable(source := module.source):
            if source not in read:
                read[source] = module.matrix
            module.source = read[source]


def make_plain(model: torch.nn.Module) -> None:
    """Replaces each compact module with torch's own."""
    for name, module in list(model.named_modules()):
        if isinstance(module, CompactModule):
            kind = torch.nn.Linear if isinstance(module, CompactLinear) else torch.nn.Embedding
            plain: Any = kind(1, 1, device="meta")
            plain.weight = torch.nn.Parameter(module.weight, requires_grad=False)
            if isinstance(module, CompactLinear):
                plain.bias = module.bias
            model.set_submodule(name, plain)
