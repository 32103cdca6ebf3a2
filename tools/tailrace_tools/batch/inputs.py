"""The rows of a batch job: those of a dataset, or conversations, with the fields that go through to the output."""

import contextlib
import hashlib
import json
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailrace_tools.datasets.rows import Row, TracePrompt, nonempty_fields, parse_row, read_each, read_prompt

_RESULT_FIELDS = ("text", "output_ids", "finish_reason", "error")
# Token ids are not copied to the output. This digest is, so that a resumed job can tell whether they have changed.
DIGEST_FIELD = "input_sha256"

_ID_FIELDS = ("input_ids", "logits", "hash_ids")
_KNOWN_FIELDS = {"task_id", "prompt", "messages", "output_tokens", "lora_request", "media_paths", *_ID_FIELDS}


@dataclass(frozen=True, slots=True)
class JobRow(Row):
    messages: list[dict[str, Any]] | None = None  # If set, `content` is empty.
    copied: dict[str, Any] = field(default_factory=dict)  # What the row's line of output repeats, besides `task_id`.
    renamed: tuple[str, ...] = ()  # A note such as "text as input_text" for each field that is copied under a new name.


def read_job_rows(path: Path, max_tokens: int) -> list[JobRow]:
    return read_each(path, lambda record, number: parse_job_row(record, number, max_tokens))


def parse_job_row(record: Any, number: int, max_tokens: int) -> JobRow:
    if isinstance(record, str):
        record = {"prompt": record}
    messages = None

    def read_content(fields: dict[str, Any]) -> Any:
        nonlocal messages
        if fields.keys() & {"prompt", *_ID_FIELDS}:
            return read_prompt(fields)
        if "messages" not in fields:
            raise ValueError(f"the row needs prompt, messages or input_ids; {_what_it_has(record)}")
        messages = _messages(fields["messages"])
        return ""

    row = parse_row(record, number, output_tokens=max_tokens, read_content=read_content)
    copied, renamed = _copied_fields(record)
    if "output_tokens" in copied:  # As it was understood, since the input may have it in quotes.
        copied["output_tokens"] = row.output_tokens
    if row.media_paths:
        copied["media_paths"] = list(row.media_paths)
    if messages:
        copied["messages"] = messages
    if not isinstance(row.content, str):
        copied[DIGEST_FIELD] = _digest(row.content)
    return JobRow(
        row.task_id, row.content, row.output_tokens, None, row.lora_request, row.media_paths, messages, copied, renamed
    )


def _what_it_has(record: dict[str, Any]) -> str:
    """Describes a row that has nothing to run."""
    for name in record:
        if (plain := name.strip().lower()) in ("prompt", "messages", "input_ids"):
            return f"its {plain} is empty"
    return f"its fields are {', '.join(record):.100}" if record else "it has no fields"


def _messages(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):  # A spreadsheet keeps a list as text.
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, list) or not value:
        raise ValueError(f"messages must be a list of objects with role and content, not {value!r:.40}")
    for index, message in enumerate(value):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str) and message["role"]):
            raise ValueError(f"messages[{index}] must be an object with role and content, not {message!r:.60}")
        if not isinstance(content := message.get("content"), str | list | None):
            raise ValueError(f"messages[{index}].content must be text or a list of parts, not {content!r:.40}")
        if content is None and message["role"] != "assistant":  # An assistant may only call tools.
            raise ValueError(f"messages[{index}] has no content; its fields are {', '.join(message):.60}")
    return value


def _copied_fields(record: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Unknown fields keep their values exactly, and their names too, unless a result has the same name."""
    known = nonempty_fields(record)
    copied, renamed = {}, []
    for name, value in record.items():
        if (plain := name.strip().lower()) in _KNOWN_FIELDS:
            if plain in known and plain not in ("task_id", *_ID_FIELDS):
                copied[plain] = known[plain]
            continue
        if name in (*_RESULT_FIELDS, DIGEST_FIELD):
            original = name
            while name in record or name in copied:
                name = f"input_{name}"
            renamed.append(f"{original} as {name}")
        copied[name] = value
    return copied, tuple(renamed)


def _digest(content: Any) -> str:
    if isinstance(content, TracePrompt):
        data = json.dumps([content.hash_ids, content.length]).encode()
    else:
        data = array("i", content).tobytes()
    return hashlib.sha256(data).hexdigest()
