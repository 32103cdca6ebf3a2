"""RoPE's factors for the fused routes, computed once for each position by the model's own module."""

from collections.abc import Callable

import torch
from torch import Tensor

RotaryEmbedding = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def rotation_table(rotary_embedding: RotaryEmbedding, positions: Tensor) -> Tensor:
    """float32, as [position, head size]: half a head of cosines, then the sines.

    `positions` is a vector, or [axis, position] for a RoPE with several axes.
    """
    cos, sin = rotary_embedding(torch.empty(0, device=positions.device), positions.unsqueeze(-2))
    half = cos.shape[2] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], 1)


class Rotations:
    """A `rotation_table` on the CPU, which grows as sequences get longer."""

    def __init__(self, rotary_embedding: RotaryEmbedding, max_seq_len: int) -> None:
        self._rotary_embedding = rotary_embedding
        self._max_seq_len = max_seq_len
        self._table = self._chosen = torch.empty(0)

    def up_to(self, stop: int) -> int:
        """The address of a table that has the positions below `stop`. It is valid until the next call."""
        if stop > self._table.shape[0]:
            # A dynamic RoPE would change its frequencies if it saw a position past `max_seq_len`.
            positions = torch.arange(self._table.shape[0], max(stop, min(2 * stop, self._max_seq_len)))
            self._table = torch.cat([self._table, rotation_table(self._rotary_embedding, positions)])
        return self._table.data_ptr()

    def at(self, positions: Tensor) -> int:
        """The address of a table of just these positions. It is valid until the next call."""
        self._chosen = rotation_table(self._rotary_embedding, positions)
        return self._chosen.data_ptr()
