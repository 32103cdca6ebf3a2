"""A model of the Llama shape with each layer in two kernel calls, so that Python costs a step next to nothing."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from ctypes import addressof
from functools import partial

import torch
from torch import Tensor

from tailrace_executor.engine.lora.adapter_files import Factors
from tailrace_executor.engine.model.checkpoint import LlamaLayer, LlamaParts, Weights, llama_linear_names
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.routes.kernels.attention import KernelAttention
from tailrace_executor.engine.routes.kernels.library import Attention, Layer, Library, Step, Update, address
from tailrace_executor.engine.routes.kernels.linear import PackedLinear
from tailrace_executor.engine.routes.kv_cache import Adapted, KvCache, LayerShape, Packed

_ADAPTED_ROWS = 24  # For one thread at a time.


def _pack(library: Library, parts: Sequence[Weights], *, gated: bool = False) -> PackedLinear:
    """Layers that share their input, as one."""
    weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat([torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts])
    return PackedLinear(library, weight, bias, gated=gated)


class _FusedLayer:
    def __init__(self, library: Library, parts: LlamaLayer, shape: LayerShape) -> None:
        self.linears = [
            _pack(library, parts.qkv),
            _pack(library, [parts.out]),
            _pack(library, parts.gate_up, gated=True),
            _pack(library, [parts.down]),
        ]
        query, key, _ = (len(part.weight) for part in parts.qkv)
        self.columns = [0, query, query + key, 0, 0, self.linears[2].outputs, 0]  # Where each original's outputs are.
        self._norms = parts.norms
        linears = (addressof(linear.struct) for linear in self.linears)
        self.struct = Layer(*linears, *map(address, self._norms), parts.epsilon)
        sizes = (shape.heads, shape.kv_heads, shape.key_size, shape.value_size, shape.window or 0)
        self.attention = Attention(None, None, None, *sizes, shape.scaling, 0)


class _PackedAdapter:
    def __init__(self, library: Library, layers: list[_FusedLayer], factors: dict[str, Factors]) -> None:
        self._linears = {name: [PackedLinear(library, each, None) for each in pair] for name, pair in factors.items()}
        updates = [
            Update(*(addressof(each.struct) for each in self._linears[name]), column) if name in factors else Update()
            for number, layer in enumerate(layers)
            for name, column in zip(llama_linear_names(number), layer.columns, strict=True)
        ]
        self.updates = (Update * len(updates))(*updates)


def _set_adapted(step: Step, adapted: Sequence[Adapted]) -> object:
    """Returns what the caller must keep alive."""
    numbers = array("q")
    for weights, start, stop in adapted:
        for row in range(start, stop, _ADAPTED_ROWS):
            numbers.extend((addressof(weights.updates), row, min(stop - row, _ADAPTED_ROWS)))
    step.adapted, step.adapted_count = numbers.buffer_info()[0], len(numbers) // 3
    return numbers


class FusedDecoder:
    def __init__(self, library: Library, parts: LlamaParts, shapes: Sequence[LayerShape], group: Group | None) -> None:
        self._group = group
        self._library = library
        self._embed, self._rotation, self._norm = parts.embed, parts.rotation, parts.norm
        self._layers = [_FusedLayer(library, *each) for each in zip(parts.layers, shapes, strict=True)]
        self._head = _pack(library, [parts.head])
        self._width = max(max(linear.inputs, linear.outputs) for layer in self._layers for linear in layer.linears)
        self._scratch = torch.empty(5, 0, self._width)  # The last two are one, which only adapters touch.

    def pack_adapter(self, factors: dict[str, Factors]) -> _PackedAdapter:
        return _PackedAdapter(self._library, self._layers, factors)

    def __call__(self, cache: KvCache, packed: Packed, progress: Callable[[], None]) -> Tensor:
        library, group = self._library, self._group
        hidden = self._embed(torch.tensor(packed.tokens))
        cos, sin = (part[0].contiguous() for part in self._rotation(hidden, torch.tensor([packed.positions()])))
        if len(hidden) > self._scratch.shape[1]:
            self._scratch = torch.empty(5, len(hidden), self._width)
        attention = KernelAttention(library, cache, packed.spans, progress)
        residual = not (group and group.place.rank)  # Counted once in a sum over ranks.
        buffers = map(address, (cos, sin, hidden, *self._scratch[:4]))
        step = Step(addressof(attention.batch), *buffers, rows=len(hidden), residual=residual)
        _in_use = _set_adapted(step, packed.adapted)
        for step.layer, (layer, keys, values) in enumerate(zip(self._layers, cache.keys, cache.values, strict=True)):
            layer.attention.keys, layer.attention.values = keys.data_ptr(), values.data_ptr()
            library.attention_half(layer.struct, layer.attention, step)
            if layer is self._layers[-1] and len(packed.rows) < len(hidden):  # Nothing reads the other rows.
                hidden = hidden[packed.rows]
                step.hidden, step.rows = hidden.data_ptr(), len(hidden)
                place = partial(bisect_left, packed.rows)
                _in_use = _set_adapted(step, [Adapted(own, place(a), place(b)) for own, a, b in packed.adapted])
            if group:
                group.sum(hidden)
            library.mlp_half(layer.struct, step)
            if group:
                group.sum(hidden)
            progress()
        return self._head.forward(self._norm(hidden))
