"""Loads the build of the C kernels that suits this CPU. The structs repeat those of the C source."""

import ctypes
import functools
import importlib.resources
import logging
from ctypes import c_double, c_int64, c_void_p
from importlib.resources.abc import Traversable

from torch import Tensor

logger = logging.getLogger("tailrace.engine")

BUILDS = ("portable", "avx2", "avx512")  # Each needs more of the CPU than the one before.


def _fields(pointers: str, integers: str = "", reals: str = "") -> list[tuple[str, type]]:
    kinds = ((pointers, c_void_p), (integers, c_int64), (reals, c_double))
    return [(name, kind) for names, kind in kinds for name in names.split()]


class Linear(ctypes.Structure):
    _fields_ = _fields("weights bias", "inputs outputs format gated")


class Batch(ctypes.Structure):
    _fields_ = _fields("runs blocks", "run_count tokens_per_block slots")


class Attention(ctypes.Structure):
    _fields_ = _fields("keys values sinks", "heads kv_heads key_size value_size window", "scaling softcap")


class Layer(ctypes.Structure):
    _fields_ = _fields("qkv out gate_up down attention_norm mlp_norm query_norm key_norm", "", "epsilon")


class Update(ctypes.Structure):
    _fields_ = _fields("down up", "column")


class Step(ctypes.Structure):
    _fields_ = _fields("batch cos sin hidden normed wide attended gains adapted", "rows residual adapted_count layer")


_SIGNATURES = {
    "linear": (ctypes.POINTER(Linear), c_void_p, c_int64, c_void_p),
    "attention": (ctypes.POINTER(Attention), ctypes.POINTER(Batch), c_void_p, c_void_p),
    "attention_half": (ctypes.POINTER(Layer), ctypes.POINTER(Attention), ctypes.POINTER(Step)),
    "mlp_half": (ctypes.POINTER(Layer), ctypes.POINTER(Step)),
}


class Library(ctypes.CDLL):
    """Its calls let go of the GIL, and run on torch's OpenMP threads. They check no pointer and no size."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        for name, arguments in _SIGNATURES.items():
            function = getattr(self, name)
            function.argtypes, function.restype = arguments, None


def address(tensor: Tensor | None) -> int | None:
    """The caller keeps the tensor alive for as long as the address is in use."""
    assert tensor is None or tensor.is_contiguous()
    return None if tensor is None else tensor.data_ptr()


def _file(build: str) -> Traversable:
    # In an editable install the libraries are not beside this file.
    return importlib.resources.files(__package__) / f"lib{build}.so"


@functools.cache
def load(build: str) -> Library:
    return Library(str(_file(build)))


def usable_builds() -> tuple[str, ...]:
    """The builds that are installed and that this CPU can run, the fastest last."""
    try:
        return BUILDS[: load("portable").instruction_sets()]
    except OSError as error:
        if _file("portable").is_file():
            logger.warning("the CPU kernels do not load, so only plain torch can run, more slowly: %s", error)
        return ()
