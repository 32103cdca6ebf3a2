"""Causal attention over a paged KV cache, for sequences packed end to end, in plain torch: the kernels' reference."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace_executor.pages import empty_in_huge_pages

_MAX_QUERIES = 256  # Of one sequence at a time, which bounds the size of the scores.
_MAX_GATHERED = 8192  # Cached positions that a group of decoding sequences gathers at once.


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


class _Group:
    """Queries that are attended together: B runs of Q tokens, each over up to L cached positions."""

    def __init__(self, rows: Tensor, positions: Tensor, slots: Tensor) -> None:
        self.rows = rows  # [B * Q], into the packed step.
        self.positions = positions  # [B, Q]
        self.slots = slots  # [B, L]
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None) -> Tensor:
        """[B, 1, Q, L], true where a query may look."""
        if window not in self._masks:
            distance = self.positions[:, None, :, None] - torch.arange(self.slots.shape[1], device=self.slots.device)
            self._masks[window] = (distance >= 0) & (distance < window) if window else distance >= 0
        return self._masks[window]


class PagedAttention:
    """One step's attention. The model calls it once for each layer, in order."""

    def __init__(self, cache: KvCache, spans: Sequence[Span], progress: Callable[[], None]) -> None:
        self._cache = cache
        self._progress = progress
        self._layer = 0
        self._new_slots = new_slots(cache, spans)
        self._groups = [self._group(members) for members in _group_spans(spans)]

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Takes and returns [tokens, heads, size]."""
        keys, values = self._cache.write(self._layer, self._new_slots, key, value)
        self._layer += 1
        output = values.new_empty(*query.shape[:2], values.shape[-1])
        for group in self._groups:
            slots = group.slots.flatten()
            q = query.index_select(0, group.rows).to(keys.dtype).unflatten(0, group.positions.shape)
            k, v = (
                part.index_select(1, slots).unflatten(1, group.slots.shape).transpose(0, 1) for part in (keys, values)
            )
            result = _attend(
                q.transpose(1, 2), k, v, mask=group.mask(window), scaling=scaling, softcap=softcap, sinks=sinks
            )
            output[group.rows] = result.transpose(1, 2).flatten(0, 1)
            self._progress()
        return output

    def _group(self, members: list[tuple[int, Span]]) -> _Group:
        size, device = self._cache.tokens_per_block, self._cache.device
        queries = torch.arange(members[0][1].stop - members[0][1].start)
        longest = max(span.stop for _, span in members)
        width = -(-longest // size)
        tables = torch.tensor([(span.blocks + [0] * width)[:width] for _, span in members])
        starts = torch.tensor([[span.start] for _, span in members])
        # Padding repeats a sequence's last position: a masked NaN from unwritten memory would still spread.
        seen = torch.arange(longest).minimum(starts + queries[-1])
        slots = tables.gather(1, seen // size) * size + seen % size
        rows = torch.tensor([[row] for row, _ in members]) + queries
        return _Group(rows.flatten().to(device), (starts + queries).to(device), slots.to(device))


def _group_spans(spans: Sequence[Span]) -> list[list[tuple[int, Span]]]:
    """Prefill goes piece by piece. Single tokens go together, with those of a like length."""
    groups: list[list[tuple[int, Span]]] = []
    singles = []
    row = 0
    for span in spans:
        if span.stop - span.start == 1:
            singles.append((row, span))
        else:
            for start in range(span.start, span.stop, _MAX_QUERIES):
                piece = Span(start, min(start + _MAX_QUERIES, span.stop), span.blocks)
                groups.append([(row + start - span.start, piece)])
        row += span.stop - span.start
    longest = 0
    for single in sorted(singles, key=lambda single: -single[1].stop):
        if not longest or single[1].stop < longest // 2 - 32 or len(groups[-1]) * longest >= _MAX_GATHERED:
            groups.append([])
            longest = single[1].stop
        groups[-1].append(single)
    return groups


def _attend(*qkv: Tensor, mask: Tensor, scaling: float, softcap: float | None, sinks: Tensor | None) -> Tensor:
    """On [B, heads, length, size]; keys and values may have fewer heads."""
    q, k, v = qkv
    if softcap is None and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True)
    shared = q.shape[1] // k.shape[1]
    scores = (q @ k.repeat_interleave(shared, 1).mT).float() * scaling
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:  # A sink takes a share of the probability, and has no value.
        total = total.logaddexp(sinks.float().view(1, -1, 1, 1))
    return (scores - total).exp().to(v.dtype) @ v.repeat_interleave(shared, 1)
