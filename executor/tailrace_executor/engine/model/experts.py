"""Recognizes the experts of a mixture of experts that the kernels can run, and holds each as two linear layers.

transformers stacks a layer's experts in two tensors, `gate_up_proj` and `down_proj`. Those of a *plain* module compute
down(silu(gate) * up), or the same with gpt-oss's clamped gate. Any other module of experts is left as it is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import ModuleList, Parameter
from transformers.activations import ACT2CLS

from tailrace_executor.engine.model.layers import Weights
from tailrace_executor.engine.model.matrices.compact import CompactLinear, Source
from tailrace_executor.engine.model.stock_model import is_linear, text_modules, weights_of

STACKS = ("gate_up_proj", "down_proj")


class Clamp(NamedTuple):
    """gpt-oss's gate. `Linear` in kernels/kernels.h gives its formula."""

    limit: float
    alpha: float


class Expert(NamedTuple):
    gate_up: Weights  # gate_proj above up_proj, once its rows are taken in any `order`.
    down: Weights
    order: Tensor | None = None


class CompactExperts(torch.nn.Module):
    """Takes the place of a plain module. Like `CompactLinear`, it is the probe's reference and the kernels' source."""

    def __init__(self, plain: Any, gate_up: Sequence[Source], down: Sequence[Source], dtype: torch.dtype) -> None:
        """Takes the biases and the gate from `plain`, and frees its weights."""
        super().__init__()
        self.gate_up_proj = _linears(gate_up, plain.gate_up_proj_bias if plain.has_bias else None, dtype)
        self.down_proj = _linears(down, plain.down_proj_bias if plain.has_bias else None, dtype)
        self.clamp = Clamp(plain.limit, plain.alpha) if _is_gpt_oss(plain) else None
        self.width = expert_shape(plain, "down_proj")[1]
        self._is_interleaved = not plain.is_concatenated
        self._apply_gate = plain._apply_gate  # The model's own, so that the probe compares the kernels' with it.
        plain._parameters.clear()

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """x is [token, hidden size]. The others are [token, top k]: the router's experts, and their weights."""
        y = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            rows, ranks = torch.where(chosen == expert)
            if len(rows):
                output = down(self._apply_gate(gate_up(x[rows]))) * weights[rows, ranks, None]
                y.index_add_(0, rows, output.to(y.dtype))
        return y

    def __len__(self) -> int:
        return len(self.down_proj)

    def gate_and_up_rows(self) -> Tensor:
        """As [2, width]: the rows of an expert's `gate_up_proj` that are the gate's, and those that are up_proj's."""
        rows = torch.arange(2 * self.width)
        return rows.view(-1, 2).T if self._is_interleaved else rows.view(2, -1)

    def expert(self, number: int) -> Expert:
        order = self.gate_and_up_rows().flatten() if self._is_interleaved else None
        return Expert(weights_of(self.gate_up_proj[number]), weights_of(self.down_proj[number]), order)


def _linears(sources: Sequence[Source], biases: Tensor | None, dtype: torch.dtype) -> ModuleList:
    return ModuleList(
        CompactLinear(source, None if biases is None else Parameter(biases[number], requires_grad=False), dtype)
        for number, source in enumerate(sources)
    )


def plain_experts(model: Any) -> dict[str, Any]:
    """The model's plain modules of experts, by name."""
    return {name: module for name, module in text_modules(model).items() if _is_plain(module)}


def _is_plain(module: Any) -> bool:
    # transformers' `use_experts_implementation` sets these flags, and promises that they describe `forward`.
    if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
        return False
    if _is_gpt_oss(module):
        return True
    is_silu = type(getattr(module, "act_fn", None)) in (ACT2CLS["silu"], ACT2CLS["swish"])
    has_usual_gate = getattr(getattr(module, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
    is_stock = type(module).__module__.startswith("transformers.models.")
    if not (is_stock and is_silu and has_usual_gate and set(module.state_dict()) == set(STACKS)):
        return False
    return bool(module.is_concatenated) and len(module.gate_up_proj) == len(module.down_proj)


def _is_gpt_oss(module: object) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" == (
        "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts"
    )


def expert_shape(plain: Any, stack: str) -> tuple[int, int]:
    """The (outputs, inputs) of each expert in one of the STACKS."""
    _, rows, columns = getattr(plain, stack).shape
    return (columns, rows) if plain.is_transposed else (rows, columns)


def unstack(plain: Any, stack: Tensor) -> tuple[Tensor, ...]:
    """Each expert's weight, as a view of [outputs, inputs]."""
    return (stack.mT if plain.is_transposed else stack).detach().unbind()


def find_routers(model: Any) -> set[torch.nn.Module]:
    """The linear layers beside a module of experts that give a number for each expert."""
    routers = set()
    for name, plain in plain_experts(model).items():
        linears = filter(is_linear, model.get_submodule(name.rpartition(".")[0]).modules())
        routers |= {each for each in linears if len(weights_of(each).weight) == len(plain.down_proj)}
    return routers


def count_expert_weights(model: Any) -> tuple[int, int]:
    """The number of weights in plain modules of experts, and the number in any others."""
    plain = sum(getattr(each, stack).numel() for each in set(plain_experts(model).values()) for stack in STACKS)
    modules = (each for each in model.get_decoder().modules() if not isinstance(each, torch.nn.modules.conv._ConvNd))
    stacked = sum(each.numel() for module in modules for each in module.parameters(recurse=False) if each.dim() > 2)
    return plain, stacked - plain


def state_by_expert(model: Any) -> dict[str, Any]:
    """The model's `state_dict`, with plain experts under the names and shapes that `CompactExperts` gives them."""
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    for name, plain in plain_experts(model).items():
        for stack in (f"{name}.{each}" for each in STACKS):
            state |= {f"{stack}.{number}.weight": each for number, each in enumerate(unstack(plain, state.pop(stack)))}
            state |= {f"{stack}.{number}.bias": each for number, each in enumerate(state.pop(f"{stack}_bias", ()))}
    return state
