"""A shared-memory arena with one writer and one reader: a sparse, sealed memfd with no name to leak.

Its last part carries uploads, in the other direction.
"""

from tailrace_shm.descriptor_passing import offer_descriptor, take_descriptor
from tailrace_shm.reader import ArenaReader, MappedRegion
from tailrace_shm.staging import StagingArea
from tailrace_shm.uploads import UploadReader, UploadWriter
from tailrace_shm.writer import ArenaFullError, ArenaWriter

__all__ = [
    "ArenaFullError",
    "ArenaReader",
    "ArenaWriter",
    "MappedRegion",
    "StagingArea",
    "UploadReader",
    "UploadWriter",
    "offer_descriptor",
    "take_descriptor",
]
