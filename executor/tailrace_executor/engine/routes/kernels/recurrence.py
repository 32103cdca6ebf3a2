"""The scans of recurrent layers by the C kernel, which updates their state in place in the cache."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace_executor.engine.model.layers import ScanInput
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.library import Library, address
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.recurrence import TorchStates
from tailrace_executor.engine.routes.step_input import Span


class KernelStates(TorchStates):
    """Convolutions stay in torch, since they are a small part of a layer's work."""

    def __init__(self, library: Library, cache: KvCache, spans: Sequence[Span]) -> None:
        super().__init__(cache, spans)
        self._library = library
        self._runs, self._blocks, self._rows = array("q"), array("q"), 0
        for span in spans:
            self._runs.extend((self._rows, span.start, span.stop, len(self._blocks), 0, 1, 0))
            self._blocks.extend(span.blocks)
            self._rows += span.stop - span.start
        runs, count = structs.as_c_array(self._runs, structs.Run)
        self._batch = structs.Batch(
            runs=runs, run_count=count, blocks=self._blocks.buffer_info()[0], tokens_per_block=cache.tokens_per_block
        )

    def scan(self, layer: int, inputs: ScanInput) -> Tensor:
        states, tensors = self.cache.matrices[layer], [each.float().contiguous() for each in inputs[:5]]
        (_, heads, key_size, value_size), key_heads = states.shape, inputs.key.shape[1]
        # C checks no sizes.
        assert (inputs.key.shape[2], inputs.value.shape) == (key_size, (self._rows, heads, value_size))
        output = torch.empty(self._rows, heads, value_size)
        sizes = heads, key_heads, key_size, value_size
        self._library.scan(
            structs.Scan(*map(address, (*tensors, output, states)), *sizes, inputs.subtracts), self._batch
        )
        return output
