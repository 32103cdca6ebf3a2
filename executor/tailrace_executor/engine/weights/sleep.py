"""Gives the memory of tensors back to the system, and takes it again, without replacing the tensors themselves."""

import ctypes
import mmap
import tempfile
from collections.abc import Callable, Iterable
from typing import IO

import torch
from torch import Tensor, UntypedStorage

from tailrace_executor.memory import release_free_memory

_PIECE_BYTES = 64 << 20  # What is written or read between two reports of progress.


class Sleeper:
    """The memory behind some tensors. Call the methods in order. Leave `save` out if the contents do not matter."""

    def __init__(self, tensors: Iterable[Tensor], progress: Callable[[], None]) -> None:
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}.values()
        self._storages = [(each, each.nbytes()) for each in storages if each.nbytes() >= 2 * mmap.PAGESIZE]
        self._progress = progress
        self._file: IO[bytes] | None = None
        self._on_host: list[Tensor] = []

    def save(self) -> None:
        """A GPU's tensors go to the host's memory, and the host's to a file that has no name. It may raise OSError."""
        if any(storage.device.type != "cpu" for storage, _ in self._storages):
            self._on_host = [piece.cpu() for piece in self._pieces()]
            return
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it is open until `restore`)
        for piece in self._pieces():
            self._file.write(piece.numpy().data)
        self._file.flush()

    def release(self) -> None:
        for storage, _ in self._storages:
            if storage.device.type == "cpu":
                _discard_pages(storage)
            else:
                storage.resize_(0)
        torch.cuda.empty_cache()
        release_free_memory()

    def reserve(self) -> None:
        """On a GPU the tensors have new addresses afterwards. If it has no room, this raises and can be tried again."""
        for storage, size in self._storages:
            if storage.nbytes() != size:
                storage.resize_(size)

    def restore(self) -> None:
        for piece, saved in zip(self._pieces(), self._on_host, strict=False):
            piece.copy_(saved)
        if self._file:
            with self._file as file:
                file.seek(0)
                for piece in self._pieces():
                    file.readinto(piece.numpy().data)  # type: ignore[attr-defined]

    def _pieces(self) -> Iterable[Tensor]:
        for storage, _ in self._storages:
            for piece in torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(_PIECE_BYTES):
                self._progress()
                yield piece


def _discard_pages(storage: UntypedStorage) -> None:
    """The addresses stay valid, since the kernels' structs hold them. Pages shared with other data are left."""
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
