"""The tensors of the paged KV cache, which every route reads and writes. `BlockPool` decides who has which block."""

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from tailrace_executor.engine.devices import upload
from tailrace_executor.engine.model.cache_layout import Groups
from tailrace_executor.engine.model.layers import LayerShape, StateShape
from tailrace_executor.engine.routes.step_input import Span
from tailrace_executor.engine.scheduling.block_pool import BlockCopy
from tailrace_executor.pages import empty_in_huge_pages


class KvCache:
    """For each layer, keys and values as [kv_heads, slots, head size].

    A slot holds one token: block `b` is the `tokens_per_block` slots from `b * tokens_per_block` on.

    With several `groups`, the tensors are those of one group's layers, and every group uses them: what this class
    calls a block is then a page. A hybrid model's recurrent layers have `histories` and `matrices`, indexed by block.
    """

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        num_blocks: int,
        tokens_per_block: int,
        dtype: torch.dtype,
        device: torch.device,
        states: Sequence[StateShape] = (),
        groups: Groups | None = None,
    ) -> None:
        def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            # Left unwritten, so memory costs nothing until it is used. No unwritten slot is ever read.
            if device.type == "cpu" and all(shape):
                return empty_in_huge_pages(shape, dtype)
            return torch.empty(shape, dtype=dtype, device=device)

        self.shapes = shapes
        self.num_blocks = num_blocks
        self.tokens_per_block = tokens_per_block
        self.device = device
        self.groups = groups or Groups.single(len(shapes))
        slots, stored = num_blocks * tokens_per_block, [shapes[layer] for layer in self.groups.layers[0]]
        self.keys = [empty(shape.kv_heads, slots, shape.key_size) for shape in stored]
        self.values = [empty(shape.kv_heads, slots, shape.value_size) for shape in stored]
        self.histories = [empty(num_blocks, *state.history, dtype=torch.float32) for state in states]
        self.matrices = [empty(num_blocks, *state.matrix, dtype=torch.float32) for state in states]

    @property
    def capacity(self) -> int:
        """How many blocks it holds with all their pages."""
        return self.num_blocks // len(self.groups.layers)

    def tensors(self) -> list[Tensor]:
        return self.keys + self.values + self.histories + self.matrices

    def export_size(self, tokens: int) -> int:
        """In bytes, for a span that starts where a block does."""
        numbers = sum(shape.kv_heads * (shape.key_size + shape.value_size) for shape in self.shapes)
        state_bytes = sum(states[0].nbytes for states in self.histories + self.matrices)
        return tokens * numbers * self.keys[0].itemsize + -(-tokens // self.tokens_per_block) * state_bytes

    def slots(self, spans: Sequence[Span]) -> list[int]:
        """The slot of each position in the spans."""
        size = self.tokens_per_block
        return [span.blocks[p // size] * size + p % size for span in spans for p in range(span.start, span.stop)]

    def slot_mapping(self, spans: Sequence[Span]) -> Tensor:
        """`slots`, on the cache's device."""
        return upload(self.slots(spans), self.device)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores keys and values of [tokens, kv_heads, head size], and returns the layer's whole cache."""
        for cached, new in ((self.keys[layer], key), (self.values[layer], value)):
            cached[:, slots] = new.transpose(0, 1).to(cached.dtype)
        return self.keys[layer], self.values[layer]

    def copy(self, copies: Collection[BlockCopy]) -> None:
        """Every source is read before any target is written."""
        if copies:
            sources = self.slot_mapping([Span(0, each.tokens, [each.source]) for each in copies])
            targets = self.slot_mapping([Span(0, each.tokens, [each.target]) for each in copies])
            for cached in self.keys + self.values:
                cached.index_copy_(1, targets, cached.index_select(1, sources))
            blocks = upload([(each.source, each.target) for each in copies], self.device)
            for states in self.histories + self.matrices:
                states[blocks[:, 1]] = states[blocks[:, 0]]

    def export(self, spans: Sequence[Span], data: Tensor) -> None:
        """Copies what the cache has of a span into `data`, a tensor of bytes on the CPU. Each group has its span."""
        for cached, dimension, index, piece in self._pieces(spans, data):
            piece.copy_(cached.index_select(dimension, index))

    def restore(self, spans: Sequence[Span], data: Tensor) -> None:
        """The reverse of `export`."""
        for cached, dimension, index, piece in self._pieces(spans, data):
            cached.index_copy_(dimension, index, piece.to(self.device))

    def _pieces(self, spans: Sequence[Span], data: Tensor) -> Iterator[tuple[Tensor, int, Tensor, Tensor]]:
        """A tensor of the cache, a dimension, the span's indexes in that, and their part of `data`.

        `data` has all layers' keys, then all layers' values, and then any recurrent state of each block.
        """
        slots, places = [self.slot_mapping([span]) for span in spans], self.groups.places()
        first, size = spans[0], self.tokens_per_block
        own_blocks = upload(first.blocks[first.start // size : -(-first.stop // size)], self.device)
        parts = [(tensors[index], 1, slots[group]) for tensors in (self.keys, self.values) for group, index in places]
        for cached, dimension, index in parts + [(each, 0, own_blocks) for each in self.histories + self.matrices]:
            shape = (*cached.shape[:dimension], len(index), *cached.shape[dimension + 1 :])
            piece, data = data.tensor_split([math.prod(shape) * cached.itemsize])
            yield cached, dimension, index, piece.view(cached.dtype).view(shape)
