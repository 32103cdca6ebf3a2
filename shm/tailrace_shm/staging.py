"""Shared memory in which a client stages the tensors of a weight update."""

import mmap
import os
import secrets

from tailrace_shm.extents import whole_pages
from tailrace_shm.writer import default_size, sealed_memory


class StagingArea:
    """The worker's side. It is sparse. Both sides keep it mapped, since a page fault costs more than a copy."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(16)
        size = whole_pages(default_size())
        self.descriptor, self.memory = sealed_memory("tailrace-staging", size, size)

    @property
    def resident_bytes(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def release_pages(self) -> None:
        """Gives the memory back to the system, whoever else has it mapped. It reads as zeros afterwards."""
        self.memory.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        """The mapping ends with its last view."""
        self.release_pages()
        os.close(self.descriptor)
        del self.memory
