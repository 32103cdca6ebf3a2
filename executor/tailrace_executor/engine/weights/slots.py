"""The map from the name of a parameter to wherever a route keeps its values.

Names are those of the model's `state_dict`, except that each expert has its own, as in `state_by_expert`.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tailrace_executor.engine.model.experts import state_by_expert
from tailrace_executor.engine.model.layers import Weights
from tailrace_executor.engine.model.matrices.compact import CompactModule
from tailrace_executor.engine.model.matrices.matrix import Kind, Matrix, Quantized
from tailrace_executor.engine.model.matrices.rounding import quantize
from tailrace_executor.engine.model.stock_model import is_transposed
from tailrace_executor.engine.routes.kernels.linear import PackedLinear
from tailrace_executor.engine.routes.kernels.rewriting import PackedBias, PackedRows


class Holder(Protocol):
    """One copy of a parameter. `write` must keep at least the precision of `dtype`."""

    def tensors(self) -> list[Tensor]:
        """The memory that is worth giving back during a sleep."""

    def growth(self, dtype: torch.dtype) -> int:
        """How many more bytes it will take after a `write`."""

    def takes_floats_for_int8(self) -> bool:
        """Whether int8 weights may reach `write` unrounded. The CPU kernels round as `quantize` does, but faster."""

    def write(self, values: Matrix, dtype: torch.dtype) -> None: ...


@dataclass(eq=False)
class _InTensor:
    tensor: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.tensor]

    def growth(self, dtype: torch.dtype) -> int:
        return 0

    def takes_floats_for_int8(self) -> bool:
        return False

    def write(self, values: Matrix, dtype: torch.dtype) -> None:
        assert isinstance(values, Tensor)
        self.tensor.copy_(values)


class _InModule:
    """The reference is weak, since a route that packs the module's weight then drops the module."""

    def __init__(self, module: CompactModule) -> None:
        self._module = weakref.ref(module)

    def tensors(self) -> list[Tensor]:
        if (module := self._module()) is None:
            return []
        return [module.matrix.codes] if isinstance(module.matrix, Quantized) else [module.matrix]

    def growth(self, dtype: torch.dtype) -> int:
        floats = (each for each in self.tensors() if each.is_floating_point())
        return sum(each.numel() * max(dtype.itemsize - each.itemsize, 0) for each in floats)

    def takes_floats_for_int8(self) -> bool:
        return self._module() is None  # The route has packed the weight and dropped the module.

    def write(self, values: Matrix, dtype: torch.dtype) -> None:
        if (module := self._module()) is None:
            return
        if isinstance(values, Quantized):
            module.source = values
        elif isinstance(old := module.source, Tensor) and old.dtype == dtype:
            old.copy_(values)
        else:
            module.source = values.to(dtype, copy=True)


class Slot(NamedTuple):
    holders: list[Holder]
    dtype: torch.dtype  # What new values are rounded to, unless they are quantized.
    kind: Kind | None = None
    transposes: bool = False  # The parameter is [inputs, outputs], and its holders are not.


class WeightSlots:
    """Make it after the model is sharded, and before a route packs it with `note_packed` as the packer's observer."""

    def __init__(
        self, module: Any, meta_model: Any, dtype: torch.dtype, cuts: Mapping[str, Callable[[Matrix], Matrix]]
    ) -> None:
        """`dtype` is that of weights which are not quantized. `cuts` gives this rank's part of those that are split."""
        self.ties: dict[str, str] = dict(module.all_tied_weights_keys)  # From a name to the one that it is tied to.
        self._cuts = cuts
        self._slots: dict[str, Slot] = {}
        self._names = WeakIdKeyDictionary()  # Of each weight that a packer may be given.
        transposed = {name for name, each in meta_model.named_modules() if is_transposed(each)}
        for name, tensor in state_by_expert(module).items():
            if torch.is_tensor(tensor) and tensor.numel():
                self._add(name, tensor, Slot([_InTensor(tensor)], tensor.dtype))
        for name, each in module.named_modules(remove_duplicate=False):
            if isinstance(each, CompactModule):
                kind = each.source.kind if isinstance(each.source, Quantized) else None
                self._add(f"{name}.weight", each.source, Slot([_InModule(each)], dtype, kind, name in transposed))

    def note_packed(self, part: Weights, linear: PackedLinear, first: int) -> None:
        stop = first + len(part.weight)
        for original, holder in ((part.weight, PackedRows), (part.bias, PackedBias)):
            for name in self._names.get(original, [])[:1] if original is not None else ():
                holders = self._slots[name].holders
                holders[:] = [each for each in holders if isinstance(each, _InModule | PackedRows)]
                holders.append(holder(linear, first, stop))

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for slot in self._slots.values() for holder in slot.holders for tensor in holder.tensors())

    def largest_value(self, name: str) -> float:
        slots = self._tied_to(name)
        return min(torch.finfo(torch.float16 if slot.kind else slot.dtype).max for slot in slots.values())

    def growth(self, name: str, values: Tensor) -> int:
        slots = self._tied_to(name).values()
        return sum(holder.growth(_exact_dtype(slot, values)) for slot in slots for holder in slot.holders)

    def write(self, name: str, values: Tensor) -> None:
        """`values` is the whole parameter, on every rank. Any parameter that is tied to it changes too."""
        converted: dict[Kind | None, Matrix] = {}
        for own_name, slot in self._tied_to(name).items():
            whole = values.T if slot.transposes else values
            kind, cut = slot.kind, self._cuts.get(own_name)
            if kind == "int8" and all(holder.takes_floats_for_int8() for holder in slot.holders):
                kind = None
            if kind not in converted:
                converted[kind] = quantize(whole, kind) if kind else whole
            part = cut(converted[kind]) if cut else converted[kind]
            for holder in slot.holders:
                holder.write(part, _exact_dtype(slot, values))

    def _add(self, name: str, original: object, slot: Slot) -> None:
        name = name.replace(".shard.", ".")  # A `RowParallelLinear` wraps the module.
        self._slots[name] = slot
        self._names.setdefault(original, []).append(name)

    def _tied_to(self, name: str) -> dict[str, Slot]:
        """A rank may lack a slot, since only one adds the bias of a layer that is split by its inputs."""
        names = [name, *(target for target, source in self.ties.items() if source == name)]
        return {each: self._slots[each] for each in names if each in self._slots}


def _exact_dtype(slot: Slot, values: Tensor) -> torch.dtype:
    """In a float32 model, a weight is kept as narrow as its values are."""
    return values.dtype if slot.dtype == torch.float32 else slot.dtype
