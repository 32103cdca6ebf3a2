"""Builds a checkpoint's model, and reads its weights into it one at a time.

transformers would hold every weight in the model's dtype at once. So it is given placeholders for the large matrices,
which take no memory, and each module with a placeholder is then replaced by one from `compact.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.compact import CompactEmbedding, CompactLinear, Source
from tailrace_executor.engine.model.matrix import Matrix, Quantized
from tailrace_executor.engine.model.precision import Precision
from tailrace_executor.engine.model.rounding import quantize
from tailrace_executor.engine.model.stock_model import StockModel, is_linear, is_transposed, text_modules
from tailrace_executor.engine.model.stored_tensors import StoredTensor
from tailrace_executor.engine.model.weight_check import WeightCheck
from tailrace_executor.hub import as_load_error
from tailrace_executor.memory import release_free_memory

# A narrower layer is not quantized. It takes little memory, and is usually a router, whose errors pick other experts.
_MIN_OUTPUTS_PER_INPUT = 1 / 16


def load_model(
    checkpoint: Checkpoint, precision: Precision, for_kernels: bool, report: Callable[[str], None], defer: bool = False
) -> tuple[StockModel, list[str]]:
    """Returns the model, on the CPU, and the names of the checkpoint's tensors that it has no use for.

    `for_kernels` says that the C kernels will take over its linear layers. `defer` leaves the large matrices in
    their files, as `compact.py` describes, and is not for a `precision` that keeps them quantized.
    """
    dtype = activation_dtype(checkpoint, precision, for_kernels)
    is_compact = for_kernels or defer or bool(precision.quantization)
    check, placeholders = WeightCheck(checkpoint.meta_model), _Placeholders(checkpoint.meta_model, dtype)
    with as_load_error("model", checkpoint.name):
        tensors = checkpoint.list_tensors(report)
        check.check_stored(tensors)
        state: dict[str, Any] | None = None
        if checkpoint.reads_tensors(tensors) and (is_compact or checkpoint.format.name):
            state = {}
            for tensor in tensors:
                name, is_expert = check.name_in_model(tensor.name)
                if is_compact and not is_expert and placeholders.fits(name, tensor):
                    state[tensor.name] = placeholders.add(name, tensor)
                elif is_expert and name not in check.unused:
                    state[tensor.name] = _ReadOnDemand(tensor, dtype)
                elif name not in check.unused:
                    stored = tensor.read()
                    state[tensor.name] = stored.to(dtype) if isinstance(stored, Quantized) else stored
        module, loading = checkpoint.build(dtype, state)
        check.check_loaded(loading)
        if is_compact:
            _compact(module.requires_grad_(False), placeholders, precision, defer, report)
    return StockModel(module.eval().requires_grad_(False), checkpoint.end_token_ids()), sorted(check.unused)


def activation_dtype(checkpoint: Checkpoint, precision: Precision, for_kernels: bool) -> torch.dtype:
    """The dtype in which to build the model: float32 for the kernels, which take and give that.

    Experts are the exception. They run in torch, so their weights have the model's dtype, and would double in float32.
    """
    has_experts = any(each.dim() > 2 for each in checkpoint.meta_model.get_decoder().parameters())
    return torch.float32 if for_kernels and not has_experts else precision.dtype


class _ReadOnDemand:
    """One expert's weight, which looks to transformers like a slice of a file. It is read only when it is stacked."""

    def __init__(self, tensor: StoredTensor, dtype: torch.dtype) -> None:
        self._tensor, self._dtype = tensor, dtype

    def __getitem__(self, everything: object) -> Tensor:
        stored = self._tensor.read()
        return stored.to(self._dtype) if isinstance(stored, Quantized) else stored


class _Placeholders:
    """Tensors of stride 0. Each is known by its one element's address, which survives renaming and tying."""

    def __init__(self, meta_model: Any, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._head = meta_model.get_output_embeddings()
        self._modules = {f"{name}.weight": each for name, each in text_modules(meta_model).items() if _has_matrix(each)}
        # A subclass of Embedding, such as Gemma's, needs a real weight, and so does a head that is tied to it.
        self._real = {id(each.weight) for each in meta_model.modules() if _is_special_embedding(each)}
        self._sources: dict[int, tuple[Tensor, StoredTensor]] = {}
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

    def resolve(self, weight: Tensor) -> Callable[[], Matrix]:
        """A function that reads the stored weight that a placeholder stands for. Any other tensor stands for itself."""
        source = self._sources.pop(weight.data_ptr(), None)
        return source[1].read if source else weight.detach

    def check_all_resolved(self) -> None:
        if self._sources:
            name = min(tensor.name for _, tensor in self._sources.values())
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
    dtype = model.dtype
    for number, (weight, names) in enumerate(names_by_weight.items()):
        if precision.rounds_to:
            report(f"quantizing weights, {number} of {len(names_by_weight)}")
        modules = [model.get_submodule(name) for name in names]
        read = placeholders.resolve(modules[0].weight)
        convert = partial(_convert, read, modules[0], precision, weight in vocabulary)
        source: Source = convert if defer else convert()
        for name, module in zip(names, modules, strict=True):
            new = CompactLinear(source, module.bias, dtype) if is_linear(module) else CompactEmbedding(source, dtype)
            model.set_submodule(name, new)
        release_free_memory()  # Each tensor that is read leaves a hole in the heap, between those that are kept.
    placeholders.check_all_resolved()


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
    if isinstance(matrix, Quantized):
        return matrix if precision.quantization else matrix.to(precision.dtype)
    return matrix.to(precision.dtype) if precision.dtype != torch.float32 or matrix.dtype == torch.float64 else matrix
