"""Errors in OpenAI's shape, and the status that each of the SDK's errors gets."""

import logging
import re

from grpc import StatusCode
from typing_extensions import TypedDict

from tailrace import EngineDeadError, RequestError
from tailrace_rpc.errors import describe
from tailrace_rpc.queue_limits import is_queue_full

logger = logging.getLogger("tailrace.http")

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 413,  # Unless the queue is full, the request alone is too large.
    StatusCode.UNIMPLEMENTED: 501,  # An admin route, in front of a router.
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 503,
    StatusCode.DATA_LOSS: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: ErrorDetails


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = _HEADERS.get(status, {})
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = ErrorBody(
            error=ErrorDetails(message=message, type=kind, param=param, code=code or _CODES.get(status))
        )


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    message = describe(error)
    if isinstance(error, EngineDeadError):
        return ApiError(503, message.replace("the LLM", "the HTTP server"))  # A caller has no `LLM`.
    if not isinstance(error, RequestError):
        logger.error("a request failed", exc_info=error)
        return ApiError(500, message)
    if is_queue_full(error):
        return ApiError(429, message)
    if re.match(r"the prompt has \d+ ", message):  # Frameworks shorten the conversation when they see this code.
        return ApiError(400, message, code="context_length_exceeded")
    return ApiError(413 if re.search("max_(request|image)_bytes", message) else _STATUSES.get(error.code, 500), message)
