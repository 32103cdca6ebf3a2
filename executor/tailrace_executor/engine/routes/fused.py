"""The fused route: a Llama-shaped model runs in a few C calls, so a step spends little time in Python.

The structs hold raw addresses. Whatever an address points into must stay referenced for as long as C may use it.
"""

import contextlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from ctypes import addressof

import torch
from torch import Tensor

from tailrace_executor.engine.lora.adapter_files import Factors
from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.model.llama_layout import LlamaLayer, LlamaParts, Mixture, linear_names
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.attention import KernelBatch
from tailrace_executor.engine.routes.kernels.experts import PackedExperts
from tailrace_executor.engine.routes.kernels.library import address
from tailrace_executor.engine.routes.kernels.linear import PackedLinear, Packer
from tailrace_executor.engine.routes.kernels.panels import FLOAT_FORMATS
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.rotations import Rotations
from tailrace_executor.engine.routes.step_input import AdapterRows, StepInput
from tailrace_executor.memory import release_free_memory

_ADAPTER_TASK_ROWS = 24  # An adapter's rows are shared among the threads in tasks of at most this many.
_WORK_PER_CALL = 1 << 30  # Rows times bytes of weights. It keeps a C call so short that progress is reported often.


class FusedRoute:
    """A `Route` for Llama-shaped models on a CPU."""

    fused = True
    fills_logit_outputs = True
    takes_stand_ins = False

    def __init__(
        self,
        packer: Packer,
        parts: LlamaParts,
        shapes: Sequence[LayerShape],
        max_seq_len: int,
        group: Group | None,
        deterministic: bool,
    ) -> None:
        self._deterministic = deterministic
        self._group = group
        self._packer = packer
        self._rotations = Rotations(parts.rotary_embedding, max_seq_len)
        self._layers = [_FusedLayer(packer, layer, shape) for layer, shape in zip(parts.layers, shapes, strict=True)]
        self._layer_structs = (structs.Layer * len(shapes))(*(layer.struct for layer in self._layers))
        self._layers_name = parts.layers_name
        self._final_norm, self._epsilon = parts.final_norm, parts.epsilon
        self._head = packer.pack(*parts.head)
        self._embedding = self._head if parts.embedding is parts.head.weight else packer.pack(parts.embedding)
        self._mixtures = [layer.mixture for layer in self._layers if layer.mixture]
        self._half_bytes = max(layer.bytes_for_row for layer in self._layers) // 2
        self._width = max(max(linear.inputs, linear.outputs) for layer in self._layers for linear in layer.linears)
        self._cache: KvCache | None = None
        # The ranks' outputs are summed, so only one adds the residual.
        self._state = structs.Step(residual=group is None or group.place.rank == 0)
        self._make_scratch(1)

    def pack_adapter(self, factors: dict[str, Factors]) -> "_PackedAdapter":
        return _PackedAdapter(Packer(self._packer.library), self._layers, self._layers_name, factors)

    @contextlib.contextmanager
    def favouring(self, experts: Sequence[Tensor]) -> Iterator[None]:
        """Within this, these experts win their routers' close calls. Each layer with experts has its [row, top k].

        It is for one step, all of whose rows need logits.
        """
        for mixture, favoured in zip(self._mixtures, experts, strict=True):
            mixture.router_struct.favoured = address(favoured)
        try:
            yield
        finally:
            for mixture in self._mixtures:
                mixture.router_struct.favoured = None

    def forward(self, cache: KvCache, step: StepInput, progress: Callable[[], None]) -> Tensor:
        state, rows, last = self._state, len(step.tokens), 2 * len(self._layers) - 1
        if cache is not self._cache:
            self._use_cache(cache)
        if rows > self._scratch.shape[1]:
            self._make_scratch(rows)
        batch = KernelBatch(cache, step.spans, self._deterministic)
        state.batch, state.workspace = addressof(batch.struct), addressof(self._packer.workspace(rows))
        state.rotates_by_row = step.rope_positions is not None
        if step.rope_positions is None:
            state.rotations = self._rotations.up_to(max(span.stop for span in step.spans))
        else:
            state.rotations = self._rotations.at(step.rope_positions)

        hidden = self._embed(step.tokens)
        first = self._add_images(hidden, step, progress)
        if len(step.logit_rows) == rows:
            self._run_halves(range(first, last + 1), hidden, step.adapter_rows, progress)
        else:
            # Every row's keys and values are cached before the last MLP, so that runs only on rows that need logits.
            self._run_halves(range(first, last), hidden, step.adapter_rows, progress)
            hidden = hidden[step.logit_rows]
            self._run_halves(range(max(first, last), last + 1), hidden, _among_logit_rows(step), progress)
        return self._run_head(step)

    def _embed(self, tokens: list[int]) -> Tensor:
        if not 0 <= min(tokens) <= max(tokens) < self._embedding.outputs:  # C checks nothing.
            raise IndexError("a token id is outside the vocabulary")
        hidden, ids = torch.empty(len(tokens), self._embedding.inputs), array("q", tokens)
        self._packer.library.embed(self._embedding.struct, ids.buffer_info()[0], len(ids), hidden.data_ptr())
        return hidden

    def _add_images(self, hidden: Tensor, step: StepInput, progress: Callable[[], None]) -> int:
        """Also runs the layers to whose output images add. Returns how many halves that was."""
        if not step.images:
            return 0
        rows, features = step.images
        hidden[rows] = features[0].float()
        for layer, addition in enumerate(features[1:]):
            self._run_halves(range(2 * layer, 2 * layer + 2), hidden, step.adapter_rows, progress)
            hidden[rows] += addition
        return 2 * len(features) - 2

    def _run_halves(
        self, halves: range, hidden: Tensor, adapter_rows: Sequence[AdapterRows], progress: Callable[[], None]
    ) -> None:
        state, adapter_tasks = self._state, _adapter_tasks(adapter_rows)
        state.hidden, state.rows = hidden.data_ptr(), hidden.shape[0]
        state.adapted, state.adapted_count = structs.as_c_array(adapter_tasks, structs.Adapted)
        per_call = 1 if self._group else max(_WORK_PER_CALL // (self._half_bytes * max(state.rows, 1)), 1)
        for first in halves[::per_call]:
            self._packer.library.run_halves(self._layer_structs, first, min(first + per_call, halves.stop), state)
            if self._group:
                self._group.all_reduce(hidden)
            progress()

    def _run_head(self, step: StepInput) -> Tensor:
        logits = torch.empty(len(step.logit_rows), self._head.outputs)
        addresses = _row_addresses(logits)
        for first, output in step.logit_outputs:
            assert (output.shape[1], output.dtype) == (self._head.outputs, torch.float32)
            addresses[first : first + len(output)] = _row_addresses(output)
        norm = self._final_norm.data_ptr()
        self._packer.library.run_head(self._head.struct, norm, self._epsilon, self._state, addresses.buffer_info()[0])
        if step.hidden_states is not None:  # `run_head` has left the output of the final norm in this scratch.
            step.hidden_states.view(-1).copy_(self._scratch[0].view(-1)[: step.hidden_states.numel()])
        return logits

    def _use_cache(self, cache: KvCache) -> None:
        self._cache = cache
        for layer, keys, values in zip(self._layers, cache.keys, cache.values, strict=True):
            attention = layer.attention
            attention.keys, attention.values, attention.format = (
                address(keys),
                address(values),
                FLOAT_FORMATS[keys.dtype],
            )

    def _make_scratch(self, rows: int) -> None:
        """The C `Step`'s buffers. `gains`, for adapters' updates to gate and up, takes two slices."""
        self._scratch, state = torch.empty(5, rows, self._width), self._state
        state.normed, state.wide, state.attended, state.gains = map(address, self._scratch[:4])
        top_k = max((mixture.router_struct.top_k for mixture in self._mixtures), default=0)
        self._choices = torch.empty(rows, top_k, dtype=torch.int64), torch.empty(rows, top_k)
        state.chosen, state.chosen_weights = map(address, self._choices)


class _FusedLayer:
    """One decoder layer's packed weights, and the structs that describe it to C."""

    def __init__(self, packer: Packer, layer: LlamaLayer, shape: LayerShape) -> None:
        qkv = packer.merge(layer.qkv)
        out = packer.pack(*layer.out)
        self.mixture: _FusedMixture | None = None
        if isinstance(layer.mlp, Mixture):
            self.mixture = mixture = _FusedMixture(packer, layer.mlp)
            self.linears, gate_width = [qkv, out, mixture.router], 0
            mlp = {"router": mixture.router_struct, "experts": mixture.experts.struct}
        else:
            gate_up, down = packer.merge(layer.mlp.gate_up, gated=True), packer.pack(*layer.mlp.down)
            self.linears, gate_width = [qkv, out, gate_up, down], gate_up.outputs
            mlp = {"gate_up": gate_up.struct, "down": down.struct}
        self.bytes_for_row = sum(linear.nbytes for linear in self.linears)
        self.bytes_for_row += self.mixture.bytes_for_row if self.mixture else 0
        # For each of `linear_names` (q, k, v, o, gate, up, down), its first column in the merged layer's output.
        query_width, key_width, _ = (len(part.weight) for part in layer.qkv)
        self.first_columns = [0, query_width, query_width + key_width, 0, 0, gate_width, 0]
        self._norms, self._sinks = layer.norms, layer.sinks
        self.attention = structs.Attention(
            sinks=address(self._sinks),
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            window=shape.window or 0,
            scaling=shape.scaling,
        )
        parts = {"attention": self.attention, "qkv": qkv.struct, "out": out.struct, **mlp}
        self.struct = struct = structs.Layer(**{name: addressof(part) for name, part in parts.items()})
        struct.attention_norm, struct.mlp_norm, struct.query_norm, struct.key_norm = map(address, self._norms)
        struct.epsilon = layer.epsilon
        release_free_memory()  # That of the layer before, so that the model is never in memory twice.


class _FusedMixture:
    """One decoder layer's packed router and experts."""

    def __init__(self, packer: Packer, mixture: Mixture) -> None:
        # In float32, whatever the model's precision.
        self.router = Packer(packer.library, observe=packer.observe).pack(*mixture.router)
        self.router_struct = structs.Router(addressof(self.router.struct), None, mixture.top_k, mixture.normalizes)
        self.experts = PackedExperts.of(packer, mixture.experts)
        self.experts.reserve(mixture.top_k)
        self.bytes_for_row = mixture.top_k * self.experts.expert_bytes


class _PackedAdapter:
    """A LoRA adapter as C reads it: an `Update` for every linear layer of the model, empty where it changes none."""

    def __init__(self, packer: Packer, layers: list[_FusedLayer], prefix: str, factors: dict[str, Factors]) -> None:
        self._linears: list[PackedLinear] = []
        updates = []
        for index, layer in enumerate(layers):
            for name, column in zip(linear_names(prefix, index), layer.first_columns, strict=True):
                if name in factors:
                    down, up = map(packer.pack, factors[name])
                    self._linears += [down, up]
                    updates.append(structs.Update(addressof(down.struct), addressof(up.struct), column))
                else:
                    updates.append(structs.Update())
        self.updates = (structs.Update * len(updates))(*updates)


def _row_addresses(matrix: Tensor) -> "array[int]":
    start = address(matrix) or 0
    return array("Q", range(start, start + matrix.nbytes, matrix.shape[1] * matrix.itemsize))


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
