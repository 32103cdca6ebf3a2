"""Values on the wire, as Python sees them."""

import json
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import MAX_PROMPT_BYTES
from tailrace_rpc.v1.inference_pb2 import (
    FINISH_REASON_CANCELLED,
    FINISH_REASON_LENGTH,
    FINISH_REASON_NOT_FINISHED,
    FINISH_REASON_STOP,
    Finish,
    Logprobs,
    PostprocResult,
)

FINISH_REASONS: dict[int, str] = {
    FINISH_REASON_STOP: "stop",
    FINISH_REASON_LENGTH: "length",
    FINISH_REASON_CANCELLED: "cancelled",
    FINISH_REASON_NOT_FINISHED: "not_finished",
}


def check_request_size(request: Message) -> None:
    if (size := request.ByteSize()) > MAX_PROMPT_BYTES:
        raise RequestError(f"the request has {size} bytes; max_prompt_bytes is {MAX_PROMPT_BYTES}")


def stop_reason(finish: Finish | None) -> int | str | None:
    kind = finish.WhichOneof("stop") if finish else None
    return getattr(finish, kind) if kind else None


def pack_result(value: Any) -> PostprocResult:
    if isinstance(value, bytes | bytearray):
        return PostprocResult(data=bytes(value))
    return PostprocResult(text=value) if isinstance(value, str) else PostprocResult(json=json.dumps(value))


def unpack_result(result: PostprocResult) -> Any:
    if result.HasField("json"):
        return json.loads(result.json)
    return result.text if result.HasField("text") else result.data


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, and its rank; 1 is the likeliest."""

    logprob: float
    rank: int


def row_width(scores: Logprobs) -> int:
    return len(scores.values) // max(len(scores.ranks), 1)


def extend_rows(rows: list[dict[int, Logprob]], scores: Logprobs, count: int) -> None:
    """Builds the first `count` rows, as far as `rows` lacks them."""
    width = row_width(scores)
    for row in range(len(rows), count):
        actual, *top = scores.token_ids[row * width : (row + 1) * width]
        value, *values = scores.values[row * width : (row + 1) * width]
        entry = {token: Logprob(values[place], place + 1) for place, token in enumerate(top)}
        entry.setdefault(actual, Logprob(value, scores.ranks[row]))
        rows.append(entry)


def slice_rows(scores: Logprobs, start: int, stop: int) -> Logprobs:
    width = row_width(scores)
    entries = slice(start * width, stop * width)
    return Logprobs(token_ids=scores.token_ids[entries], values=scores.values[entries], ranks=scores.ranks[start:stop])
