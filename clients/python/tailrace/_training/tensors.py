"""Reads the weights that a caller passes, which are torch tensors or numpy arrays. It never imports torch itself."""

import mmap
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Weight(NamedTuple):
    name: str
    values: Any
    identity: Hashable  # The same for two weights only if they are one tensor, as tied weights are.

    @property
    def dtype(self) -> str:
        dtype = self.values.dtype
        return str(dtype.name) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")

    def copy_to(self, memory: mmap.mmap, offset: int) -> None:
        """Writes the values in row-major order, in one pass, whatever their strides and device."""
        values = self.values
        if isinstance(values, np.ndarray):
            np.copyto(np.ndarray(values.shape, values.dtype.newbyteorder("="), memory, offset), values)
        else:
            flat = sys.modules["torch"].frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=offset)
            flat.view(values.shape).copy_(values)

    def as_bytes(self) -> NDArray[np.uint8]:
        """The values in row-major order, with no copy if they lie so in this host's memory."""
        values = self.values
        if isinstance(values, np.ndarray):
            return np.require(values, values.dtype.newbyteorder("="), ["C", "W"]).reshape(-1).view(np.uint8)
        flat = values.cpu().resolve_neg().contiguous().as_strided([values.numel()], [1])
        data: NDArray[np.uint8] = flat.view(sys.modules["torch"].uint8).numpy()
        return data


def read_weights(weights: Any) -> Iterator[Weight]:
    """A generator is read one tensor at a time, so it may gather each from its shards, and reuse its buffer."""
    if not isinstance(weights, Iterable) or isinstance(weights, bytes) or hasattr(weights, "shape"):
        advice = "; pass model.named_parameters()" if hasattr(weights, "named_parameters") else ""
        raise TypeError(
            f"weights must be a mapping, (name, tensor) pairs or a folder, not {type(weights).__name__}{advice}"
        )
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if isinstance(pairs, Sized):
        return iter([_checked(pair, None) for pair in pairs])
    # Here one address does not mean one tensor, so each gets its index as its identity.
    return (_checked(pair, index) for index, pair in enumerate(pairs))


def _checked(pair: Any, identity: Hashable | None) -> Weight:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError(f"each weight must be a (name, tensor) pair with a str for its name, not {type(pair).__name__}")
    name, values = pair
    torch = sys.modules.get("torch")
    if isinstance(values, np.ndarray):
        is_floats = "float" in values.dtype.name
        place: Hashable = (values.ctypes.data, values.strides)
    elif torch and isinstance(values, torch.Tensor):
        if hasattr(values, "full_tensor"):
            raise TypeError(f"{name} is a DTensor, which is a shard; pass its full_tensor()")
        if values.is_meta or values.is_nested or values.layout != torch.strided:
            raise TypeError(f"{name} is a meta, sparse or nested tensor; a weight must be a dense one with values")
        values, is_floats = values.detach(), values.is_floating_point()
        place = (values.device, values.data_ptr(), values.stride(), values.is_neg())
    else:
        raise TypeError(f"{name} must be a torch tensor or a numpy array, not {type(values).__name__}")
    if not is_floats:
        raise TypeError(f"{name} is {values.dtype}; a weight must be float32, bfloat16 or float16")
    if not values.nbytes:
        raise ValueError(f"{name} is empty; if it is sharded, gather it first")
    return Weight(name, values, (place, values.shape, values.dtype) if identity is None else identity)
