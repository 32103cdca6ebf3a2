"""Paged causal attention in plain torch. It runs where no kernel does, and tests compare the kernels with it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span

_MAX_QUERIES = 256  # A prefill is attended in pieces of this many tokens, which bounds the size of the scores.
_MAX_GATHERED = 8192  # Cached positions that a group of decoding sequences gathers at once.


class _Group:
    """Queries that go through one attention call: B sequences of Q queries, each over up to L cached positions."""

    def __init__(self, rows: Tensor, positions: Tensor, slots: Tensor, is_causal: bool) -> None:
        self.rows = rows  # [B * Q], the queries' rows in the step.
        self.positions = positions  # [B, Q]
        self.slots = slots  # [B, L], where each sequence's keys and values are in the cache.
        self._is_causal = is_causal
        self._masks: dict[int | None, Tensor] = {}

    def slots_within(self, window: int | None) -> Tensor:
        """`slots`, with those behind the window replaced. Their blocks may be another sequence's by now."""
        if not window:
            return self.slots
        oldest = (self.positions[:, :1] - window + 1).clamp(min=0)
        return self.slots.gather(1, torch.arange(self.slots.shape[1], device=self.slots.device).maximum(oldest))

    def mask(self, window: int | None) -> Tensor:
        """[B, 1, Q, L], true where a query may attend to a key."""
        if window not in self._masks:
            distance = self.positions[:, None, :, None] - torch.arange(self.slots.shape[1], device=self.slots.device)
            visible = (distance >= 0) | (not self._is_causal)
            self._masks[window] = visible & (distance < window) if window else visible
        return self._masks[window]


class TorchAttention:
    """The `Attend` function of one step. The model calls it once for each layer, in order."""

    def __init__(self, cache: KvCache, spans: Sequence[Span], progress: Callable[[], None]) -> None:
        self._cache = cache
        self._progress = progress
        self._layer = 0
        self._slot_mapping = cache.slot_mapping(spans)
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
        keys, values = self._cache.write(self._layer, self._slot_mapping, key, value)
        self._layer += 1
        query = query.to(value.dtype)  # Some models' RoPE leaves queries in float32.
        output = query.new_empty(*query.shape[:2], values.shape[-1])
        for group in self._groups:
            slots = group.slots_within(window).flatten()
            q = query.index_select(0, group.rows).unflatten(0, group.positions.shape)
            k, v = (
                part.index_select(1, slots).to(q.dtype).unflatten(1, group.slots.shape).transpose(0, 1)
                for part in (keys, values)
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
        stops = [max(span.stop, span.sees_until) for _, span in members]
        longest = max(stops)
        width = math.ceil(longest / size)
        tables = torch.tensor([(span.blocks + [0] * width)[:width] for _, span in members])
        starts = torch.tensor([[span.start] for _, span in members])
        # Shorter sequences are padded with their own last position. An unwritten slot could hold a NaN, which
        # would reach the output in spite of the mask.
        seen = torch.arange(longest).minimum(torch.tensor(stops)[:, None] - 1)
        slots = tables.gather(1, seen // size) * size + seen % size
        rows = torch.tensor([[row] for row, _ in members]) + queries
        is_causal = len(members) > 1 or not members[0][1].sees_until
        return _Group(rows.flatten().to(device), (starts + queries).to(device), slots.to(device), is_causal)


def _group_spans(spans: Sequence[Span]) -> list[list[tuple[int, Span]]]:
    """Groups of (first row, span). Each piece of a prefill is a group, and decodes are grouped by similar length."""
    groups: list[list[tuple[int, Span]]] = []
    decodes = []
    row = 0
    for span in spans:
        if span.stop - span.start == 1:
            decodes.append((row, span))
        else:
            for start in range(span.start, span.stop, _MAX_QUERIES):
                piece = span._replace(start=start, stop=min(start + _MAX_QUERIES, span.stop))
                groups.append([(row + start - span.start, piece)])
        row += span.stop - span.start
    longest = 0
    for row, span in sorted(decodes, key=lambda decode: -decode[1].stop):
        mostly_padding = span.stop < longest // 2 - 32
        if not longest or mostly_padding or len(groups[-1]) * longest >= _MAX_GATHERED:
            groups.append([])
            longest = span.stop
        groups[-1].append((row, span))
    return groups


def _attend(
    q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor, scaling: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Tensors are [B, heads, length, head size]. Keys and values may have fewer heads than queries."""
    if softcap is None and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True)
    group_size = q.shape[1] // k.shape[1]
    scores = q.float() @ k.float().repeat_interleave(group_size, 1).mT * scaling  # float16 could overflow.
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:  # An attention sink adds to the softmax's denominator, and has no value vector.
        total = total.logaddexp(sinks.float().view(1, -1, 1, 1))
    return (scores - total).exp().to(v.dtype) @ v.repeat_interleave(group_size, 1)
