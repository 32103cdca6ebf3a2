"""A model of the Llama shape with each layer in two kernel calls, so that Python costs a step next to nothing."""

from collections.abc import Callable, Sequence
from ctypes import addressof

import torch
from torch import Tensor

from tailrace_executor.engine.attention import KvCache, LayerShape, Packed
from tailrace_executor.engine.group import Group
from tailrace_executor.engine.hf import LlamaLayer, LlamaParts, Weights
from tailrace_executor.engine.kernels.attention import KernelAttention
from tailrace_executor.engine.kernels.library import Attention, Layer, Library, Step, address
from tailrace_executor.engine.kernels.linear import PackedLinear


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
        self._norms = parts.norms
        linears = (addressof(linear.struct) for linear in self.linears)
        self.struct = Layer(*linears, *map(address, self._norms), parts.epsilon)
        sizes = (shape.heads, shape.kv_heads, shape.key_size, shape.value_size, shape.window or 0)
        self.attention = Attention(None, None, None, *sizes, shape.scaling, 0)


class FusedDecoder:
    def __init__(self, library: Library, parts: LlamaParts, shapes: Sequence[LayerShape], group: Group | None) -> None:
        self._group = group
        self._library = library
        self._embed, self._rotation, self._norm = parts.embed, parts.rotation, parts.norm
        self._layers = [_FusedLayer(library, *each) for each in zip(parts.layers, shapes, strict=True)]
        self._head = _pack(library, [parts.head])
        self._width = max(max(linear.inputs, linear.outputs) for layer in self._layers for linear in layer.linears)
        self._scratch = torch.empty(3, 0, self._width)

    def __call__(self, cache: KvCache, packed: Packed, progress: Callable[[], None]) -> Tensor:
        library, group = self._library, self._group
        hidden = self._embed(torch.tensor(packed.tokens))
        cos, sin = (part[0].contiguous() for part in self._rotation(hidden, torch.tensor([packed.positions()])))
        if len(hidden) > self._scratch.shape[1]:
            self._scratch = torch.empty(3, len(hidden), self._width)
        attention = KernelAttention(library, cache, packed.spans, progress)
        residual = not (group and group.place.rank)  # Counted once in a sum over ranks.
        step = Step(
            addressof(attention.batch), *map(address, (cos, sin, hidden, *self._scratch)), len(hidden), residual
        )
        for layer, keys, values in zip(self._layers, cache.keys, cache.values, strict=True):
            layer.attention.keys, layer.attention.values = keys.data_ptr(), values.data_ptr()
            library.attention_half(layer.struct, layer.attention, step)
            if layer is self._layers[-1] and len(packed.rows) < len(hidden):  # Nothing reads the other rows.
                hidden = hidden[packed.rows]
                step.hidden, step.rows = hidden.data_ptr(), len(hidden)
            if group:
                group.sum(hidden)
            library.mlp_half(layer.struct, step)
            if group:
                group.sum(hidden)
            progress()
        return self._head.forward(self._norm(hidden))
