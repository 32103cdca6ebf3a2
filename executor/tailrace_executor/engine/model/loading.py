"""Builds a checkpoint's model, and reads its weights into it one at a time.

transformers would hold every weight in the model's dtype at once. So it is given placeholders for the large matrices,
which take no memory, and each module with a placeholder is then replaced by one from `compact.py` or `experts.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.experts import (
    STACKS,
    CompactExperts,
    count_expert_weights,
    find_routers,
    plain_experts,
)
from tailrace_executor.engine.model.files.stored_experts import (
    Read,
    StoredStack,
    expand_stack,
    find_stacks,
    open_loaded,
)
from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.files.weight_check import WeightCheck
from tailrace_executor.engine.model.matrices.compact import CompactEmbedding, CompactLinear, Source
from tailrace_executor.engine.model.matrices.matrix import Matrix, Quantized
from tailrace_executor.engine.model.matrices.rounding import quantize
from tailrace_executor.engine.model.precision import Precision
from tailrace_executor.engine.model.stock_model import StockModel, is_linear, is_transposed, text_modules
from tailrace_executor.hub import as_load_error
from tailrace_executor.memory import release_free_memory

# A narrower layer is not quantized. It takes little memory, and is usually a router, whose errors pick other experts.
_MIN_OUTPUTS_PER_INPUT = 1 / 16


def load_model(
    checkpoint: Checkpoint, precision: Precision, for_kernels: bool, report: Callable[[str], None], defer: bool = False
) -> tuple[StockModel, list[str]]:
    """Returns the model, on the CPU, and the names of the checkpoint's tensors that it has no use for.

    `for_kernels` says that the C kernels will take over its linear layers and experts. `defer` leaves the large
    matrices in their files, as `compact.py` describes, and is not for a `precision` that keeps them quantized.
    """
    is_compact = for_kernels or defer or bool(precision.quantization)
    takes_experts = for_kernels or bool(precision.quantization)
    check = WeightCheck(checkpoint.meta_model)
    with as_load_error("model", checkpoint.name):
        tensors = checkpoint.list_tensors(report)
        check.check_stored(tensors)
        reads_tensors = checkpoint.reads_tensors(tensors) and (is_compact or bool(checkpoint.format.name))
        stacks = find_stacks(checkpoint.meta_model, check, tensors) if reads_tensors and takes_experts else {}
        dtype, final_dtype = _pick_dtypes(checkpoint, precision, for_kernels, stacks)
        placeholders, state = _Placeholders(checkpoint.meta_model, dtype), None
        if reads_tensors:
            state = {name: placeholders.add_stack(stack) for name, stack in stacks.items()}
            rest = [tensor for tensor in tensors if check.name_in_model(tensor.name)[0] not in stacks]
            state |= _read_state(rest, check, placeholders if is_compact else None, dtype)
        module, loading = checkpoint.build(dtype, state)
        del state  # It would keep each original weight in memory.
        check.check_loaded(loading)
        if is_compact:
            _compact(module.requires_grad_(False), placeholders, precision, defer, report)
        if takes_experts:
            _compact_experts(module, placeholders, precision, defer, report)
        placeholders.check_all_resolved()
        if final_dtype != dtype:
            _convert_parameters(module, final_dtype)
    return StockModel(module.eval().requires_grad_(False), checkpoint.end_token_ids()), sorted(check.unused)


def _pick_dtypes(
    checkpoint: Checkpoint, precision: Precision, for_kernels: bool, stacks: Mapping[str, StoredStack]
) -> tuple[torch.dtype, torch.dtype]:
    """The dtype in which to build the model, and that in which it runs. The kernels take and give float32.

    Experts would double in float32 wherever transformers holds them: for good if they are not plain, and until they
    are compacted if they are not among the `stacks`.
    """
    plain, others = count_expert_weights(checkpoint.meta_model)
    running = torch.float32 if for_kernels and not others else precision.dtype
    if others or plain <= sum(stack.shape.numel() for stack in stacks.values()):
        return running, running
    is_stored_narrower = checkpoint.dtype.itemsize < precision.dtype.itemsize
    return checkpoint.dtype if precision.rounds_to and is_stored_narrower else precision.dtype, running


def _convert_parameters(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this leaves buffers alone, such as RoPE's frequencies."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _read_state(
    tensors: list[StoredTensor], check: WeightCheck, placeholders: "_Placeholders | None", dtype: torch.dtype
) -> dict[str, Any]:
    """What transformers is given for these tensors."""
    state: dict[str, Any] = {}
    for tensor in tensors:
        name, is_expert = check.name_in_model(tensor.name)
        if placeholders and not is_expert and placeholders.fits(name, tensor):
            state[tensor.name] = placeholders.add(name, tensor)
        elif name not in check.unused:
            state[tensor.name] = _ReadOnDemand(tensor, dtype) if is_expert else _read_floats(tensor, dtype)
    return state


def _read_floats(tensor: StoredTensor, dtype: torch.dtype) -> Tensor:
    if isinstance(stored := tensor.read(), Tensor):
        return stored
    return expand_stack(stored, tensor.shape, dtype) if len(tensor.shape) == 3 else stored.to(dtype)


class _ReadOnDemand:
    """One expert's weight, which looks to transformers like a slice of a file. It is read only when it is stacked."""

    def __init__(self, tensor: StoredTensor, dtype: torch.dtype) -> None:
        self._tensor, self._dtype = tensor, dtype

    def __getitem__(self, everything: object) -> Tensor:
        return _read_floats(self._tensor, self._dtype)


class _Placeholders:
    """Tensors of stride 0. Each is known by its one element's address, which survives renaming and tying."""

    def __init__(self, meta_model: Any, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._head = meta_model.get_output_embeddings()
        self._modules = {f"{name}.weight": each for name, each in text_modules(meta_model).items() if _has_matrix(each)}
        # A subclass of Embedding, such as Gemma's, needs a real weight, and so does a head that is tied to it.
        self._real = {id(each.weight) for each in meta_model.modules() if _is_special_embedding(each)}
        self._sources: dict[int, tuple[Tensor, StoredTensor]] = {}
        self._stacks: dict[int, tuple[Tensor, StoredStack]] = {}
        self._taken: set[str] = set()

    def fits(self, name: str, tensor: StoredTensor) -> bool:
        module = self._modules.get(name)
        if module is None or name in self._taken or id(module.weight) in self._real:
            return False
        return tuple(module.weight.shape) == tensor.shape

    def add(self, name: str, tensor: StoredTensor) -> Tensor:
        # transformers ties a stored head to an equal embedding. So the head's placeholder is 1, and all others are 0.
        element = torch.full((), self._modules[name] is self._head, dtype=self._dtype)
        self._sources[element.data_ptr()] = element, tensor
        self._taken.add(name)
        return element.expand(tensor.shape)

    def add_stack(self, stack: StoredStack) -> Tensor:
        element = torch.zeros((), dtype=self._dtype)
        self._stacks[element.data_ptr()] = element, stack
        return element.expand(stack.shape)

    def resolve_stack(self, plain: Any, stacked: Tensor) -> list[Read]:
        """Like `resolve`, with a function for each expert."""
        source = self._stacks.pop(stacked.data_ptr(), None)
        return source[1].open() if source else open_loaded(plain, stacked)

    def resolve(self, weight: Tensor) -> Callable[[], Matrix]:
        """A function that reads the stored weight that a placeholder stands for. Any other tensor stands for itself."""
        source = self._sources.pop(weight.data_ptr(), None)
        return source[1].read if source else weight.detach

    def check_all_resolved(self) -> None:
        left = [tensor for _, tensor in self._sources.values()] + [each.tensors[0] for _, each in self._stacks.values()]
        if left:
            name = min(tensor.name for tensor in left)
            raise ValueError(f"transformers changes its tensor {name} as it loads it; pass kernels='torch'")


def _has_matrix(module: object) -> bool:
    return is_linear(module) or (type(module) is torch.nn.Embedding and module.max_norm is None)


def _is_special_embedding(module: object) -> bool:
    return isinstance(module, torch.nn.Embedding) and not _has_matrix(module)


def _compact(
    model: Any, placeholders: _Placeholders, precision: Precision, defer: bool, report: Callable[[str], None]
) -> None:
    """Replaces the model's linear layers and embeddings. Modules that shared a weight go on sharing it."""
    vocabulary = {id(each.weight) for each in (model.get_input_embeddings(), model.get_output_embeddings())}
    names_by_weight: dict[int, list[str]] = {}
    for name, module in text_modules(model).items():
        if _has_matrix(module):
            names_by_weight.setdefault(id(module.weight), []).append(name)
    dtype, routers = model.dtype, find_routers(model)
    for number, (weight, names) in enumerate(names_by_weight.items()):
        if precision.rounds_to:
            report(f"quantizing weights, {number} of {len(names_by_weight)}")
        modules = [model.get_submodule(name) for name in names]
        read = placeholders.resolve(modules[0].weight)
        own_precision = replace(precision, rounds_to=None) if modules[0] in routers else precision
        convert = partial(_convert, read, modules[0], own_precision, weight in vocabulary)
        source: Source = convert if defer else convert()
        for name, module in zip(names, modules, strict=True):
            new = CompactLinear(source, module.bias, dtype) if is_linear(module) else CompactEmbedding(source, dtype)
            model.set_submodule(name, new)
        release_free_memory()  # Each tensor that is read leaves a hole in the heap, between those that are kept.


def _compact_experts(
    model: Any, placeholders: _Placeholders, precision: Precision, defer: bool, report: Callable[[str], None]
) -> None:
    """Replaces the model's plain modules of experts."""
    modules = plain_experts(model)
    for number, (name, plain) in enumerate(modules.items()):
        report(f"loading experts, {number} of {len(modules)} layers")
        gate_up, down = (
            _convert_experts(placeholders.resolve_stack(plain, getattr(plain, stack)), precision, defer)
            for stack in STACKS
        )
        model.set_submodule(name, CompactExperts(plain, gate_up, down, model.dtype))
        release_free_memory()


def _convert_experts(reads: list[Read], precision: Precision, defer: bool) -> list[Source]:
    def convert(read: Read) -> Matrix:
        return quantize(read(), precision.rounds_to) if precision.rounds_to else _as_stored(read(), precision)

    return [partial(convert, read) if defer else convert(read) for read in reads]


def _convert(read: Callable[[], Matrix], module: object, precision: Precision, is_vocabulary: bool) -> Matrix:
    """Reads a module's weight, and gives it as [outputs, inputs] in this precision."""
    matrix = read()
    if is_transposed(module):
        matrix = matrix.to(torch.float32).T if isinstance(matrix, Quantized) else matrix.T
    outputs, inputs = matrix.shape
    if precision.rounds_to and is_vocabulary:  # An error here goes straight into the logits.
        return quantize(matrix, "int8")
    if precision.rounds_to and is_linear(module) and outputs >= inputs * _MIN_OUTPUTS_PER_INPUT:
        return quantize(matrix, precision.rounds_to)
    return _as_stored(matrix, precision)


def _as_stored(matrix: Matrix, precision: Precision) -> Matrix:
    """The matrix in this precision, for a layer that is not quantized as it loads."""
    if isinstance(matrix, Quantized):
        return matrix if precision.quantization else matrix.to(precision.dtype)
    return matrix.to(precision.dtype) if precision.dtype != torch.float32 or matrix.dtype == torch.float64 else matrix
