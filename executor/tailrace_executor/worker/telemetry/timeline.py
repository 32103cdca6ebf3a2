"""Writes the spans of the worker, its postprocess workers and its same-host clients into one Perfetto file.

The format is Chrome's JSON trace. Each write ends with the closing bracket, which the next write overwrites,
so the file is valid JSON however the worker ends.
"""

import json
import logging
import os
from collections.abc import Sequence
from typing import Any

from tailrace_rpc.errors import LoadError
from tailrace_rpc.internal.v1.frames_pb2 import Span
from tailrace_rpc.trace import Tracer

logger = logging.getLogger("tailrace.worker")

_END = b"\n]\n"


class Timeline:
    """With an empty path it does nothing. Only the engine loop writes to it."""

    def __init__(self, path: str) -> None:
        self._file: int | None = None
        self._size = 0
        self._named = {os.getpid()}  # The processes whose names are in the file.
        if path:
            try:
                self._file = os.open(os.path.expanduser(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            except OSError as error:
                raise LoadError(f"cannot write the trace to {path}: {error.strerror}") from None
        self.tracer = Tracer(bool(path))
        self._write("[\n" + json.dumps(_process_name(os.getpid(), "worker")))

    def flush(self) -> None:
        self.add("worker", self.tracer.take())

    def add(self, process: str, spans: Sequence[Span]) -> None:
        if not spans or self._file is None:
            return
        events = [_process_name(pid, process) for pid in {span.pid for span in spans} - self._named]
        self._named.update(event["pid"] for event in events)
        for span in spans:
            times = {"ts": span.start_ns / 1000, "dur": (span.end_ns - span.start_ns) / 1000}
            events.append({"name": span.name, "ph": "X", "pid": span.pid, "tid": span.tid, **times})
        self._write("".join(",\n" + json.dumps(event) for event in events))

    def close(self) -> None:
        self.tracer.close()
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _write(self, text: str) -> None:
        if self._file is None:
            return
        try:
            self._size += os.pwrite(self._file, text.encode() + _END, self._size) - len(_END)
        except OSError as error:
            logger.warning("the trace ends here: %s", error.strerror)
            self.close()


def _process_name(pid: int, name: str) -> dict[str, Any]:
    return {"name": "process_name", "ph": "M", "pid": pid, "args": {"name": name}}
