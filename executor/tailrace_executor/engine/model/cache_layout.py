"""What the KV cache holds for each block, and which layers share its tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tailrace_executor.engine.model.layers import LayerShape, StateShape

_MOST_PADDING = 1.1  # A kind's last group may be short, which wastes the rest of its pages.
_STATE_PER_KV = 2  # A block's recurrent state may take this many times the memory of its keys and values.


class Groups(NamedTuple):
    """Layers in groups of equal size, so that any *page* of the cache can hold one block for any one group.

    A group's layers are all sliding or all full, so a block can give up the pages of its sliding groups alone.
    """

    layers: list[list[int]]  # Of each group.
    slides: list[bool]  # Whether each group's layers are sliding.
    window: int = 0  # 0 where nothing is freed: one group then has every layer, and a page is a block.

    @classmethod
    def single(cls, layers: int) -> "Groups":
        return cls([list(range(layers))], [False])

    @property
    def size(self) -> int:
        return len(self.layers[0])

    def places(self) -> list[tuple[int, int]]:
        """For each layer, its group and its index within that."""
        places = {layer: (group, index) for group, each in enumerate(self.layers) for index, layer in enumerate(each)}
        return [place for _, place in sorted(places.items())]


def group_layers(shapes: Sequence[LayerShape], max_seq_len: int, may_split: bool) -> Groups:
    """Groups sliding and full layers apart, if all have one KV shape and the sliding ones share a window.

    Otherwise there is one group, which frees nothing. Without `may_split`, any full layer has that result too.
    """
    windows = [shape.window if shape.window and shape.window < max_seq_len else 0 for shape in shapes]
    sizes = {(shape.kv_heads, shape.key_size, shape.value_size) for shape in shapes}
    if len(set(windows) - {0}) != 1 or len(sizes) > 1 or (0 in windows and not may_split):
        return Groups.single(len(shapes))
    kinds = [[layer for layer, each in enumerate(windows) if each == window] for window in sorted(set(windows))]
    size = max(
        size
        for size in range(1, min(map(len, kinds)) + 1)
        if sum(math.ceil(len(kind) / size) * size for kind in kinds) <= _MOST_PADDING * len(shapes)
    )
    layers = [kind[first : first + size] for kind in kinds for first in range(0, len(kind), size)]
    return Groups(layers, [bool(windows[each[0]]) for each in layers], max(windows))


class CacheLayout(NamedTuple):
    shapes: Sequence[LayerShape]  # Of the attention layers.
    states: Sequence[StateShape]  # Of the recurrent layers. Their state is float32.
    groups: Groups

    def token_bytes(self, itemsize: int) -> int:
        """With the padding of short groups."""
        page = [self.shapes[layer] for layer in self.groups.layers[0]]
        return len(self.groups.layers) * sum(x.kv_heads * (x.key_size + x.value_size) for x in page) * itemsize

    def state_bytes(self) -> int:
        return 4 * sum(math.prod(state.history) + math.prod(state.matrix) for state in self.states)

    def pick_block_size(self, asked: int, itemsize: int, max_seq_len: int) -> int:
        """Every block has a slot of recurrent state. Blocks grow until that no longer dominates their memory."""
        size = asked
        while size < max_seq_len and self.state_bytes() > _STATE_PER_KV * size * self.token_bytes(itemsize):
            size *= 2
        return size
