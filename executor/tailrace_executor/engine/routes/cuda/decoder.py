"""A Llama-shaped model as launches of kernels. It reads nothing on the host, so a CUDA graph can capture it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from tailrace_executor.engine.lora.adapter_files import Factors
from tailrace_executor.engine.model.layers import Weights
from tailrace_executor.engine.model.llama_layout import LlamaLayer, LlamaParts, Mlp, linear_names
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.routes.cuda import lora
from tailrace_executor.engine.routes.cuda.attention import attend
from tailrace_executor.engine.routes.cuda.pointwise import add_and_norm, gate, rotate_and_cache
from tailrace_executor.engine.routes.cuda.tables import Tables
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.rotations import rotation_table
from tailrace_executor.engine.routes.step_input import ImageRows


class MergedLinear(NamedTuple):
    """Linear layers that share their input, and run as one."""

    weight: Tensor
    bias: Tensor | None
    parts: dict[str, int]  # The number of outputs of each, by module name.
    number: int  # Among all of the model's, which is its place in an adapter's directory.


class _Layer(NamedTuple):
    qkv: MergedLinear
    out: MergedLinear
    gate_up: MergedLinear
    down: MergedLinear
    attention_norm: Tensor
    mlp_norm: Tensor
    head_norms: list[Tensor | None]
    epsilon: float


class Decoder:
    """It shares its weights with transformers' modules, which go on working, so the stock route stays at hand."""

    def __init__(self, parts: LlamaParts, max_seq_len: int, max_lora_rank: int, group: Group | None) -> None:
        assert isinstance(parts.embedding, Tensor) and isinstance(parts.head.weight, Tensor)
        self.dtype, self.device = parts.embedding.dtype, parts.embedding.device
        self._embedding, self._head = parts.embedding, (parts.head.weight, parts.head.bias)
        self._final_norm, self._epsilon = parts.final_norm, parts.epsilon
        self._layers = [_merge_layer(parts.layers_name, index, layer) for index, layer in enumerate(parts.layers)]
        self.linears = [each for layer in self._layers for each in (layer.qkv, layer.out, layer.gate_up, layer.down)]
        self._rotary = parts.rotary_embedding
        self._rotations = rotation_table(self._rotary, torch.arange(max_seq_len, device=self.device))
        self._max_lora_rank = max_lora_rank
        self._all_reduce: Callable[[Tensor], Tensor] = group.all_reduce if group else lambda tensor: tensor

    def run(
        self,
        cache: KvCache,
        tables: Tables,
        progress: Callable[[], None] = lambda: None,
        images: ImageRows | None = None,
        rope_positions: Tensor | None = None,
    ) -> Tensor:
        """Returns the input of the output head, for `tables.logit_rows`.

        With `rope_positions`, as [axis, entry], `tables.positions` are indexes of its entries.
        """
        rotations = self._rotations if rope_positions is None else rotation_table(self._rotary, rope_positions)
        runs, tiles = (tables.decodes, tables.prefills, tables.blocks), tables.adapter_tiles
        # The residual stream is `hidden + update`. Each norm does that addition.
        hidden, update = embedding(tables.tokens, self._embedding), None
        if images:
            hidden[images.rows] = images.features[0].to(self.dtype)
        for index, layer in enumerate(self._layers):
            qkv = self.multiply(layer.qkv, add_and_norm(hidden, update, layer.attention_norm, layer.epsilon), tiles)
            rotate_and_cache(qkv, layer.head_norms, layer.epsilon, rotations, tables, cache, index)
            attended = attend(qkv, cache, index, cache.shapes[index], runs)
            update = self._all_reduce(self.multiply(layer.out, attended, tiles))
            normed = add_and_norm(hidden, update, layer.mlp_norm, layer.epsilon)
            gated = gate(self.multiply(layer.gate_up, normed, tiles))
            update = self._all_reduce(self.multiply(layer.down, gated, tiles))
            if images and index + 1 < len(images.features):
                update[images.rows] += images.features[index + 1].to(self.dtype)
            progress()
        normed = add_and_norm(hidden, update, self._final_norm, self._epsilon)
        return normed if len(tables.logit_rows) == len(normed) else normed[tables.logit_rows]

    def run_head(self, normed: Tensor) -> Tensor:
        return linear(normed, *self._head).float()

    def multiply(self, merged: MergedLinear, x: Tensor, adapter_tiles: Tensor) -> Tensor:
        y = linear(x, merged.weight, merged.bias)
        if len(adapter_tiles):
            self.add_updates(merged, x, y, adapter_tiles)
        return y

    def add_updates(self, merged: MergedLinear, x: Tensor, y: Tensor, adapter_tiles: Tensor) -> None:
        lora.add_updates(x, y, adapter_tiles, merged.number, self._max_lora_rank * len(merged.parts))

    def pack_adapter(self, factors: dict[str, Factors]) -> lora.PackedAdapter:
        updates = [
            lora.merge_factors([factors.get(name) for name in merged.parts], list(merged.parts.values()))
            for merged in self.linears
        ]
        return lora.PackedAdapter(updates, self.dtype, self.device)


def _merge_layer(layers_name: str, index: int, layer: LlamaLayer) -> _Layer:
    names = iter(linear_names(layers_name, index))
    assert isinstance(layer.mlp, Mlp)
    qkv, out, gate_up, down = (
        _merge({next(names): part for part in parts}, 4 * index + number)
        for number, parts in enumerate((layer.qkv, [layer.out], layer.mlp.gate_up, [layer.mlp.down]))
    )
    attention_norm, mlp_norm, *head_norms = layer.norms
    assert attention_norm is not None and mlp_norm is not None
    return _Layer(qkv, out, gate_up, down, attention_norm, mlp_norm, head_norms, layer.epsilon)


def _merge(parts: dict[str, Weights], number: int) -> MergedLinear:
    weights = [part.weight for part in parts.values() if isinstance(part.weight, Tensor)]
    biases = [part.bias for part in parts.values() if part.bias is not None]
    assert len(weights) == len(parts) and len(biases) in (0, len(parts))
    outputs = {name: len(part.weight) for name, part in parts.items()}
    return MergedLinear(_stack_in_place(weights), _stack_in_place(biases) if biases else None, outputs, number)


def _stack_in_place(weights: Sequence[Tensor]) -> Tensor:
    """Stacks the parameters, and makes each a view of the result, which frees its own memory."""
    if len(weights) == 1:
        return weights[0]
    stacked = torch.cat(list(weights))
    for weight, view in zip(weights, stacked.split([len(each) for each in weights]), strict=True):
        weight.data = view
    return stacked
