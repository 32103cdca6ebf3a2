"""Finds the tensors of a checkpoint that make up each layer's experts, so that they can be read one at a time.

A checkpoint has either a tensor for each projection of each expert, or the stacks that transformers' module has.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace_executor.engine.model.experts import STACKS, plain_experts, unstack
from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.files.weight_check import WeightCheck
from tailrace_executor.engine.model.matrices.matrix import Matrix, Quantized, can_stack, stack

Read = Callable[[], Matrix]  # Gives one expert's weight, as [outputs, inputs].


class StoredStack(NamedTuple):
    """What a checkpoint has for one of the STACKS of a plain module of experts."""

    tensors: Sequence[StoredTensor]
    shape: torch.Size  # Of the module's parameter.
    open: Callable[[], list[Read]]  # Reads a tensor that holds several experts, and leaves others in their files.


def find_stacks(meta_model: Any, check: WeightCheck, tensors: Iterable[StoredTensor]) -> dict[str, StoredStack]:
    """By the name of the parameter. One that is stored in some other way, or with a fault, is left to transformers."""
    by_parameter = defaultdict(list)
    for tensor in tensors:
        by_parameter[check.name_in_model(tensor.name)[0]].append(tensor)
    stacks = {}
    for module_name, plain in plain_experts(meta_model).items():
        for stack_name in STACKS:
            name, shape = f"{module_name}.{stack_name}", getattr(plain, stack_name).shape
            if not (stored := by_parameter[name]) or check.name_in_model(name)[0] != name:
                continue
            if len(stored) == 1 and stored[0].shape == shape and not check.name_in_model(stored[0].name)[1]:
                stacks[name] = StoredStack(stored, shape, partial(_open_whole, plain, stored[0]))
            elif not plain.is_transposed and (parts := _by_expert(check, stored, shape)):
                stacks[name] = StoredStack(stored, shape, partial(_open_parts, parts))
    return stacks


def open_loaded(plain: Any, stacked: Tensor) -> list[Read]:
    """Like `StoredStack.open`, for a stack that is in memory."""
    return [each.detach for each in unstack(plain, stacked)]


def expand_stack(quantized: Quantized, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A quantized stack has one expert's rows after another's. Only gpt-oss has one, whose module transposes it."""
    count, inputs, outputs = shape
    return quantized.to(dtype).view(count, outputs, inputs).mT.contiguous()


def _open_whole(plain: Any, tensor: StoredTensor) -> list[Read]:
    if isinstance(stacked := tensor.read(), Tensor):
        return open_loaded(plain, stacked)
    rows = len(stacked) // tensor.shape[0]
    return [partial(stacked.__getitem__, slice(start, start + rows)) for start in range(0, len(stacked), rows)]


def _by_expert(check: WeightCheck, stored: list[StoredTensor], shape: torch.Size) -> list[list[StoredTensor]]:
    """For each expert, the tensors whose rows make up its weight. Empty unless they fill a stack of this shape."""
    found = {}
    for tensor in stored:
        number, place = re.search(r"\.(\d+)\.\w+\.weight$", tensor.name), check.place_in_expert(tensor.name)
        if not number or place is None:
            return []
        found[int(number[1]), place] = tensor
    count, outputs, inputs = shape
    places = len(stored) // count
    is_complete = set(found) == {(number, place) for number in range(count) for place in range(places)}
    if not is_complete or len(found) < len(stored) or any(each.shape != (outputs / places, inputs) for each in stored):
        return []
    return [[found[number, place] for place in range(places)] for number in range(count)]


def _open_parts(parts: list[list[StoredTensor]]) -> list[Read]:
    return [partial(_read_parts, each) for each in parts]


def _read_parts(tensors: list[StoredTensor]) -> Matrix:
    parts = [tensor.read() for tensor in tensors]
    return stack(parts if can_stack(parts) else [each.to(torch.float32) for each in parts])
