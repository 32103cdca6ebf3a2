"""Paged attention on CUDA, by a Triton kernel that reads keys and values in place in the cache."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span, cut_into_runs

_QUERIES = 32  # Queries in one Triton program: a run's tokens, times the query heads that share a KV head.
_KEYS = 32  # Keys scored in each pass of the loop.


# Triton recompiles for each new set of constants. These depend only on the model, so batches never cause that.
@triton.jit(do_not_specialize=["window", "slots"])  # type: ignore[untyped-decorator]
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    runs: tl.tensor,
    blocks: tl.tensor,
    scaling: tl.tensor,
    window: tl.tensor,
    slots: tl.tensor,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    run, kv_head = runs + 4 * tl.program_id(0), tl.program_id(1)
    row, start, stop, table = tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)
    lane, element = tl.arange(0, QUERIES), tl.arange(0, PADDED_SIZE)[None, :]
    position, head = start + lane // GROUP, kv_head * GROUP + lane % GROUP
    place, real = ((row + lane // GROUP) * HEADS + head)[:, None], (position < stop)[:, None]
    q = tl.load(query + place * KEY_SIZE + element, real & (element < KEY_SIZE), 0.0)

    # Online softmax, as in FlashAttention. An attention sink adds to the denominator, and has no value vector.
    highest, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        highest, total = tl.load(sinks + head).to(tl.float32), total + 1
    sums = tl.zeros([QUERIES, PADDED_SIZE], tl.float32)
    first = tl.maximum(start - window + 1, 0)
    while first < stop:
        seen = first + tl.arange(0, KEYS)
        block = tl.load(blocks + table + seen // TOKENS_PER_BLOCK, seen < stop, 0)
        slot = (kv_head.to(tl.int64) * slots + block * TOKENS_PER_BLOCK + seen % TOKENS_PER_BLOCK)[:, None]
        k = tl.load(keys + slot * KEY_SIZE + element, (seen < stop)[:, None] & (element < KEY_SIZE), 0.0)
        v = tl.load(values + slot * VALUE_SIZE + element, (seen < stop)[:, None] & (element < VALUE_SIZE), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scaling
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        distance = position[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        kept, weights = tl.exp(highest - higher), tl.exp(scores - higher[:, None])
        sums = sums * kept[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        highest, total = higher, total * kept + tl.sum(weights, 1)
        first += KEYS
    result = sums / tl.where(real, total[:, None], 1.0)
    tl.store(output + place * VALUE_SIZE + element, result.to(q.dtype), real & (element < VALUE_SIZE))


class TritonAttention:
    """Does what `TorchAttention` does, on CUDA."""

    def __init__(self, cache: KvCache, spans: Sequence[Span], progress: Callable[[], None]) -> None:
        self._cache = cache
        self._spans = spans
        self._progress = progress
        self._layer = 0
        self._slot_mapping = cache.slot_mapping(spans)
        self._tables: dict[int, list[Tensor]] = {}  # The result of `cut_into_runs` on the device, by run length.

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
        keys, values = self._cache.write(self._layer, self._slot_mapping, key, value)
        self._layer += 1
        (rows, heads, key_size), (_, kv_heads, value_size) = query.shape, value.shape
        group = heads // kv_heads
        queries = max(_QUERIES, triton.next_power_of_2(group))
        tokens = queries // group
        if tokens not in self._tables:
            self._tables[tokens] = [
                torch.tensor(each, device=keys.device) for each in cut_into_runs(self._spans, tokens)
            ]
        runs, blocks = self._tables[tokens]
        output = values.new_empty(rows, heads, value_size)
        _attend[len(runs) // 4, kv_heads](
            query.to(keys.dtype).contiguous(),
            keys,
            values,
            sinks,
            output,
            runs,
            blocks,
            scaling=scaling,
            window=window or 2**31 - 1,
            slots=keys.shape[1],
            SOFTCAP=softcap or 0,
            HEADS=heads,
            GROUP=group,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            PADDED_SIZE=triton.next_power_of_2(max(key_size, value_size, 16)),
            TOKENS_PER_BLOCK=self._cache.tokens_per_block,
            QUERIES=queries,
            KEYS=_KEYS,
        )
        self._progress()
        return output
