"""The stock route: transformers' own modules run the step, and call one of Tailrace's paged attentions."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tailrace_executor.engine.lora.adapter_files import Factors
from tailrace_executor.engine.model.layers import Attend
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.recurrence import LayerRecurrence, TorchStates
from tailrace_executor.engine.routes.step_input import ImageRows, Span, StepInput

# Makes the attention function for one step, from the cache, the step's spans and a progress callback.
MakeAttention = Callable[[KvCache, Sequence[Span], Callable[[], None]], Attend]
MakeStates = Callable[[KvCache, Sequence[Span]], TorchStates]


class StockRoute:
    """A `Route` for any supported model, on any device."""

    fused = False
    fills_logit_outputs = False
    takes_stand_ins = False

    def __init__(self, model: StockModel, make_attention: MakeAttention, make_states: MakeStates = TorchStates) -> None:
        self._model = model
        self._make_attention = make_attention
        self._make_states = make_states

    def forward(self, cache: KvCache, step: StepInput, progress: Callable[[], None]) -> Tensor:
        # Adapters are forward hooks that last for this step alone, so steps without adapters pay nothing.
        with contextlib.ExitStack() as hooks:
            for weights, start, stop in step.adapter_rows:
                for linear, factors in weights:
                    hook = partial(_add_lora_update, factors, slice(start, stop))
                    hooks.enter_context(linear.register_forward_hook(hook))
            if step.images:
                self._add_images(step.images, hooks)
            if (hidden_states := step.hidden_states) is not None:
                head = self._model.module.get_output_embeddings()
                hooks.enter_context(head.register_forward_pre_hook(partial(_copy_input, hidden_states)))
            positions = step.positions() if step.rope_positions is None else step.rope_positions.numpy()
            states = self._make_states(cache, step.spans) if cache.histories else None
            recurrences = [LayerRecurrence(states, layer) for layer in range(len(cache.histories))] if states else []
            attend = self._attention(cache, step, progress)
            return self._model.forward(step.tokens, positions, step.logit_rows, attend, recurrences)

    def pack_adapter(self, factors: dict[str, Factors]) -> list[tuple[torch.nn.Module, Factors]]:
        module, device, dtype = self._model.module, self._model.device, self._model.dtype
        return [
            (module.get_submodule(name), Factors(down.to(device, dtype), up.to(device, dtype)))
            for name, (down, up) in factors.items()
        ]

    def _attention(self, cache: KvCache, step: StepInput, progress: Callable[[], None]) -> Attend:
        """Each group of layers has an attention function of its own, since it has its own pages."""
        attends = [self._make_attention(cache, spans, progress) for spans in (step.spans, *step.other_spans)]
        if len(attends) == 1:
            return attends[0]
        by_layer = (attends[group] for group, _ in cache.groups.places())
        return lambda *arguments: next(by_layer)(*arguments)

    def _add_images(self, images: ImageRows, hooks: contextlib.ExitStack) -> None:
        module = self._model.module
        targets = [module.get_input_embeddings(), *module.get_decoder().layers]
        for depth, (target, features) in enumerate(zip(targets, images.features, strict=False)):
            hooks.enter_context(target.register_forward_hook(partial(_put_rows, images.rows, features, depth > 0)))


def _copy_input(target: Tensor, module: object, inputs: tuple[Tensor]) -> None:
    target.copy_(inputs[0][0])


def _put_rows(rows: Tensor, values: Tensor, adds: bool, module: object, inputs: object, output: Tensor) -> None:
    """A forward hook, which replaces some rows of a module's output or adds to them, in place."""
    output[0].index_put_((rows,), values.to(output.dtype), accumulate=adds)


def _add_lora_update(factors: Factors, rows: slice, linear: object, inputs: tuple[Tensor], output: Tensor) -> None:
    """A forward hook, which adds x @ down.T @ up.T to some rows of a linear layer's output, in place."""
    x = inputs[0].flatten(0, -2)[rows]
    output.view(-1, output.shape[-1])[rows].addmm_(x @ factors.down.T, factors.up.T)
