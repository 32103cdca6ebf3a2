"""Threads that validate and tokenize requests which are too large for the engine loop to handle between two steps.

Each range of sizes has a thread of its own, so a page of text never waits behind megabytes. Within a range, clients
take turns. The tokenizer releases the GIL, and the threads for large requests give way to the model for the CPU.
Requests with images have one more thread, since even a small file can take a second to decode and resize.
"""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from tailrace_executor.memory import release_free_memory

T = TypeVar("T")

_LANES = ((8 << 10, 0), (64 << 10, 5), (math.inf, 10))  # Each thread's most tokens in a request, and its niceness.


class PlanningThreads:
    """Any thread may submit."""

    def __init__(self) -> None:
        self._lanes = [(most, _Lane(niceness)) for most, niceness in _LANES]
        self._image_lane = _Lane(niceness=0)

    def submit(self, client: Hashable, tokens: int, job: Callable[[], T]) -> Future[T]:
        """`tokens` is the request's size, as in `Load`. Cancelling the future frees a job that has not begun."""
        return next(lane for most, lane in self._lanes if tokens <= most).submit(client, job)

    def submit_images(self, client: Hashable, job: Callable[[], T]) -> Future[T]:
        return self._image_lane.submit(client, job)


class _Lane:
    def __init__(self, niceness: int) -> None:
        self._niceness = niceness
        self._changed = threading.Condition()
        self._jobs: dict[Hashable, dict[Future[Any], Callable[[], Any]]] = {}  # By client, the next in turn first.
        self._thread: threading.Thread | None = None  # Started by the first job.

    def submit(self, client: Hashable, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.add_done_callback(partial(self._remove, client))
        with self._changed:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="tailrace-planning", daemon=True)
                thread.start()
                self._thread = thread
            self._jobs.setdefault(client, {})[future] = job
            self._changed.notify()
        return future

    def _remove(self, client: Hashable, future: Future[Any]) -> None:
        """Forgets a job that is done or cancelled. After one that ran, its client goes to the back."""
        with self._changed:
            del self._jobs[client][future]
            if not self._jobs[client]:
                del self._jobs[client]
            elif not future.cancelled():
                self._jobs[client] = self._jobs.pop(client)

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # Some sandboxes forbid it.
            os.nice(self._niceness)  # On Linux this affects only the calling thread.
        while True:
            self._run_next()
            if self._niceness and not self._jobs:  # Tokenizing takes a hundred times the text's size, for a moment.
                release_free_memory()

    def _run_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs)
            future, job = next(iter(next(iter(self._jobs.values())).items()))
        if future.cancelled() or not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(job())
        except BaseException as error:  # The tokenizer reports a panic as a BaseException.
            future.set_exception(error)
            del future, job  # The error's traceback holds this frame.
