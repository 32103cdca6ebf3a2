"""Reads the JSON values in a file: JSON Lines or one array, gzipped or not, in UTF-8, UTF-16 or UTF-32."""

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
_GZIP_MAGIC = b"\x1f\x8b"


class DatasetError(TailraceError):
    pass


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields (line number, value) for each value. The number is that of the line on which the value starts."""
    text = _read_text(path)
    decode = json.JSONDecoder().raw_decode
    position = _skip(_SPACE, text, 0)
    in_array = text.startswith("[", position)
    if in_array:
        position += 1
    line = 1
    counted_to = 0  # `line` accounts for the newlines before this position.
    while (position := _skip(_SEPARATOR, text, position)) < len(text):
        line += text.count("\n", counted_to, position)
        counted_to = position
        if in_array and text[position] == "]":
            position += 1
            in_array = False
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
        if data.startswith(_GZIP_MAGIC):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise DatasetError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise DatasetError(f"{path}, line {line}: the bytes are not {encoding}; save the file as UTF-8") from None
