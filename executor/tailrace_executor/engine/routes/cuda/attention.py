"""Paged attention in Triton, which reads keys and values in place in the cache.

A program takes one run and one KV head. Its tile of queries has every query head of that KV head, for each of the run's
tokens, so a key is read once for all of them. A few decoding sequences would leave most of the GPU idle, so each one's
keys are split among several programs, and a second kernel merges their results.

The grid depends on the number of runs and never on their lengths, so a CUDA graph can replay it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace_executor.engine.devices import upload
from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.routes.cuda.tables import cut_into_runs, join, split
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span
from tailrace_executor.engine.routes.torch_attention import TorchAttention

_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 8  # Decoding splits its keys until it has about this many programs for each of the GPU's SMs.
_LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are in base 2, which is what the hardware exponentiates.
_LOWEST = tl.constexpr(-1e30)  # Stands in for minus infinity where that would give a NaN.


# Triton compiles a kernel anew for each set of constants. These depend only on the model, so no batch causes that.
@triton.jit(do_not_specialize=["window", "slots"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,  # With `log_totals` it is [runs, heads, splits, size], and otherwise [rows, heads, size].
    log_totals: tl.tensor,  # [runs, heads, splits] for decoding, and otherwise None.
    runs: tl.tensor,
    blocks: tl.tensor,
    scaling: tl.tensor,
    window: tl.tensor,
    slots: tl.tensor,
    query_stride: tl.tensor,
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
    run, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    row, table = tl.load(runs + 4 * run), blocks + tl.load(runs + 4 * run + 3)
    start, stop = tl.load(runs + 4 * run + 1).to(tl.int32), tl.load(runs + 4 * run + 2).to(tl.int32)
    lane, element = tl.arange(0, QUERIES), tl.arange(0, PADDED_SIZE)[None, :]
    token, head = lane // GROUP, kv_head * GROUP + lane % GROUP
    position = start + token
    query += ((row + token) * query_stride + head * KEY_SIZE)[:, None]
    q = tl.load(query + element, (position < stop)[:, None] & (element < KEY_SIZE), 0.0)
    keys += kv_head.to(tl.int64) * slots * KEY_SIZE
    values += kv_head.to(tl.int64) * slots * VALUE_SIZE

    # Online softmax, as in FlashAttention. An attention sink adds to the denominator, and has no value vector.
    highest, total = tl.full([QUERIES], _LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        highest = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, highest)
        total = tl.where(split == 0, total + 1, total)
    sums = tl.zeros([QUERIES, PADDED_SIZE], tl.float32)
    oldest = tl.maximum(start - window + 1, 0)
    share = tl.cdiv(stop - oldest, splits * KEYS) * KEYS
    for first in range(oldest + split * share, tl.minimum(oldest + (split + 1) * share, stop), KEYS):
        seen = first + tl.arange(0, KEYS)
        block = tl.load(table + seen // TOKENS_PER_BLOCK, seen < stop, 0).to(tl.int32)
        slot = (block * TOKENS_PER_BLOCK + seen % TOKENS_PER_BLOCK).to(tl.int64)[:, None]
        written = (seen < stop)[:, None]
        k = tl.load(keys + slot * KEY_SIZE + element, written & (element < KEY_SIZE), 0.0)
        v = tl.load(values + slot * VALUE_SIZE + element, written & (element < VALUE_SIZE), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SOFTCAP > 0:  # tanh(x) = 2 * sigmoid(2 * x) - 1
            scores = (2 * tl.sigmoid(scores * (scaling * 2 / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scaling * _LOG2_E
        visible = (seen[None, :] <= position[:, None]) & (seen[None, :] > (position - window)[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        kept, weights = tl.exp2(highest - higher), tl.exp2(scores - higher[:, None])
        sums = tl.dot(weights.to(v.dtype), v, sums * kept[:, None], input_precision="ieee")
        highest, total = higher, total * kept + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # A split with no keys then gives zeros, which the merge weights by 0.
    if log_totals is None:
        place, is_real = (row + token) * HEADS + head, position < stop
    else:
        place, is_real = (run.to(tl.int64) * HEADS + head) * splits + split, token == 0
        tl.store(log_totals + place, highest + tl.log2(total), is_real)
    result = (sums / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + place[:, None] * VALUE_SIZE + element, result, is_real[:, None] & (element < VALUE_SIZE))


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    runs: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """A program takes one run and one query head."""
    run, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, element = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_SIZE)
    place = (run * HEADS + head) * splits + split
    log_total = tl.load(log_totals + place, split < splits, float("-inf"))
    weights = tl.exp2(log_total - tl.max(log_total, 0))
    exists = (split < splits)[:, None] & (element < VALUE_SIZE)[None, :]
    part = tl.load(parts + place[:, None] * VALUE_SIZE + element[None, :], exists, 0.0)
    result = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    output += (tl.load(runs + 4 * run) * HEADS + head) * VALUE_SIZE
    tl.store(output + element, result.to(output.dtype.element_ty), element < VALUE_SIZE)


class _Tile(NamedTuple):
    queries: int  # A run's tokens, times the query heads that share a KV head.
    keys: int  # In each pass of the loop.
    warps: int
    stages: int  # How many passes' loads are under way at once.


class Gpu(NamedTuple):
    processors: int = 1
    has_wgmma: bool = False  # Hopper's matrix products, whose operands need no registers.


def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu()
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, properties.major == 9)


def _tile(shape: LayerShape, dtype: torch.dtype, *, decoding: bool, has_wgmma: bool = False) -> _Tile:
    """The largest tile that stays in registers, and in the 99 KiB of shared memory of the smaller GPUs."""
    size = _padded_size(shape)
    if dtype == torch.float32:  # Tensor cores would round it, so it runs on ordinary ones.
        tile = _Tile(16, 16, 4, 2)
    elif decoding:
        tile = _Tile(16, 64 if size <= 128 else 32, 4, 3)
    else:
        tile = _Tile(128 if size <= 128 else 64, 64 if size <= (128 if has_wgmma else 64) else 32, 8, 3)
    return tile._replace(queries=max(tile.queries, triton.next_power_of_2(shape.heads // shape.kv_heads)))


def _padded_size(shape: LayerShape) -> int:
    return int(triton.next_power_of_2(max(shape.key_size, shape.value_size, 16)))


def run_tokens(shape: LayerShape, dtype: torch.dtype) -> int:
    """The most tokens in one of a prefill's runs."""
    return _tile(shape, dtype, decoding=False).queries // (shape.heads // shape.kv_heads)


def attend(
    query: Tensor,
    cache: KvCache,
    layer: int,
    shape: LayerShape,
    runs: Sequence[Tensor],
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes and returns [rows, heads * size]. `runs` is the last three of `Tables`.

    The rows' own keys and values must be in the cache already. `query` may have further columns, which are ignored.
    """
    (decodes, prefills, blocks), keys, values = runs, cache.keys[layer], cache.values[layer]
    output, gpu = query.new_empty(len(query), shape.heads * shape.value_size), describe_gpu(query.device)
    sizes: dict[str, Any] = {"HEADS": shape.heads, "VALUE_SIZE": shape.value_size, "PADDED_SIZE": _padded_size(shape)}

    def launch(table: Tensor, splits: int, results: Tensor, log_totals: Tensor | None) -> None:
        tile = _tile(shape, keys.dtype, decoding=log_totals is not None, has_wgmma=gpu.has_wgmma)
        _attend[len(table) // 4, shape.kv_heads, splits](
            *(query, keys, values, sinks, results, log_totals, table, blocks),
            scaling=float(shape.scaling),
            window=min(shape.window or 2**30, 2**30),
            slots=keys.shape[1],
            query_stride=query.stride(0),
            SOFTCAP=softcap or 0,
            GROUP=shape.heads // shape.kv_heads,
            KEY_SIZE=shape.key_size,
            TOKENS_PER_BLOCK=cache.tokens_per_block,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **sizes,
        )

    if len(prefills):
        launch(prefills, 1, output, None)
    if count := len(decodes) // 4:
        splits = min(max(gpu.processors * _PROGRAMS_PER_PROCESSOR // (count * shape.kv_heads), 1), _MAX_SPLITS)
        parts = query.new_empty(count, shape.heads, splits, shape.value_size, dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:3])
        launch(decodes, splits, parts, log_totals)
        _merge_splits[count, shape.heads](parts, log_totals, decodes, output, splits, MAX_SPLITS=_MAX_SPLITS, **sizes)
    return output


class TritonAttention:
    """For the stock route: does what `TorchAttention` does."""

    def __init__(self, cache: KvCache, spans: Sequence[Span], progress: Callable[[], None]) -> None:
        self._cache = cache
        self._spans = spans
        self._progress = progress
        self._layer = 0
        self._slot_mapping = cache.slot_mapping(spans)
        self._runs: dict[int, list[Tensor]] = {}  # By `run_tokens`, which may differ between layers.
        # The kernel is causal, so torch takes the few steps in which an image's tokens see each other.
        self._two_way = TorchAttention(cache, spans, progress) if any(span.sees_until for span in spans) else None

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
        if self._two_way:
            return self._two_way(query, key, value, scaling, window, softcap, sinks)
        keys, _ = self._cache.write(self._layer, self._slot_mapping, key, value)
        shape = LayerShape(query.shape[1], key.shape[1], key.shape[2], value.shape[2], scaling, window)
        if (tokens := run_tokens(shape, keys.dtype)) not in self._runs:
            runs = cut_into_runs(self._spans, tokens)
            self._runs[tokens] = split(upload(join(runs), keys.device), runs)
        # A contiguous tensor of one row may claim any stride, and Triton compiles for strides. `view(-1)` resets it.
        queries = query.to(keys.dtype).contiguous().view(-1).view(len(query), -1)
        output = attend(queries, self._cache, self._layer, shape, self._runs[tokens], softcap, sinks)
        self._layer += 1
        self._progress()
        return output.view(len(query), shape.heads, shape.value_size).to(value.dtype)
