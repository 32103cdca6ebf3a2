"""Paged attention by the C kernel, which reads keys and values in place in the cache."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.library import Library, address
from tailrace_executor.engine.routes.kernels.panels import FLOAT_FORMATS
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span

_RUN_TOKENS = 32  # The most tokens in a run, which is the unit of work that threads share.
# A decoding token's keys are shared among threads in pieces. Their number depends on the sequence's length alone, so
# that neither the batch nor the number of threads changes the result.
_PIECE_KEYS, _MOST_PIECES = 128, 32


class KernelBatch:
    """A step's `structs.Batch`, and the memory that it points to."""

    def __init__(self, cache: KvCache, spans: Sequence[Span], deterministic: bool = False) -> None:
        """With `deterministic`, each token is a run of its own, so a prompt rounds as it would if it were decoded.

        Threads then never share one token's keys: a whole prompt's partial results could take gigabytes.
        """
        self._runs, self._blocks = runs, blocks = array("q"), array("q")
        self.rows, is_split, length = 0, False, 1 if deterministic else _RUN_TOKENS
        for span in spans:
            start, stop, table = span.start, span.stop, len(blocks)
            if stop - start == 1 and not deterministic and (pieces := min(stop // _PIECE_KEYS, _MOST_PIECES)) > 1:
                is_split = True
                for piece in range(pieces):
                    runs.extend((self.rows, start, stop, table, piece, pieces, 0))
            else:
                for first in range(start, stop, length):
                    end = min(first + length, stop)
                    runs.extend((self.rows + first - start, first, end, table, 0, 1, span.sees_until))
            blocks.extend(span.blocks)
            self.rows += stop - start
        first_run, run_count = structs.as_c_array(runs, structs.Run)
        self._partials = None
        if is_split:
            self._partials = torch.empty(run_count, max(each.heads * (each.value_size + 2) for each in cache.shapes))
        self.struct = structs.Batch(
            runs=first_run,
            blocks=blocks.buffer_info()[0],
            partials=address(self._partials),
            run_count=run_count,
            tokens_per_block=cache.tokens_per_block,
            slots=cache.num_blocks * cache.tokens_per_block,
        )


class KernelAttention:
    """Does what `TorchAttention` does, on the CPU."""

    def __init__(self, library: Library, cache: KvCache, spans: Sequence[Span], progress: Callable[[], None]) -> None:
        self._library = library
        self._cache = cache
        self._progress = progress
        self._layer = 0
        self._batch = KernelBatch(cache, spans)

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
        assert (rows, key.shape[1:], value.shape[1:]) == (self._batch.rows, keys.shape[::2], values.shape[::2])
        qkv = torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], 1).float()
        sinks = None if sinks is None else sinks.float().contiguous()
        output = qkv.new_empty(rows, heads, value.shape[2])
        sizes = (FLOAT_FORMATS[keys.dtype], heads, key.shape[1], key_size, value.shape[2], window or 0)
        layer = structs.Attention(address(keys), address(values), address(sinks), *sizes, scaling, softcap or 0)
        self._library.attention(layer, self._batch.struct, qkv.data_ptr(), output.data_ptr())
        self._progress()
        return output.to(query.dtype)
