"""Sends a client's aborts to the worker, many in one Abort call, and repeats a call until it gets through."""

import logging
import queue
import threading

from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.control_pb2 import AbortRequest

logger = logging.getLogger("tailrace.client")

_MAX_BATCH = 4096  # So that a call of tickets stays well under max_request_bytes.
_RETRY_SECONDS = 0.25
_CLOSE_SECONDS = 0.5  # For the last aborts to go out.


class AbortSender:
    """One call is in flight at a time, and whatever is aborted meanwhile goes in the next.

    `abort` takes no lock, so a signal handler may call it.
    """

    def __init__(self, channel: Channel) -> None:
        self.attachment_id = ""  # Set it before any request id is sent.
        self._channel = channel
        self._pending: queue.SimpleQueue[int | bytes | None] = queue.SimpleQueue()  # None only wakes the thread.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tailrace-aborts", daemon=True)
        self._thread.start()

    def abort(self, target: int | bytes) -> None:
        """Aborts a request by its id, or ends a lease by its ticket."""
        self._pending.put(target)

    def close(self) -> None:
        self._closed.set()
        self._pending.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        while not (self._closed.is_set() and self._pending.empty()):
            batch = [self._pending.get()]
            batch += [self._pending.get() for _ in range(min(self._pending.qsize(), _MAX_BATCH - 1))]
            request_ids = [target for target in batch if isinstance(target, int)]
            tickets = [target for target in batch if isinstance(target, bytes)]
            if request_ids or tickets:
                self._deliver(AbortRequest(attachment_id=self.attachment_id, request_ids=request_ids, tickets=tickets))

    def _deliver(self, request: AbortRequest) -> None:
        """Repeats the call until it succeeds, since aborting twice is harmless.

        It gives up at `close`, because the worker then ends the attachment's requests by itself.
        """
        while True:
            try:
                self._channel.call(methods.ABORT, request)
                return
            except RequestError as error:
                if self._closed.wait(_RETRY_SECONDS):
                    return
                logger.info("an abort did not reach the worker, and is sent again: %s", error)
