"""JSON values from a file, however it was saved: lines or an array, gzipped or not, UTF-8, -16 or -32."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailrace import TailraceError

# Files joined with `cat` have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_SEPARATOR = re.compile(r"[\s\ufeff\x1a,]*")


class DatasetError(TailraceError):
    pass


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value, with the line on which it starts."""
    text = _read_text(path)
    decode = json.JSONDecoder().raw_decode
    position = _skip(_SPACE, text, 0)
    in_array = text.startswith("[", position)
    position, line, counted = position + in_array, 1, 0
    while (position := _skip(_SEPARATOR, text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            position, in_array = position + 1, False
            continue
        try:
            value, position = decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise DatasetError(f"{path}, line {line}: not JSON ({cause}): {text[position : position + 40]!r}") from None
        yield line, value
    if in_array:
        raise DatasetError(f"{path}: the array that it opens is never closed; was the file cut short?")


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise DatasetError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise DatasetError(f"{path}, line {line}: the bytes are not {encoding}; save the file as UTF-8") from None
