"""Loads the build of the C kernels that suits this CPU."""

import ctypes
import functools
import importlib.resources
import logging
from ctypes import POINTER, c_int64, c_void_p
from importlib.resources.abc import Traversable

from torch import Tensor

from tailrace_executor.engine.routes.kernels.structs import MIRRORS, Attention, Batch, Layer, Linear, Step

logger = logging.getLogger("tailrace.engine")

BUILDS = ("portable", "avx2", "avx512")  # Each needs all the instructions of the one before, and more.

_SIGNATURES = {
    "linear": (POINTER(Linear), c_void_p, c_int64, c_void_p),
    "attention": (POINTER(Attention), POINTER(Batch), c_void_p, c_void_p),
    "attention_half": (POINTER(Layer), POINTER(Attention), POINTER(Step)),
    "mlp_half": (POINTER(Layer), POINTER(Step)),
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
        return BUILDS[: load("portable").instruction_sets()]
    except OSError as error:
        if _file("portable").is_file():
            logger.warning("the CPU kernels do not load, so only plain torch can run, more slowly: %s", error)
        return ()
