"""Paged attention by the C kernel, which reads keys and values in place in the cache."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.library import Library, address
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span, cut_into_runs

_RUN_TOKENS = 32  # The most tokens in a run, which is the unit of work that threads share.


class KernelAttention:
    """Does what `TorchAttention` does, for a float32 cache on the CPU. The fused route uses only its `batch`."""

    def __init__(self, library: Library, cache: KvCache, spans: Sequence[Span], progress: Callable[[], None]) -> None:
        self._library = library
        self._cache = cache
        self._progress = progress
        self._layer = 0
        self._runs, self._blocks = (array("q", numbers) for numbers in cut_into_runs(spans, _RUN_TOKENS))
        self._rows = sum(span.stop - span.start for span in spans)
        runs, run_count = structs.as_c_array(self._runs, structs.Run)
        self.batch = structs.Batch(
            runs=runs,
            blocks=self._blocks.buffer_info()[0],
            run_count=run_count,
            tokens_per_block=cache.tokens_per_block,
            slots=cache.keys[0].shape[1],
        )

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
        # C checks no sizes. `shape[::2]` of the cache is (kv_heads, head size).
        assert (rows, key.shape[1:], value.shape[1:]) == (self._rows, keys.shape[::2], values.shape[::2])
        qkv = torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], 1).float()
        sinks = None if sinks is None else sinks.float().contiguous()
        output = qkv.new_empty(rows, heads, value.shape[2])
        sizes = (heads, key.shape[1], key_size, value.shape[2], window or 0)
        layer = structs.Attention(address(keys), address(values), address(sinks), *sizes, scaling, softcap or 0)
        self._library.attention(layer, self.batch, qkv.data_ptr(), output.data_ptr())
        self._progress()
        return output
