"""Reads the JSON values in a file: JSON Lines or one array, gzipped or not, in UTF-8, UTF-16 or UTF-32.

The file is read in pieces, so memory is bounded by the limit on one value, whatever the file's size.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tailrace import TailraceError

MAX_RECORD_CHARACTERS = 16 << 20  # Four times the largest request, since JSON is less compact.

# Files joined with `cat` have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_SEPARATOR = re.compile(r"[\s\ufeff\x1a,]*")
_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 1 << 20
# When the text ends inside a number, an escape or a word such as `false`, the parser stops at most this far before.
_LONGEST_TOKEN = 16


class DatasetError(TailraceError):
    pass


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields (line number, value) for each value. The number is that of the line on which the value starts."""
    try:
        with path.open("rb") as file:
            yield from parse_records(
                gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file, str(path)
            )
    except (OSError, EOFError, zlib.error) as error:
        raise DatasetError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def parse_records(file: io.BufferedIOBase, name: str, piece_bytes: int = _PIECE_BYTES) -> Iterator[tuple[int, Any]]:
    text = _Text(file, name, piece_bytes)
    in_array = text.skip(_SPACE) == "["
    if in_array:
        text.advance(1)
    while first := text.skip(_SEPARATOR):
        if in_array and first == "]":
            text.advance(1)
            in_array = False
        else:
            yield text.line, text.take_value()
    if in_array:
        raise DatasetError(f"{name}: the array that it opens is never closed; was the file cut short?")


class _Text:
    """A position in a file's text, and the part of the text that has been read beyond it."""

    def __init__(self, file: io.BufferedIOBase, name: str, piece_bytes: int) -> None:
        self.line = 1
        self._file = file
        self._name = name
        self._piece_bytes = piece_bytes
        self._head = file.read(4)
        self._encoding = json.detect_encoding(self._head)
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self._encoding)(), translate=True)
        self._parse = json.JSONDecoder().raw_decode
        self._text = ""
        self._position = 0
        self._at_end = False

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def skip(self, pattern: re.Pattern[str]) -> str:
        """Moves past all that matches. Returns the next character, or "" at the end of the file."""
        while True:
            if match := pattern.match(self._text, self._position):
                self.advance(len(match[0]))
            if self._position < len(self._text) or self._at_end:
                return self._text[self._position : self._position + 1]
            self._read_more()

    def take_value(self) -> Any:
        while True:
            problem = None
            try:
                value, end = self._parse(self._text, self._position)
            except json.JSONDecodeError as error:
                problem = error.msg
                end = len(self._text) if problem.startswith("Unterminated string") else error.pos
            except (ValueError, RecursionError) as error:
                raise self._not_json(error) from None
            if end - self._position > MAX_RECORD_CHARACTERS:
                raise self._error(f"the row is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters")
            if self._at_end or end < len(self._text) - _LONGEST_TOKEN:  # More text could not change the outcome.
                break
            self._read_more()
        if problem:
            raise self._not_json(problem)
        self.advance(end - self._position)
        return value

    def _read_more(self) -> None:
        """Doubles the unparsed text, up to the limit, so that a long value is parsed only a few times."""
        held = self._text[self._position :]
        size = max(min(len(held), MAX_RECORD_CHARACTERS - len(held)), self._piece_bytes)
        data, self._head = self._head + self._file.read(size), b""
        self._at_end = not data
        try:
            self._text, self._position = held + self._decoder.decode(data, final=self._at_end), 0
        except UnicodeDecodeError as error:
            self.line += (held + error.object[: error.start].decode(error.encoding, errors="replace")).count("\n")
            raise self._error(f"the bytes are not {self._encoding}; save the file as UTF-8") from None

    def _not_json(self, cause: object) -> DatasetError:
        return self._error(f"not JSON ({cause}): {self._text[self._position : self._position + 40]!r}")

    def _error(self, problem: str) -> DatasetError:
        return DatasetError(f"{self._name}, line {self.line}: {problem}")
