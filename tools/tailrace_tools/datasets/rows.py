"""The rows of a dataset: trtllm-bench's JSON Lines, or a Mooncake trace."""

import contextlib
import hashlib
import json
import math
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tailrace import LoRARequest
from tailrace_tools.datasets.records import DatasetError, read_records

T = TypeVar("T")

MAX_PROMPT_TOKENS = 1 << 21  # At two bytes or more a token, no longer prompt fits in a request.
_TRACE_BLOCK = 512  # In a Mooncake trace, each hash id stands for this many prompt tokens.
_MAX_HASH_IDS = MAX_PROMPT_TOKENS // _TRACE_BLOCK
_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1


@dataclass(frozen=True, slots=True)
class TracePrompt:
    """A prompt in a Mooncake trace, which has no tokens: only a length, and a hash id for each block of the prompt."""

    hash_ids: Sequence[int]
    block_tokens: int  # Tokens for each hash id, after scaling.
    length: int

    def __len__(self) -> int:
        return self.length

    def tokens(self, vocab_size: int) -> list[int]:
        """Pseudo-random tokens. Equal hash ids give equal blocks, so prompts share prefixes as the trace says.

        A whole trace's tokens would take gigabytes, so this is called as each row is sent, and must be quick.
        """
        sizes = (4 * min(self.block_tokens, self.length - start) for start in range(0, self.length, self.block_tokens))
        blocks = zip(self.hash_ids, sizes, strict=False)  # There may be more ids than the length needs.
        noise = b"".join(hashlib.shake_128(b"%d" % hash_id).digest(size) for hash_id, size in blocks)
        tokens: list[int] = (np.frombuffer(noise, "<u4", self.length) % vocab_size).tolist()
        return tokens


@dataclass(frozen=True, slots=True)
class Row:
    """One request of a dataset."""

    task_id: Any
    content: str | Sequence[int] | TracePrompt
    output_tokens: int
    timestamp_ms: float | None = None
    lora_request: LoRARequest | None = None
    media_paths: tuple[str, ...] = ()  # The paths or URLs of its images.

    def prompt(self, vocab_size: int) -> str | Sequence[int]:
        return self.content.tokens(vocab_size) if isinstance(self.content, TracePrompt) else self.content


def read_rows(
    path: Path, *, limit: int = 0, scale: float = 1, output_tokens: int | None = None, timed: bool = False
) -> list[Row]:
    """Reads the first `limit` rows, or all of them if `limit` is 0.

    `scale` multiplies the lengths in a Mooncake trace. `output_tokens` is the default for rows that give none, and
    also lets a row be a bare string. With `timed`, every row must have a timestamp.
    """
    return read_each(path, lambda record, number: parse_row(record, number, scale, output_tokens, timed), limit)


def read_each(path: Path, parse: Callable[[Any, int], T], limit: int = 0) -> list[T]:
    """Calls `parse(record, number)` for each row, and adds the file and line to any ValueError from it."""
    rows: list[T] = []
    for line, record in islice(read_records(path), limit or None):
        try:
            rows.append(parse(record, len(rows)))
        except (ValueError, RecursionError) as error:
            raise DatasetError(f"{path}, line {line}: {error}") from None
    if not rows:
        raise DatasetError(f"{path} has no rows")
    return rows


def parse_row(
    record: Any,
    number: int,
    scale: float = 1,
    output_tokens: int | None = None,
    timed: bool = False,
    read_content: Callable[[dict[str, Any]], str | Sequence[int]] | None = None,
) -> Row:
    """`read_content` takes the place of `read_prompt`."""
    if isinstance(record, str) and output_tokens:
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError(f"a row must be a JSON object with prompt or input_ids, not {json.dumps(record):.40}")
    fields = nonempty_fields(record)
    images = _media_paths(fields) if "media_paths" in fields else ()
    adapter = _adapter(fields["lora_request"]) if "lora_request" in fields else None
    timestamp = _number(fields, "timestamp", 0, _INT64_MAX) if timed else None
    task_id = fields.get("task_id", number)
    if isinstance(task_id, str) and task_id.isascii() and task_id.isdigit() and str(int(task_id)) == task_id:
        task_id = int(task_id)
    if "hash_ids" in fields and not fields.keys() & {"prompt", "input_ids"}:
        count = max(round(_scaled_length(fields, "output_length", scale, _INT32_MAX)), 1)
        return Row(task_id, _trace_prompt(fields, scale), count, timestamp, adapter)
    if scale != 1:
        raise ValueError("--scale is for Mooncake traces, and this row has a prompt of its own")
    uses_default = "output_tokens" not in fields
    count = output_tokens if output_tokens and uses_default else _integer(fields, "output_tokens", 1)
    return Row(task_id, (read_content or read_prompt)(fields), count, timestamp, adapter, images)


def nonempty_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Normalizes the field names, and drops null, "", [] and {}, which are all ways to write "not set"."""
    return {name.strip().lower(): value for name, value in record.items() if value not in (None, "", [], {})}


def _media_paths(fields: dict[str, Any]) -> tuple[str, ...]:
    if "prompt" not in fields or fields.keys() & {"input_ids", "logits"}:
        raise ValueError("media_paths goes with a prompt that is text, and this row has none, or also has token ids")
    paths = fields["media_paths"]
    if isinstance(paths, str):  # A spreadsheet keeps a list as text.
        try:
            paths = json.loads(paths) if paths.lstrip().startswith("[") else [paths]
        except ValueError as error:
            raise ValueError(f"media_paths starts as a list, and is not JSON: {error}") from None
    if not (isinstance(paths, list) and all(isinstance(each, str) for each in paths)):
        raise ValueError(f"media_paths must be a list of paths or URLs, not {paths!r:.40}")
    return tuple(filter(None, paths))


def _adapter(value: Any) -> LoRARequest | None:
    if isinstance(value, str):  # A spreadsheet keeps an object as text.
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, dict):
        raise ValueError(f"lora_request must be an object with lora_name and lora_path, not {value!r:.40}")
    fields = nonempty_fields(value)
    if not fields:  # An export with a fixed schema writes "no adapter" as an object of nulls.
        return None
    name, path = fields.get("lora_name"), fields.get("lora_path", "")
    if not (isinstance(name, str) and isinstance(path, str)):
        raise ValueError(f"lora_request needs lora_name, and any lora_path, as text; it is {value!r:.80}")
    return LoRARequest(name, _integer(fields, "lora_int_id", 0) if "lora_int_id" in fields else 0, path)


def read_prompt(fields: dict[str, Any]) -> str | Sequence[int]:
    for name in ("input_ids", "logits"):  # Older trtllm-bench files call the token ids "logits".
        if name in fields:
            return array("i", _integer_list(fields, name, _INT32_MAX, MAX_PROMPT_TOKENS))
    prompt = fields.get("prompt")
    if not isinstance(prompt, str):
        raise ValueError(
            "the row needs prompt or input_ids" if prompt is None else f"prompt must be text, not {prompt!r:.40}"
        )
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"prompt has half of a surrogate pair at character {error.start}") from None
    return prompt


def _trace_prompt(fields: dict[str, Any], scale: float) -> TracePrompt:
    length = _integer(fields, "input_length", 1, MAX_PROMPT_TOKENS)
    _scaled_length(fields, "input_length", scale, MAX_PROMPT_TOKENS)
    hash_ids = _integer_list(fields, "hash_ids", math.inf, _MAX_HASH_IDS)
    if len(hash_ids) * _TRACE_BLOCK < length:
        raise ValueError(
            f"hash_ids has {len(hash_ids)} ids; input_length {length} needs one for each {_TRACE_BLOCK} tokens"
        )
    block_tokens = max(round(_TRACE_BLOCK * scale), 1)
    scaled_length = -(-length * block_tokens // _TRACE_BLOCK)  # Rounded up.
    return TracePrompt(hash_ids, block_tokens, scaled_length)


def _scaled_length(fields: dict[str, Any], name: str, scale: float, maximum: int) -> float:
    length = _integer(fields, name, 1, maximum) * scale
    if length > maximum:
        raise ValueError(f"{name} is {length:,.0f} after --scale, and the limit is {maximum:,}")
    return length


def _as_number(value: Any) -> float | None:
    """The value as a number, even if it is in quotes, or None if it is not one."""
    # Text such as "1.000" is refused, because it means one in some locales and a thousand in others.
    if isinstance(value, str) and not re.fullmatch(r"\s*[1-9]\d{0,2}\.000\s*", value):
        for parse in (int, float):
            with contextlib.suppress(ValueError):
                return parse(value)
    return value if type(value) in (int, float) else None


def _number(fields: dict[str, Any], name: str, minimum: int, maximum: int, *, whole: bool = False) -> float:
    if name not in fields:
        raise ValueError(f"{name} is missing")
    number = _as_number(fields[name])
    if number is None or not minimum <= number < math.inf or (whole and number % 1):
        kind = "whole number" if whole else "number"
        raise ValueError(f"{name} must be a {kind}, at least {minimum}, not {fields[name]!r:.40}")
    if number > maximum:
        raise ValueError(f"{name} is {fields[name]!r:.40}, and the limit is {maximum:,}")
    return number


def _integer(fields: dict[str, Any], name: str, minimum: int, maximum: int = _INT32_MAX) -> int:
    return int(_number(fields, name, minimum, maximum, whole=True))


def _integer_list(fields: dict[str, Any], name: str, maximum: float, max_count: int) -> list[int]:
    values = fields[name]
    if isinstance(values, str):  # A spreadsheet keeps a list as text.
        with contextlib.suppress(ValueError):
            values = json.loads(values)
    if not isinstance(values, list) or not values:
        raise ValueError(f"{name} must be a list of whole numbers, not {fields[name]!r:.40}")
    if len(values) > max_count:
        raise ValueError(f"{name} has {len(values):,} ids, and the limit is {max_count:,}")
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) <= maximum:
        return values  # The usual case, checked without a Python loop.
    numbers = []
    for index, value in enumerate(values):
        number = _as_number(value)
        if number is None or not 0 <= number < math.inf or number % 1 != 0:
            raise ValueError(f"{name}[{index}] must be a whole number, at least 0, not {value!r:.40}")
        if number > maximum:
            raise ValueError(f"{name}[{index}] is {value!r:.40}, and the limit is {maximum:,}")
        numbers.append(int(number))
    return numbers
