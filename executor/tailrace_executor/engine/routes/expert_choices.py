"""Keeps rounding from changing a router's choice of experts while the probe runs.

Where two experts nearly tie, any rounding can tip the choice, and the token's logits then differ as they would with a
fault. Among dozens of layers and a hundred experts, such ties are common. So the reference's choices are recorded, and
settle the close calls of each later run. A router that chooses quite other experts still shows.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_executor.engine.model.experts import CompactExperts
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.routes.fused import FusedRoute
from tailrace_executor.engine.routes.route import Route

_MOST_TIPPED = 0.5  # The share of a layer's choices that rounding may change on the stock route.

_Call = tuple[Tensor, Tensor, Tensor]  # The arguments of a module of experts: x, the chosen experts, and their weights.


class _Choices(NamedTuple):
    experts: Tensor  # As [row, top k].
    weights: Tensor


class ExpertChoices:
    """It does nothing for a model without experts. Make it before a route changes the model's modules."""

    def __init__(self, model: StockModel) -> None:
        self._model = model
        self._names = [name for name, each in model.module.named_modules() if isinstance(each, CompactExperts)]
        self._recorded: dict[str, _Choices] = {}

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """For one run of the reference."""
        return self._hooked(self._record)

    def settling(self, route: Route | None = None, rows: Sequence[int] = ()) -> contextlib.AbstractContextManager[None]:
        """For one step of a route, which runs these rows of the reference. With no arguments, for the reference."""
        selected = list(rows) or slice(None)
        if isinstance(route, FusedRoute):
            return route.favouring([self._recorded[name].experts[selected] for name in self._names])
        return self._hooked(partial(self._settle, selected))

    @contextlib.contextmanager
    def _hooked(self, hook: Callable[[str, object, _Call], _Call]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name in self._names:
                module = self._model.module.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(hook, name)))
            yield

    def _record(self, name: str, module: object, call: _Call) -> _Call:
        self._recorded[name] = _Choices(call[1], call[2])
        return call

    def _settle(self, rows: list[int] | slice, name: str, module: object, call: _Call) -> _Call:
        """The router's scores are not visible here, so other choices count as rounding only while they are few."""
        x, experts, weights = call
        theirs = _Choices(*(each[rows] for each in self._recorded[name]))
        is_tipped = (experts[:, :, None] != theirs.experts[:, None]).all(2)
        if is_tipped.float().mean() > _MOST_TIPPED:
            return call
        has_tipped = is_tipped.any(1, keepdim=True)
        return x, torch.where(has_tipped, theirs.experts, experts), torch.where(has_tipped, theirs.weights, weights)
