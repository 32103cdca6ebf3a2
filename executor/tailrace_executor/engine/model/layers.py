"""Plain descriptions of a model's layers, which the routes use in place of transformers' classes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tailrace_executor.engine.model.matrix import Matrix

# One layer's attention, called as attend(query, key, value, scaling, window, softcap, sinks).
# It takes and returns tensors of [tokens, heads, head size].
Attend = Callable[[Tensor, Tensor, Tensor, float, int | None, float | None, Tensor | None], Tensor]


class LayerShape(NamedTuple):
    """The sizes and settings of one layer's attention, as seen in its call of `Attend`."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scaling: float
    window: int | None  # The sliding window, or None for full attention.


class Weights(NamedTuple):
    """The parameters of one linear layer."""

    weight: Matrix  # [outputs, inputs]
    bias: Tensor | None
