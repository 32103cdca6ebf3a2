"""Splits a stock model's layers over ranks, by the plan that its configuration gives.

Each rank keeps some of the heads and some of the MLP's width. Embeddings and the output head stay whole.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_rpc.errors import LoadError

_WHOLE = ("embedding_rowwise", "replicated_with_grad_allreduce")
_SPLIT_DIMENSION = {"colwise": 0, "rowwise": 1}


class Summed(torch.nn.Module):
    """A linear layer that has some of its inputs, so that each rank's output is a part of the sum."""

    def __init__(self, part: torch.nn.Module, add_up: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.part = part
        self._add_up = add_up

    def forward(self, x: Tensor) -> Tensor:
        return self._add_up(self.part(x))


def check_size(checkpoint: Checkpoint, size: int) -> None:
    if not checkpoint.tp_plan or set(checkpoint.tp_plan.values()) - {*_WHOLE, *_SPLIT_DIMENSION}:
        reason, sizes = f"transformers has no plan that splits {checkpoint.model_type!r} by rows and columns", [1]
    else:
        widths = {linear.weight.shape[dimension] for _, linear, dimension in _planned(checkpoint, checkpoint.outline)}
        counts = [checkpoint.heads, checkpoint.kv_heads, *widths]
        sizes = [each for each in range(1, checkpoint.kv_heads + 1) if not any(count % each for count in counts)]
        reason = f"its {counts[0]} heads, {counts[1]} key heads and layer widths {sorted(widths)} must divide evenly"
    if size not in sizes:
        raise LoadError(
            f"{checkpoint.name!r} cannot be split {size} ways: {reason}; "
            f"tensor_parallel_size can be {', '.join(map(str, sizes))}"
        )


def shard(checkpoint: Checkpoint, module: Any, rank: int, size: int, add_up: Callable[[Tensor], Tensor]) -> None:
    def share(whole: Tensor, dimension: int) -> torch.nn.Parameter:
        part = whole.chunk(size, dimension)[rank].clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(part, requires_grad=False)

    for name, linear, dimension in list(_planned(checkpoint, module)):
        linear.weight = share(linear.weight, dimension)
        if dimension == 1:
            linear.bias = None if rank else linear.bias
            module.base_model.set_submodule(name, Summed(linear, add_up))
        elif linear.bias is not None:
            linear.bias = share(linear.bias, 0)


def _planned(checkpoint: Checkpoint, module: Any) -> Iterator[tuple[str, Any, int]]:
    for name, each in module.base_model.named_modules():
        for pattern, style in checkpoint.tp_plan.items():
            if style in _SPLIT_DIMENSION and fnmatchcase(name, pattern):
                yield name, each, _SPLIT_DIMENSION[style]
