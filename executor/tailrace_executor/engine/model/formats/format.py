"""What a checkpoint needs to know of the format of its weights."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.matrices.matrix import Matrix

Parts = Mapping[str, StoredTensor]  # The tensors that make up one weight, by the last part of their names.


class Format:
    """This base class is the format of ordinary floats. A subclass checks its settings as it is made."""

    name = ""  # As in `quant_method`.
    # The bits that a weight takes in memory, with its share of the scales. Where weights differ, this errs on the low
    # side. None for floats.
    body_bits: float | None = None  # In the linear layers but the output head.
    vocabulary_bits: float | None = None  # In the embedding and the output head.

    @property
    def is_quantized(self) -> bool:
        return bool(self.name)

    def model_tensors(self, stored: list[StoredTensor], model: Any) -> list[StoredTensor]:
        """Lists the codes, scales and zero points of each weight as one tensor. `model` is on the meta device."""
        return stored

    def transformers_options(self) -> dict[str, Any] | None:
        """Keyword arguments with which `from_pretrained` loads the checkpoint as floats. None if it cannot."""
        return None if self.name else {}

    def require(self, setting: str, value: object, supported: Collection[object]) -> None:
        if value not in supported:
            raise ValueError(
                f"it is quantized with {self.name} and {setting}={value!r}, which is not supported; "
                f"{setting} can be {' or '.join(map(repr, supported))}"
            )


def merge_parts(
    stored: list[StoredTensor],
    required: Collection[str],
    optional: Collection[str],
    merge: Callable[[str, Parts], StoredTensor],
) -> list[StoredTensor]:
    """Replaces the parts of each module that has all the `required` ones by `merge(name of its weight, parts)`."""
    by_name = {tensor.name: tensor for tensor in stored}
    for module in _modules_with(by_name, required):
        names = {part: f"{module}.{part}" for part in (*required, *optional)}
        parts = {part: by_name.pop(name) for part, name in names.items() if name in by_name}
        if (weight := f"{module}.weight") in by_name:
            raise ValueError(f"it has {weight} both as floats and quantized")
        by_name[weight] = merge(weight, parts)
    return list(by_name.values())


def _modules_with(names: Collection[str], parts: Collection[str]) -> Iterator[str]:
    modules = dict.fromkeys(name.rpartition(".")[0] for name in names)
    return (module for module in modules if all(f"{module}.{part}" in names for part in parts))


def quantized_tensor(name: str, shape: tuple[int, ...], read: Callable[[], Matrix]) -> StoredTensor:
    """A tensor whose errors in reading name it."""
    return StoredTensor(name, torch.float32, shape, partial(_read_by_name, name, read))


def _read_by_name(name: str, read: Callable[[], Matrix]) -> Matrix:
    try:
        return read()
    except (ValueError, IndexError, RuntimeError) as error:  # torch raises the last two for shapes that do not fit.
        raise ValueError(f"its tensor {name} cannot be read: {error}") from error


def read_part(tensor: StoredTensor) -> torch.Tensor:
    part = tensor.read()
    assert isinstance(part, torch.Tensor)
    return part


def check_part(tensor: StoredTensor, dtype: torch.dtype) -> None:
    """For codes, whose bits are read as they are."""
    if tensor.dtype != dtype or len(tensor.shape) != 2 or 0 in tensor.shape:
        found, wanted = (str(each).removeprefix("torch.") for each in (tensor.dtype, dtype))
        raise ValueError(f"its tensor {tensor.name} is {found} of {list(tensor.shape)}, and not a matrix of {wanted}")
