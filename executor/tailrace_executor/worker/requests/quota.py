"""Refuses a request that would take its client, or all clients together, past the limits on queued work."""

from grpc import StatusCode

from tailrace_rpc.errors import RequestError
from tailrace_rpc.queue_limits import QUEUE_IS_FULL, Load, client_limit, total_limit, unreserved
from tailrace_rpc.v1.control_pb2 import Limits

_LIGHT_SHARE = 64  # A client is light while it holds at most one part in this many of the total.


class Quota:
    """The last quarter of each total is kept for light clients, so that a few backlogs cannot lock the others out."""

    def __init__(self, limits: Limits) -> None:
        self._client_limit = client_limit(limits)
        self._total_limit = total_limit(limits)
        self._unreserved = Load(*map(unreserved, self._total_limit))

    def check(self, request: Load, client: Load, total: Load) -> None:
        """`client` and `total` are what is held without the request."""
        if client.plus(request).fits(self._client_limit) and total.plus(request).fits(self._unreserved):
            return
        for index, unit in enumerate(Load._fields):
            wanted, own, everyones = request[index], client[index], total[index]
            own_limit, limit = self._client_limit[index], self._total_limit[index]
            for name, most in ((f"max_queued_{unit}", own_limit), (f"max_total_queued_{unit}", limit)):
                if wanted > most:
                    raise RequestError(
                        f"the request counts as {wanted} {unit}; {name} is {most}", StatusCode.RESOURCE_EXHAUSTED
                    )
            if own + wanted > own_limit:
                raise _full(f"this client has {own} unfinished {unit}, and max_queued_{unit} is {own_limit}")
            held = f"all clients together have {everyones} unfinished {unit}, and max_total_queued_{unit} is {limit}"
            if everyones + wanted > limit:
                raise _full(held)
            is_light = not own or own + wanted <= limit // _LIGHT_SHARE
            if everyones + wanted > self._unreserved[index] and not is_light:
                raise _full(f"{held}, of which the last quarter is kept for clients that hold little")


def _full(cause: str) -> RequestError:
    return RequestError(f"{QUEUE_IS_FULL}: {cause}", StatusCode.RESOURCE_EXHAUSTED)
