"""How long a request took."""

from dataclasses import dataclass

from tailrace_rpc.datapath.ledger import RequestState


@dataclass(frozen=True, slots=True)
class Timings:
    """Seconds since the request was submitted, on the caller's clock. Each is None until it is known.

    Attributes:
        queued: Until the request left the worker's queue. It is known once there is a first token.
        first_token: Until the worker reported its first token, even if the request does not stream.
        finished: Until it ended, whether it finished, was cancelled or failed.
    """

    queued: float | None
    first_token: float | None
    finished: float | None


def timings_of(state: RequestState) -> Timings:
    queued = first_token = finished = None
    if state.finished_at is not None:
        finished = state.finished_at - state.submitted_at
    if state.first_token_at is not None:
        first_token = state.first_token_at - state.submitted_at
        if state.prefill_seconds:  # An older worker does not report it.
            queued = max(first_token - state.prefill_seconds, 0.0)
    return Timings(queued, first_token, finished)
