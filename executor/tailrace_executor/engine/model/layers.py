"""Plain descriptions of a model's layers, which the routes use in place of transformers' classes."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from tailrace_executor.engine.model.matrices.matrix import Matrix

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


class StateShape(NamedTuple):
    """The sizes of what one recurrent layer remembers of a sequence."""

    history: tuple[int, int]  # The latest inputs of its convolution, as [token, channel].
    matrix: tuple[int, int, int] = (0, 0, 0)  # The state of its scan, if it has one, as [head, key size, value size].


class ScanInput(NamedTuple):
    """For each token and head in turn, a scan updates a matrix S, and reads it:

        S = exp(log_decay) S
        S += gain * outer(key, value - key S)     With `subtracts`, which is the delta rule. Mamba 2 has no `- key S`.
        output = query S

    Several consecutive heads may share a query and a key. All tensors are float32.
    """

    query: Tensor  # [token, key head, key size]
    key: Tensor  # The same.
    value: Tensor  # [token, head, value size]
    log_decay: Tensor  # [token, head]
    gain: Tensor  # The same.
    subtracts: bool


class Recurrence(Protocol):
    """The parts of one recurrent layer that depend on earlier tokens. Each takes and returns a row for each token."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A causal convolution of each channel by itself. `weight` is [channel, 1, tap], as in torch's Conv1d."""

    def scan(self, inputs: ScanInput) -> Tensor:
        """Returns [token, head, value size]."""


class Weights(NamedTuple):
    """The parameters of one linear layer."""

    weight: Matrix  # [outputs, inputs]
    bias: Tensor | None
