"""One step's attention by the C kernel, which reads the cache's pages in place."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tailrace_executor.engine.routes.kernels.library import Attention, Batch, Library, address
from tailrace_executor.engine.routes.kv_cache import KvCache, Span, cut_into_runs

_RUN_TOKENS = 32  # Threads share the work run by run.


class KernelAttention:
    """Stands in for `PagedAttention`, for a float32 cache on the CPU."""

    def __init__(self, library: Library, cache: KvCache, spans: Sequence[Span], progress: Callable[[], None]) -> None:
        self._library = library
        self._cache = cache
        self._progress = progress
        self._layer = 0
        self._runs, self._blocks = (array("q", numbers) for numbers in cut_into_runs(spans, _RUN_TOKENS))
        self._rows = sum(span.stop - span.start for span in spans)
        tables = (self._runs.buffer_info()[0], self._blocks.buffer_info()[0])
        self.batch = Batch(*tables, len(self._runs) // 4, cache.tokens_per_block, cache.keys[0].shape[1])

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
        keys, values = self._cache.keys[self._layer], self._cache.values[self._layer]
        self._layer += 1
        rows, heads, key_size = query.shape
        assert (rows, key.shape[1:], value.shape[1:]) == (self._rows, keys.shape[::2], values.shape[::2])
        qkv = torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], 1).float()
        sinks = None if sinks is None else sinks.float().contiguous()
        output = qkv.new_empty(rows, heads, value.shape[2])
        sizes = (heads, key.shape[1], key_size, value.shape[2], window or 0)
        layer = Attention(address(keys), address(values), address(sinks), *sizes, scaling, softcap or 0)
        self._library.attention(layer, self.batch, qkv.data_ptr(), output.data_ptr())
        self._progress()
        return output
