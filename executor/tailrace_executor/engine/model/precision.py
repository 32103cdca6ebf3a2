"""Decides the types of a model's weights, arithmetic and KV cache."""

from dataclasses import dataclass

import torch

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.matrices.matrix import Kind
from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

_KINDS: dict[str, Kind] = {"int8": "int8", "int4": "int4"}


@dataclass(frozen=True, kw_only=True)
class Precision:
    dtype: torch.dtype  # Of the weights that are not quantized, and of the arithmetic with them.
    cache_dtype: torch.dtype
    rounds_to: Kind | None  # What the weights are quantized to as they are loaded.
    quantization: str  # For `WorkerInfo`: `rounds_to`, or else the method of a quantized checkpoint.

    @property
    def is_float32(self) -> bool:
        """Whether a step rounds nothing to fewer bits."""
        return self.dtype == self.cache_dtype == torch.float32 and not self.quantization


def pick_precision(config: WorkerConfig, checkpoint: Checkpoint, device: torch.device) -> Precision:
    asked, stored = config.quantization, checkpoint.quantization
    if asked not in ("", checkpoint.format.name, *_KINDS):
        what = f"is quantized with {stored}" if stored else "is not quantized"
        raise LoadError(
            f"quantization={asked!r} is neither 'int8', 'int4' nor the method of {checkpoint.name!r}, which {what}; "
            "pass int8 or int4 to quantize it as it loads, or leave quantization out to run it as it is stored"
        )
    on_cpu = device.type == "cpu"
    dtype = _dtype(config.dtype, torch.float32 if on_cpu else checkpoint.dtype)
    # On CUDA, a quantized checkpoint is expanded to `dtype` as it loads.
    quantization = asked if asked in _KINDS else stored if on_cpu else ""
    usual_cache = dtype
    if config.dtype == "auto" and quantization:
        # bfloat16 is the faster, but its 8 bits of precision are too few for some models that were not trained in it.
        usual_cache = torch.bfloat16 if checkpoint.dtype == torch.bfloat16 else torch.float16
    cache_dtype = _dtype(config.kv_cache_config.dtype, usual_cache)
    if not on_cpu and quantization:
        raise LoadError(f"quantization={asked!r} runs only on a CPU; pass device='cpu', or leave it out")
    if not on_cpu and cache_dtype != dtype:
        raise LoadError(f"on CUDA the KV cache's dtype must be the model's, {dtype_name(dtype)}")
    return Precision(dtype=dtype, cache_dtype=cache_dtype, rounds_to=_KINDS.get(asked), quantization=quantization)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str, auto: torch.dtype) -> torch.dtype:
    return auto if name == "auto" else getattr(torch, name)
