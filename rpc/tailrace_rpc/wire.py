"""Conversions between protobuf messages and Python values, and the check of a request's size."""

import json
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_REQUEST_BYTES
from tailrace_rpc.v1.inference_pb2 import (
    FINISH_REASON_CANCELLED,
    FINISH_REASON_LENGTH,
    FINISH_REASON_NOT_FINISHED,
    FINISH_REASON_STOP,
    Finish,
    PostprocResult,
)

FINISH_REASONS: dict[int, str] = {
    FINISH_REASON_STOP: "stop",
    FINISH_REASON_LENGTH: "length",
    FINISH_REASON_CANCELLED: "cancelled",
    FINISH_REASON_NOT_FINISHED: "not_finished",
}


def check_request_size(request: Message) -> None:
    size = request.ByteSize()
    if images := getattr(request, "images", None):
        check_image_count(len(images))
        check_image_bytes(sizes := [image.ByteSize() for image in images])
        size -= sum(sizes)
    if size > MAX_REQUEST_BYTES:
        raise RequestError(f"the request has {size} bytes; max_request_bytes is {MAX_REQUEST_BYTES}")


def check_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise RequestError(f"the request has {count} images; max_images is {MAX_IMAGES}")


def check_image_bytes(sizes: Iterable[int]) -> None:
    if (size := sum(sizes)) > MAX_IMAGE_BYTES:
        raise RequestError(f"the request's images have {size} bytes; max_image_bytes is {MAX_IMAGE_BYTES}")


def stop_reason(finish: Finish | None) -> int | str | None:
    kind = finish.WhichOneof("stop") if finish else None
    return getattr(finish, kind) if kind else None


def pack_result(value: Any) -> PostprocResult:
    """Encodes what a custom post-processor returned."""
    if isinstance(value, bytes | bytearray):
        return PostprocResult(data=bytes(value))
    if isinstance(value, str):
        return PostprocResult(text=value)
    return PostprocResult(json=json.dumps(value))


def unpack_result(result: PostprocResult) -> Any:
    if result.HasField("json"):
        return json.loads(result.json)
    return result.text if result.HasField("text") else result.data
