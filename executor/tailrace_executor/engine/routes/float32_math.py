"""Runs a 16-bit model with float32 math, so that the probe can tell a fault from rounding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


class Float32Math(TorchDispatchMode):
    """Within `with Float32Math():`, each torch operation on this thread takes and makes float32 in place of 16 bits.

    A weight is widened for the one operation that reads it, so the model never needs twice its memory.
    """

    def __torch_dispatch__(
        self, operation: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # A view of a weight, such as its transpose or one expert, computes nothing and can stay as it is.
        # `Tensor.to` counts as a view, since it may return its input.
        if not operation.is_view or operation.overloadpacket is torch.ops.aten.to:
            args, kwargs = tree_map(_widen, (args, kwargs))
        return operation(*args, **kwargs or {})


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _SIXTEEN_BITS:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _SIXTEEN_BITS else value
