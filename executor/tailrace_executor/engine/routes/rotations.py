"""RoPE's factors for the fused route, computed once for each position by the model's own module."""

from collections.abc import Callable

import torch
from torch import Tensor


class Rotations:
    """A table as [position, head size]: half a head of cosines, then the sines. It grows as sequences get longer."""

    def __init__(self, rotary_embedding: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], max_seq_len: int) -> None:
        self._rotary_embedding = rotary_embedding
        self._max_seq_len = max_seq_len
        self._table = torch.empty(0)

    def up_to(self, stop: int) -> int:
        """The address of a table that has the positions below `stop`. It is valid until the next call."""
        if stop > self._table.shape[0]:
            # A dynamic RoPE would change its frequencies if it saw a position past `max_seq_len`.
            positions = torch.arange(self._table.shape[0], max(stop, min(2 * stop, self._max_seq_len)))
            cos, sin = self._rotary_embedding(self._table, positions[None])
            half = cos.shape[2] // 2
            self._table = torch.cat([self._table, torch.cat([cos[0, :, :half], sin[0, :, :half]], 1)])
        return self._table.data_ptr()
