"""Says why an attachment ended. A worker that has gone and one that has dropped this client look alike at first."""

import time

from grpc import StatusCode

from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.control_pb2 import WORKER_STATE_READY, GetWorkerInfoRequest

_ANSWER_SECONDS = 1.0  # For both `is_ready` checks together. Waiting calls must hear of a death within 2 s.
_EXIT_SECONDS = 0.2  # A worker that ends still answers for a moment after it has told its clients.
_TRIES = 4  # The first call may still go out on the connection that has broken.
_RETRY_SECONDS = 0.05
_FINAL = (StatusCode.UNAUTHENTICATED, StatusCode.DEADLINE_EXCEEDED)
_LONG_PAUSE_SECONDS = 10.0  # No worker drops a client for a shorter pause than this.


def worker_lives_on(channel: Channel, paused_seconds: float) -> bool:
    """Whether the same worker is still ready. The call is signed for one instance id, so a restarted one refuses it.

    `paused_seconds` is how long this process was suspended, if it has only just resumed.
    """
    # A process that has just woken has much to catch up on, and its callers have been waiting anyway.
    deadline = time.monotonic() + _ANSWER_SECONDS * (2 if paused_seconds >= _LONG_PAUSE_SECONDS else 1)

    def is_ready() -> bool:
        for _ in range(_TRIES):
            try:
                answer = channel.call(methods.GET_WORKER_INFO, GetWorkerInfoRequest(), deadline - time.monotonic())
                return answer.info.state == WORKER_STATE_READY
            except RequestError as error:
                if error.code in _FINAL or "Connection refused" in str(error):
                    break
            time.sleep(_RETRY_SECONDS)
        return False

    if not is_ready():
        return False
    time.sleep(_EXIT_SECONDS)
    return is_ready()


def detached_reason(worker: str, workers_reason: str | None, cause: str, paused_seconds: float) -> str:
    """`workers_reason` is what the worker said, if that arrived. `cause` is what this side saw."""
    if workers_reason:
        cause = workers_reason
    elif paused_seconds >= _LONG_PAUSE_SECONDS:
        cause = f"this process was paused for {paused_seconds:.0f} s, and so did not answer the worker's pings"
    return f"this client was detached from {worker}: {cause}"
