"""Runs a step through transformers' own modules, with our attention in their hook."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tailrace_executor.engine.lora.adapter_files import Factors
from tailrace_executor.engine.model import checkpoint as hf
from tailrace_executor.engine.routes.kv_cache import KvCache, Packed, Span

MakeAttention = Callable[[KvCache, Sequence[Span], Callable[[], None]], hf.Attend]


class StockRoute:
    def __init__(self, model: hf.Model, attention: MakeAttention) -> None:
        self._model = model
        self._attention = attention

    def __call__(self, cache: KvCache, packed: Packed, progress: Callable[[], None]) -> Tensor:
        with contextlib.ExitStack() as hooks:  # For this step alone, so that others pay nothing.
            for weights, start, stop in packed.adapted:
                for linear, factors in weights:
                    hooks.enter_context(linear.register_forward_hook(partial(_adapt, factors, slice(start, stop))))
            attend = self._attention(cache, packed.spans, progress)
            return self._model.forward(packed.tokens, packed.positions(), packed.rows, attend)

    def pack_adapter(self, layers: dict[str, Factors]) -> list[tuple[Any, Factors]]:
        model = self._model
        return [
            (model.module.get_submodule(name), Factors(*(each.to(model.device, model.dtype) for each in factors)))
            for name, factors in layers.items()
        ]


def _adapt(factors: Factors, rows: slice, linear: object, inputs: tuple[Tensor], output: Tensor) -> None:
    output.view(-1, output.shape[-1])[rows].addmm_(inputs[0].flatten(0, -2)[rows] @ factors.down.T, factors.up.T)
