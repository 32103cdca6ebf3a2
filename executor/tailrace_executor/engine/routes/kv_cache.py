"""The paged KV cache, and how a step's sequences lie in it. Every route runs on these."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace_executor.pages import empty_in_huge_pages


class Span(NamedTuple):
    """Positions `start` up to `stop` of a sequence whose keys and values live in `blocks`."""

    start: int
    stop: int
    blocks: list[int]


class Adapted(NamedTuple):
    """Rows `start` up to `stop` of a step run with an adapter."""

    weights: Any  # As the route has packed them.
    start: int
    stop: int


class Packed(NamedTuple):
    """A step's sequences end to end. Logits are wanted for `rows`, which rise."""

    tokens: list[int]
    spans: list[Span]
    rows: list[int]
    adapted: Sequence[Adapted] = ()

    def positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, span.stop)]


class LayerShape(NamedTuple):
    """What a layer's call of the attention function shows."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scaling: float
    window: int | None


class KvCache:
    """For each layer, keys and values as [kv_heads, blocks * tokens_per_block, size]."""

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        num_blocks: int,
        tokens_per_block: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def empty(heads: int, size: int) -> Tensor:
            # Left unwritten, so a page costs nothing until it is used. No unwritten slot is ever read.
            shape = (heads, num_blocks * tokens_per_block, size)
            if device.type == "cpu":
                return empty_in_huge_pages(shape, dtype)
            return torch.empty(shape, dtype=dtype, device=device)

        self.num_blocks = num_blocks
        self.tokens_per_block = tokens_per_block
        self.device = device
        self.keys = [empty(shape.kv_heads, shape.key_size) for shape in shapes]
        self.values = [empty(shape.kv_heads, shape.value_size) for shape in shapes]

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [tokens, kv_heads, size], and returns the layer's whole cache."""
        for whole, new in ((self.keys[layer], key), (self.values[layer], value)):
            whole[:, slots] = new.transpose(0, 1).to(whole.dtype)
        return self.keys[layer], self.values[layer]

    @property
    def token_bytes(self) -> int:
        return sum(part[:, 0].nbytes for part in self.keys + self.values)

    def export(self, span: Span, data: Tensor) -> None:
        """Copies a span's keys and values into `data`, which is bytes on the CPU."""
        slots = new_slots(self, [span])
        for whole, piece in self._pieces(data):
            piece.copy_(whole.index_select(1, slots))

    def restore(self, span: Span, data: Tensor) -> None:
        slots = new_slots(self, [span])
        for whole, piece in self._pieces(data):
            whole[:, slots] = piece.to(self.device)

    def _pieces(self, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        tokens, parts = len(data) // self.token_bytes, self.keys + self.values
        pieces = data.view(parts[0].dtype).split([tokens * part[:, 0].numel() for part in parts])
        for whole, piece in zip(parts, pieces, strict=True):
            yield whole, piece.view(len(whole), tokens, whole.shape[2])


# A way to run the model for a step. It reports progress as it goes, and gives float32 logits.
Forward = Callable[[KvCache, Packed, Callable[[], None]], Tensor]


def new_slots(cache: KvCache, spans: Sequence[Span]) -> Tensor:
    """Where each token of a step goes in the cache."""
    size = cache.tokens_per_block
    slots = [span.blocks[p // size] * size + p % size for span in spans for p in range(span.start, span.stop)]
    return torch.tensor(slots, device=cache.device)


def cut_into_runs(spans: Sequence[Span], tokens: int) -> tuple[list[int], list[int]]:
    """For the kernels: row, start, stop and table of each run of at most `tokens`, and the tables end to end."""
    runs: list[int] = []
    blocks: list[int] = []
    row = 0
    for span in spans:
        for start in range(span.start, span.stop, tokens):
            runs += row + start - span.start, start, min(start + tokens, span.stop), len(blocks)
        blocks += span.blocks
        row += span.stop - span.start
    return runs, blocks
