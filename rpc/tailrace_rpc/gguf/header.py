"""Reads what comes before the weights in a GGUF file: its metadata, and where each tensor lies."""

import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType


class TensorEntry(NamedTuple):
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # In torch's order.
    path: str
    start: int  # In bytes, from the start of the file.
    size: int  # In bytes.


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]


def read_header(paths: Sequence[str]) -> Header:
    """Of one file, or of all the parts of a split one. No file stays open or mapped. Raises ValueError."""
    parts = [_read_part(path) for path in paths]
    if (count := parts[0].metadata.get("split.count") or 1) != len(paths):
        raise ValueError(f"it is one of {count} parts, whose names must end as in -00001-of-{count:0>5}.gguf")
    return Header(parts[0].metadata, {name: entry for part in parts for name, entry in part.tensors.items()})


def _read_part(path: str) -> Header:
    name = os.path.basename(path)
    with open(path, "rb") as file:
        start = file.read(8)
    if not start.startswith(b"GGUF"):
        advice = ", as a Git LFS pointer does; run `git lfs pull`" if start == b"version " else ""
        raise ValueError(f"{name} is not a GGUF file: it starts with {start!r}{advice}")
    if start[4:6] == b"\0\0":  # The low half of the version.
        raise ValueError(f"{name} is a big-endian GGUF file, which is not supported")
    try:
        reader = _Reader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
        raise ValueError(f"{name} is damaged, cut short, or too new for the gguf package ({error})") from error
    entries = (
        TensorEntry(each.name, each.tensor_type, tuple(each.shape.tolist()[::-1]), path, each.data_offset, each.n_bytes)
        for each in reader.tensors
    )
    return Header(metadata, {entry.name: entry for entry in entries})


class _Reader(gguf.GGUFReader):
    """Reads arrays in bulk. The base class makes numpy arrays for each element, which takes seconds for a vocabulary.

    It also stops at the end of the file, where the base class goes on for as many elements as a damaged count says.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        values = super()._get(offset, dtype, count, override_order)
        if len(values) != count:
            raise ValueError(f"it ends after {len(self.data)} bytes")
        return values

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """The field's size in bytes, its parts, the indexes of the parts that hold values, and its types."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = np.asarray(self.data).data
        element, count = struct.unpack_from("<IQ", data, orig_offs)
        position, types = orig_offs + 12, [GGUFValueType.ARRAY, GGUFValueType(element)]
        if element == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if element != GGUFValueType.STRING:
            values = self._get(position, self.gguf_scalar_to_np[element], count)
            return 12 + values.nbytes, [values], [0], types
        strings = []
        for _ in range(count):
            (length,) = struct.unpack_from("<Q", data, position)
            position += 8 + length
            strings.append(data[position - length : position])
        return position - orig_offs, strings, list(range(count)), types
