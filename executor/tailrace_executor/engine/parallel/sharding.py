"""Splits a stock model's linear layers over ranks, by the tensor-parallel plan in its transformers configuration.

Each rank keeps some of the attention heads and some of the MLP's width, or of each compact expert's. Embeddings,
routers, transformers' own experts and the output head stay whole.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.experts import CompactExperts, expert_shape, plain_experts
from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.model.matrices import matrix
from tailrace_executor.engine.model.matrices.compact import CompactLinear
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.parallel.group import Group
from tailrace_rpc.errors import LoadError

# transformers' names for what to do with a module: those that we leave whole, and those that we split.
_REPLICATED_STYLES = ("embedding_rowwise", "replicated_with_grad_allreduce")
_OUTPUTS, _INPUTS = 0, 1  # The dimensions of a weight.
_SPLIT_DIMENSIONS = {"colwise": _OUTPUTS, "rowwise": _INPUTS}

Cut = Callable[[matrix.Matrix], matrix.Matrix]  # Gives a copy of this rank's part of a whole parameter.


class RowParallelLinear(torch.nn.Module):
    """A linear layer split by its inputs, or experts that end in one. The ranks' partial outputs are summed."""

    def __init__(self, shard: torch.nn.Module, all_reduce: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.shard = shard
        self._all_reduce = all_reduce

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._all_reduce(self.shard(*inputs))


def check_size(checkpoint: Checkpoint, size: int) -> None:
    """Refuses a `tensor_parallel_size` that the model cannot be split by, and names those that would do."""
    styles = {style for pattern, style in checkpoint.tp_plan.items() if ".experts" not in pattern}
    if not styles & {*_SPLIT_DIMENSIONS} or styles - {*_REPLICATED_STYLES, *_SPLIT_DIMENSIONS}:
        sizes = [1]
        reason = f"transformers has no plan that splits {checkpoint.model_type!r} by rows and columns"
    else:
        linears = _linears_to_split(checkpoint, checkpoint.meta_model)
        widths = {linear.weight.shape[dimension] for _, linear, dimension in linears}
        widths |= {expert_shape(each, "down_proj")[1] for each in plain_experts(checkpoint.meta_model).values()}
        heads, kv_heads = checkpoint.heads, checkpoint.kv_heads
        sizes = [n for n in range(1, kv_heads + 1) if all(count % n == 0 for count in (heads, kv_heads, *widths))]
        reason = f"its {heads} heads, {kv_heads} key heads and layer widths {sorted(widths)} must divide evenly"
    if size not in sizes:
        raise LoadError(
            f"{checkpoint.name!r} cannot be split {size} ways: {reason}; "
            f"tensor_parallel_size can be {', '.join(map(str, sizes))}"
        )


def shard(
    checkpoint: Checkpoint, model: StockModel, shapes: list[LayerShape], group: Group
) -> tuple[list[LayerShape], dict[str, Cut]]:
    """Cuts the model down to this rank's shard, in place.

    Returns the shapes of its attention afterwards, and how each parameter was cut, by name.
    """
    rank, size = group.place.rank, group.place.size
    names, cuts = {module: name for name, module in model.module.named_modules()}, {}

    def split(linear: Any, dimension: int, cut: Cut | None = None) -> None:
        cut = cuts[f"{names[linear]}.weight"] = cut or partial(
            matrix.shard, dimension=dimension, index=rank, count=size
        )
        if isinstance(linear, CompactLinear):
            linear.source = cut(linear.matrix)
        else:
            linear.weight = _as_parameter(cut(linear.weight))
        if dimension == _OUTPUTS and linear.bias is not None:
            linear.bias, cuts[f"{names[linear]}.bias"] = _as_parameter(cut(linear.bias)), cut
        elif rank:  # The ranks' outputs are summed, so only one adds the bias.
            linear.bias = None

    for _, linear, dimension in list(_linears_to_split(checkpoint, model.module)):
        split(linear, dimension)
        if dimension == _INPUTS:
            model.module.set_submodule(names[linear], RowParallelLinear(linear, group.all_reduce))
    # Every rank has a part of every expert, so all have equal work, whichever experts are chosen.
    for experts in [each for each in names if isinstance(each, CompactExperts)]:
        rows = experts.gate_and_up_rows().chunk(size, 1)[rank].flatten().sort().values
        for gate_up, down in zip(experts.gate_up_proj, experts.down_proj, strict=True):
            split(gate_up, _OUTPUTS, itemgetter(rows))
            split(down, _INPUTS)
        experts.width //= size
        model.module.set_submodule(names[experts], RowParallelLinear(experts, group.all_reduce))
    return [shape._replace(heads=shape.heads // size, kv_heads=shape.kv_heads // size) for shape in shapes], cuts


def _as_parameter(values: matrix.Matrix) -> torch.nn.Parameter:
    assert isinstance(values, Tensor)
    return torch.nn.Parameter(values, requires_grad=False)


def _linears_to_split(checkpoint: Checkpoint, model: Any) -> Iterator[tuple[str, Any, int]]:
    """Each one's name, the module, and the dimension of its weight to split."""
    for name, module in model.base_model.named_modules():
        for pattern, style in checkpoint.tp_plan.items():
            if style in _SPLIT_DIMENSIONS and ".experts" not in pattern and fnmatchcase(name, pattern):
                yield name, module, _SPLIT_DIMENSIONS[style]
