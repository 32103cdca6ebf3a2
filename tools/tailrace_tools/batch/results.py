"""A batch job's output, with one JSON line for each row: writing it, and reading it back to resume the job.

The output is the job's only record. A row has finished if the output has a line for it that has no `error`.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tailrace_tools.batch.inputs import DIGEST_FIELD, JobRow
from tailrace_tools.datasets.records import MAX_RECORD_CHARACTERS, DatasetError
from tailrace_tools.output_files import OutputFile

_LINE_START = b'{"task_id": '
_MAX_LINE_BYTES = 8 * MAX_RECORD_CHARACTERS  # A row, at up to 4 bytes a character, and its result.


def result_line(row: JobRow, **result: Any) -> bytes:
    line = json.dumps({"task_id": row.task_id, **row.copied, **result}, ensure_ascii=False)
    return line.encode(errors="backslashreplace") + b"\n"  # Half of a surrogate pair becomes its JSON escape.


@dataclass
class Progress:
    """What an earlier output says of a job."""

    remaining: list[JobRow] = field(default_factory=list)
    failed_lines: set[int] = field(default_factory=set)
    num_strays: int = 0  # Results whose task_id the input does not have.
    whole_bytes: int = 0  # The file's size without any half-written last line.
    lacks_newline: bool = False


def read_progress(path: Path, rows: Sequence[JobRow]) -> Progress:
    return parse_progress(_lines(path), str(path), rows)


def parse_progress(lines: Iterable[bytes], name: str, rows: Sequence[JobRow]) -> Progress:
    """Matches each result with a row. Raises if the lines are not results, or are those of other prompts."""
    progress = Progress()
    unfinished: dict[str, deque[int]] = defaultdict(deque)  # Indices, by task_id. Rows may share one.
    for index, row in enumerate(rows):
        unfinished[_canonical(row.task_id)].append(index)
    for number, line in enumerate(lines, 1):
        try:
            result = _parse_line(line)
        except ValueError as error:
            if _is_half_written(line):
                break
            raise DatasetError(f"cannot resume: {name}, line {number}: {error}") from None
        progress.whole_bytes += len(line)
        progress.lacks_newline = not line.endswith(b"\n")
        if result is None:
            continue
        task_id = _canonical(result["task_id"])
        if "error" in result:
            progress.failed_lines.add(number)
        elif not (candidates := unfinished.get(task_id)):
            progress.num_strays += 1
        elif (match := next((each for each in candidates if not _changed_field(result, rows[each])), None)) is not None:
            candidates.remove(match)
        else:
            raise DatasetError(
                f"cannot resume: {name}, line {number}, is the result for task_id {task_id:.60}, but that row's "
                f"{_changed_field(result, rows[candidates[0]])} has changed in the input. Delete the line to run the "
                "row again, or leave out --resume to run every row"
            )
    progress.remaining = [rows[index] for index in sorted(index for each in unfinished.values() for index in each)]
    if progress.num_strays and len(progress.remaining) == len(rows):
        raise DatasetError(f"cannot resume: no result in {name} has a task_id from this input; is it another job's?")
    return progress


def prepare_to_append(output: OutputFile, progress: Progress) -> None:
    """Drops a half-written last line, and the lines of failed rows, since those rows are about to get new ones."""
    assert output.path
    output.truncate(progress.whole_bytes)
    if progress.lacks_newline:
        output.write(b"\n")
    if progress.failed_lines:
        numbered = enumerate(_lines(output.path), 1)
        output.replace(line for number, line in numbered if number not in progress.failed_lines)


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.readline, _MAX_LINE_BYTES + 1), b"")


def _parse_line(line: bytes) -> dict[str, Any] | None:
    """Returns None for a blank line."""
    if len(line) > _MAX_LINE_BYTES:
        raise ValueError(f"it is longer than the limit of {_MAX_LINE_BYTES:,} bytes")
    if not line.strip():
        return None
    try:
        result = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        result = None
    if not (isinstance(result, dict) and "task_id" in result and result.keys() & {"finish_reason", "error"}):
        raise ValueError(f"it is not a result of `tailrace generate` in UTF-8: {line[:40].decode(errors='replace')!r}")
    return result


def _is_half_written(line: bytes) -> bool:
    """Whether this is the start of a last line that a job was writing, rather than something of the user's."""
    start = line.rstrip(b"\0")[: len(_LINE_START)]  # After a power cut, a file can end in zeros.
    return len(line) <= _MAX_LINE_BYTES and not line.endswith(b"\n") and _LINE_START.startswith(start)


def _changed_field(result: dict[str, Any], row: JobRow) -> str | None:
    """A field in which the row differs from the one that gave this result.

    Fields that only one of the two has are ignored, unless they are the prompt. Token ids count as unchanged if the
    result has no digest, as in the output of an older Tailrace.
    """
    for name in result.keys() & {"prompt", "messages", "media_paths", DIGEST_FIELD, *row.copied}:
        if name not in row.copied or _canonical(result[name]) != _canonical(row.copied[name]):
            return "input_ids" if name == DIGEST_FIELD else name
    is_text = isinstance(row.content, str)
    return "prompt" if is_text and ("messages" if row.messages else "prompt") not in result else None


def _canonical(value: Any) -> str:
    """Text by which to compare values. Unlike `==`, it tells 1 from true, and finds NaN equal to itself."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_whole_if_possible), sort_keys=True)


def _whole_if_possible(text: str) -> float:
    """A spreadsheet or a data frame may save 17 as 17.0, which does not make it another row."""
    number = float(text)
    return int(number) if number.is_integer() else number
