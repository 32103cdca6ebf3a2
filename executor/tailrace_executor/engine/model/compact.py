"""Linear layers and embeddings that keep their weights as small as they were stored, and widen them as they read them.

They are the probe's reference, the source from which the kernels pack, and how plain torch runs quantized weights.
"""

import torch
from torch import Tensor

from tailrace_executor.engine.model.matrix import Matrix, row_pieces


class CompactModule(torch.nn.Module):
    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        """`dtype` is that of the model's activations."""
        super().__init__()
        self.matrix = matrix
        # transformers reads a model's dtype and device from its first parameter, and some models have no other.
        self.anchor = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        """For the few models whose code reads a layer's weight itself."""
        return self.matrix.to(self.anchor.dtype)


class CompactLinear(CompactModule):
    def __init__(self, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(matrix, dtype)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        y = torch.cat([x @ self.matrix[rows].to(x.dtype).T for rows in row_pieces(self.matrix)], -1)
        return y if self.bias is None else y + self.bias


class CompactEmbedding(CompactModule):
    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix[ids.flatten()].to(self.anchor.dtype).view(*ids.shape, self.matrix.shape[1])
