"""The fused route: each layer of a Llama-shaped model is two C calls, so a step spends little time in Python.

The structs hold raw addresses. Whatever an address points into must stay referenced for as long as C may use it.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from ctypes import addressof

import torch
from torch import Tensor

from tailrace_executor.engine.lora.adapter_files import Factors
from tailrace_executor.engine.model.layers import LayerShape, Weights
from tailrace_executor.engine.model.llama_layout import LlamaLayer, LlamaParts, linear_names
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.attention import KernelAttention
from tailrace_executor.engine.routes.kernels.library import Library, address
from tailrace_executor.engine.routes.kernels.linear import PackedLinear
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import AdapterRows, StepInput

_ADAPTER_TASK_ROWS = 24  # An adapter's rows are shared among the threads in tasks of at most this many.


class FusedRoute:
    """A `Route` for Llama-shaped models in float32 on a CPU."""

    fused = True

    def __init__(self, library: Library, parts: LlamaParts, shapes: Sequence[LayerShape], group: Group | None) -> None:
        self._group = group
        self._library = library
        self._embed = parts.embed
        self._rotary_embedding = parts.rotary_embedding
        self._final_norm = parts.final_norm
        self._layers = [_FusedLayer(library, layer, shape) for layer, shape in zip(parts.layers, shapes, strict=True)]
        self._head = _merge_linears(library, [parts.head])
        self._width = max(max(linear.inputs, linear.outputs) for layer in self._layers for linear in layer.linears)
        self._scratch = self._new_scratch(0)

    def pack_adapter(self, factors: dict[str, Factors]) -> "_PackedAdapter":
        return _PackedAdapter(self._library, self._layers, factors)

    def forward(self, cache: KvCache, step: StepInput, progress: Callable[[], None]) -> Tensor:
        library, group = self._library, self._group
        hidden = self._embed(torch.tensor(step.tokens))
        cos, sin = (part[0].contiguous() for part in self._rotary_embedding(hidden, torch.tensor([step.positions()])))
        if len(hidden) > self._scratch.shape[1]:
            self._scratch = self._new_scratch(len(hidden))
        attention = KernelAttention(library, cache, step.spans, progress)
        normed, wide, attended, gains = map(address, self._scratch[:4])
        state = structs.Step(
            batch=addressof(attention.batch),
            cos=address(cos),
            sin=address(sin),
            hidden=address(hidden),
            normed=normed,
            wide=wide,
            attended=attended,
            gains=gains,
            rows=len(hidden),
            residual=group is None or group.place.rank == 0,  # The ranks' outputs are summed, so only one adds it.
        )
        adapter_tasks = _adapter_tasks(step.adapter_rows)
        state.adapted, state.adapted_count = structs.as_c_array(adapter_tasks, structs.Adapted)

        for index, layer in enumerate(self._layers):
            state.layer = index
            layer.attention.keys, layer.attention.values = cache.keys[index].data_ptr(), cache.values[index].data_ptr()
            library.attention_half(layer.struct, layer.attention, state)
            if layer is self._layers[-1] and len(step.logit_rows) < len(hidden):
                # Every row's keys and values are cached by now, so the last MLP runs only on rows that need logits.
                hidden = hidden[step.logit_rows]
                state.hidden, state.rows = hidden.data_ptr(), len(hidden)
                adapter_tasks = _adapter_tasks(_among_logit_rows(step))
                state.adapted, state.adapted_count = structs.as_c_array(adapter_tasks, structs.Adapted)
            if group:
                group.all_reduce(hidden)
            library.mlp_half(layer.struct, state)
            if group:
                group.all_reduce(hidden)
            progress()
        return self._head.forward(self._final_norm(hidden))

    def _new_scratch(self, rows: int) -> Tensor:
        """The C `Step`'s four buffers. The last, for adapters' updates to gate and up, takes two slices."""
        return torch.empty(5, rows, self._width)


class _FusedLayer:
    """One decoder layer's packed weights, and the structs that describe it to C."""

    def __init__(self, library: Library, layer: LlamaLayer, shape: LayerShape) -> None:
        qkv = _merge_linears(library, layer.qkv)
        out = _merge_linears(library, [layer.out])
        gate_up = _merge_linears(library, layer.gate_up, gated=True)
        down = _merge_linears(library, [layer.down])
        self.linears = [qkv, out, gate_up, down]
        # For each of `linear_names` (q, k, v, o, gate, up, down), its first column in the merged layer's output.
        query_width, key_width, _ = (len(part.weight) for part in layer.qkv)
        self.first_columns = [0, query_width, query_width + key_width, 0, 0, gate_up.outputs, 0]
        self._norms = layer.norms
        linears = (addressof(linear.struct) for linear in self.linears)
        self.struct = structs.Layer(*linears, *map(address, self._norms), layer.epsilon)
        self.attention = structs.Attention(
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            window=shape.window or 0,
            scaling=shape.scaling,
        )


class _PackedAdapter:
    """A LoRA adapter as C reads it: an `Update` for every linear layer of the model, empty where it changes none."""

    def __init__(self, library: Library, layers: list[_FusedLayer], factors: dict[str, Factors]) -> None:
        self._linears: list[PackedLinear] = []
        updates = []
        for index, layer in enumerate(layers):
            for name, column in zip(linear_names(index), layer.first_columns, strict=True):
                if name in factors:
                    down, up = (PackedLinear(library, factor, None) for factor in factors[name])
                    self._linears += [down, up]
                    updates.append(structs.Update(addressof(down.struct), addressof(up.struct), column))
                else:
                    updates.append(structs.Update())
        self.updates = (structs.Update * len(updates))(*updates)


def _merge_linears(library: Library, parts: Sequence[Weights], *, gated: bool = False) -> PackedLinear:
    """Packs linear layers that share their input as one layer."""
    weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat([torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts])
    return PackedLinear(library, weight, bias, gated=gated)


def _adapter_tasks(adapter_rows: Sequence[AdapterRows]) -> "array[int]":
    """The fields of one `structs.Adapted` after another."""
    fields = array("q")
    for weights, start, stop in adapter_rows:
        for row in range(start, stop, _ADAPTER_TASK_ROWS):
            fields.extend((addressof(weights.updates), row, min(stop - row, _ADAPTER_TASK_ROWS)))
    return fields


def _among_logit_rows(step: StepInput) -> list[AdapterRows]:
    """The adapters' ranges, renumbered for a hidden state that has only the rows in `step.logit_rows`."""
    return [
        AdapterRows(weights, bisect_left(step.logit_rows, start), bisect_left(step.logit_rows, stop))
        for weights, start, stop in step.adapter_rows
    ]
