"""Splits a stock model's linear layers over ranks, by the tensor-parallel plan in its transformers configuration.

Each rank keeps some of the attention heads and some of the MLP's width, or of each compact expert's. Embeddings,
routers, transformers' own experts and the output head stay whole.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model import matrix
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.compact import CompactLinear
from tailrace_executor.engine.model.experts import CompactExperts, expert_shape, plain_experts
from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.parallel.group import Group
from tailrace_rpc.errors import LoadError

# transformers' names for what to do with a module: those that we leave whole, and those that we split.
_REPLICATED_STYLES = ("embedding_rowwise", "replicated_with_grad_allreduce")
_OUTPUTS, _INPUTS = 0, 1  # The dimensions of a weight.
_SPLIT_DIMENSIONS = {"colwise": _OUTPUTS, "rowwise": _INPUTS}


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


def shard(checkpoint: Checkpoint, model: StockModel, shapes: list[LayerShape], group: Group) -> list[LayerShape]:
    """Cuts the model down to this rank's shard, in place, and returns the shapes of its attention afterwards."""
    rank, size = group.place.rank, group.place.size

    def own_part(whole: Tensor, dimension: int) -> torch.nn.Parameter:
        part = whole.chunk(size, dimension)[rank].clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(part, requires_grad=False)

    for name, linear, dimension in list(_linears_to_split(checkpoint, model.module)):
        if isinstance(linear, CompactLinear):
            linear.source = matrix.shard(linear.matrix, dimension, rank, size)
        else:
            linear.weight = own_part(linear.weight, dimension)
        if dimension == _INPUTS:
            if rank:  # The ranks' outputs are summed, so only one adds the bias.
                linear.bias = None
            model.module.base_model.set_submodule(name, RowParallelLinear(linear, group.all_reduce))
        elif linear.bias is not None:
            linear.bias = own_part(linear.bias, _OUTPUTS)
    for name, module in list(model.module.named_modules()):
        if isinstance(module, CompactExperts):
            _shard_experts(module, rank, size)
            model.module.set_submodule(name, RowParallelLinear(module, group.all_reduce))
    return [shape._replace(heads=shape.heads // size, kv_heads=shape.kv_heads // size) for shape in shapes]


def _shard_experts(experts: CompactExperts, rank: int, size: int) -> None:
    """Every rank has a part of every expert, so all have equal work, whichever experts are chosen."""
    rows = experts.gate_and_up_rows().chunk(size, 1)[rank].flatten().sort().values
    for gate_up, down in zip(experts.gate_up_proj, experts.down_proj, strict=True):
        assert isinstance(gate_up, CompactLinear) and isinstance(down, CompactLinear)
        gate_up.source, down.source = gate_up.matrix[rows], matrix.shard(down.matrix, _INPUTS, rank, size)
        if gate_up.bias is not None:
            gate_up.bias = torch.nn.Parameter(gate_up.bias[rows], requires_grad=False)
        if rank:
            down.bias = None
    experts.width //= size


def _linears_to_split(checkpoint: Checkpoint, model: Any) -> Iterator[tuple[str, Any, int]]:
    """Each one's name, the module, and the dimension of its weight to split."""
    for name, module in model.base_model.named_modules():
        for pattern, style in checkpoint.tp_plan.items():
            if style in _SPLIT_DIMENSIONS and ".experts" not in pattern and fnmatchcase(name, pattern):
                yield name, module, _SPLIT_DIMENSIONS[style]
