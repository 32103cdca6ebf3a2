"""The errors that callers see."""

from typing import Any

from grpc import StatusCode

STATUS_BY_NUMBER: dict[int, StatusCode] = {code.value[0]: code for code in StatusCode}


class TailraceError(RuntimeError):
    """The base of every error that Tailrace raises at run time."""


class RequestError(TailraceError):
    """One request or call failed; the worker lives on.

    `code` is a `grpc.StatusCode`. INVALID_ARGUMENT means bad input. After RESOURCE_EXHAUSTED, UNAVAILABLE or
    DATA_LOSS, a retry may succeed.
    """

    row: int | None = None  # The request's index among the inputs of `generate` or `generate_iter`.

    def __init__(self, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        # StatusCode values hold C objects, which a multiprocessing pool could not send back.
        attributes = {name: value for name, value in vars(self).items() if name != "code"}
        return _request_error, (str(self), self.code.name, type(self)), attributes


def _request_error(message: str, code: str, kind: type[RequestError] = RequestError) -> RequestError:
    """Rebuilds a pickled error. It skips a subclass's constructor, which may take other arguments."""
    error = kind.__new__(kind)
    RequestError.__init__(error, message, StatusCode[code])
    return error


class EngineDeadError(TailraceError):
    """The worker is gone, stuck or shut down, or it has detached this client.

    The `LLM` that raised this takes no more requests, unless it was connected with `reconnect=True`.
    """


class LoadError(TailraceError):
    """The worker could not load the model. `worker_traceback` has the traceback from the worker process."""

    def __init__(self, message: str, worker_traceback: str = "") -> None:
        super().__init__(message)
        self.worker_traceback = worker_traceback


class KeyFileError(TailraceError):
    """A key file is missing or malformed, or its key lacks a scope."""


def describe(error: BaseException) -> str:
    """An exception as one short message for a person."""
    text = str(error).strip().encode(errors="backslashreplace").decode()  # Protobuf refuses a lone surrogate.
    if len(text) > 600:
        text = text[:600] + " ..."
    if isinstance(error, TailraceError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
