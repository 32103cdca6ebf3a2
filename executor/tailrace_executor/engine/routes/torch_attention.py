"""Causal attention over a paged KV cache, for sequences packed end to end, in plain torch: the kernels' reference."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tailrace_executor.engine.routes.kv_cache import KvCache, Span, new_slots

_MAX_QUERIES = 256  # Of one sequence at a time, which bounds the size of the scores.
_MAX_GATHERED = 8192  # Cached positions that a group of decoding sequences gathers at once.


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
