"""Loads the build of the C kernels that suits this CPU."""

import ctypes
import functools
import importlib.resources
import logging
from ctypes import POINTER, c_double, c_int64, c_void_p
from enum import Flag, auto
from importlib.resources.abc import Traversable

from torch import Tensor

from tailrace_executor.engine.routes.kernels.structs import (
    MIRRORS,
    Attention,
    Batch,
    Choices,
    Experts,
    Layer,
    Linear,
    NewRows,
    Scan,
    Step,
    Workspace,
)

logger = logging.getLogger("tailrace.engine")


class Feature(Flag):
    """The bits of `cpu_features` in kernels/cpu.c."""

    AVX2 = auto()
    AVX_VNNI = auto()
    AVX512 = auto()
    AVX512_VNNI = auto()
    AVX512_BF16 = auto()
    AMX = auto()


# What each build needs of the CPU. The fastest comes last.
BUILDS = {
    "portable": Feature(0),
    "avx2": Feature.AVX2,
    "avxvnni": Feature.AVX2 | Feature.AVX_VNNI,
    "avx512": Feature.AVX2 | Feature.AVX512,
    "avx512vnni": Feature.AVX2 | Feature.AVX512 | Feature.AVX512_VNNI,
    "avx512bf16": Feature.AVX2 | Feature.AVX512 | Feature.AVX512_VNNI | Feature.AVX512_BF16,
}

_SIGNATURES = {
    "linear": (POINTER(Linear), c_void_p, c_int64, POINTER(Workspace), c_void_p),
    "embed": (POINTER(Linear), c_void_p, c_int64, c_void_p),
    "attention": (POINTER(Attention), POINTER(Batch), c_void_p, c_void_p),
    "run_experts": (POINTER(Experts), POINTER(Choices), c_void_p, POINTER(Workspace), c_void_p),
    "scan": (POINTER(Scan), POINTER(Batch)),
    "store_rows": (POINTER(Linear), POINTER(NewRows)),
    "run_halves": (POINTER(Layer), c_int64, c_int64, POINTER(Step)),
    "run_head": (POINTER(Linear), c_void_p, c_double, POINTER(Step), c_void_p),
}


class Library(ctypes.CDLL):
    """One build. Its functions release the GIL and run on torch's OpenMP threads. They check no pointer or size."""

    def __init__(self, path: str) -> None:
        """Raises OSError for a library that does not load, or whose structs differ from those in `structs.py`."""
        super().__init__(path)
        for mirror in MIRRORS:
            self._check_size(mirror)
        for name, arguments in _SIGNATURES.items():
            function = getattr(self, name)
            function.argtypes, function.restype = arguments, None
        self.prepared_bytes.argtypes = (POINTER(Linear),)
        self.experts_row_bytes.argtypes = (POINTER(Experts), c_int64)

    def _check_size(self, mirror: type[ctypes.Structure]) -> None:
        """A library built from other source would read the wrong fields, and so the wrong memory."""
        name, advice = mirror.__name__, "reinstall Tailrace to rebuild it"
        try:
            size = c_int64.in_dll(self, f"sizeof_{name}").value
        except ValueError:
            raise OSError(f"{self._name} does not export the size of its struct {name}; {advice}") from None
        if size != ctypes.sizeof(mirror):
            raise OSError(
                f"the struct {name} has {size} bytes in {self._name}, and {ctypes.sizeof(mirror)} in Python; {advice}"
            )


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
        features = Feature(load("portable").cpu_features())
    except OSError as error:
        if _file("portable").is_file():
            logger.warning("the CPU kernels do not load, so only plain torch can run, more slowly: %s", error)
        return ()
    builds = [name for name, needs in BUILDS.items() if needs in features and _file(name).is_file()]
    if Feature.AMX in features and builds[-1] == "avx512bf16":
        builds.insert(-1, builds.pop())  # On Intel's CPUs with AMX, the bfloat16 dot product is no faster than float32.
    return tuple(builds)
