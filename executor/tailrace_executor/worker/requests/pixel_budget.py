"""Makes requests with images wait to be planned, until there is room for their pixels.

A file of a few kilobytes can become a hundred megabytes of pixels, which its request holds until it ends. So a backlog
waits as files, which count against the limits on queued work. A request's pixels are known only once it is planned,
and so the last `_AT_ONCE` requests may overshoot `max_pixel_bytes`.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_executor.worker.state.accounts import Account, Accounts
from tailrace_executor.worker.state.attachment import Request
from tailrace_executor.worker.state.plan import Plan
from tailrace_rpc.queue_limits import unreserved

_AT_ONCE = 2  # With a second request in line, the image thread does not idle while the engine loop is in a step.


class PixelBudget:
    """The client that holds the fewest pixels goes first. The budget's last quarter is for those that hold none."""

    def __init__(self, accounts: Accounts, max_bytes: int, loop_calls: LoopCalls) -> None:
        self._accounts = accounts
        self._max_bytes = max_bytes
        self._loop_calls = loop_calls
        # An ordered set of the accounts that have `unplanned` requests, the next in turn first.
        self._line: dict[Account, None] = {}
        self._being_planned = 0

    def wait(self, request: Request, start_planning: Callable[[], Future[Plan]]) -> None:
        request.account.unplanned[request.id] = start_planning
        self._line.setdefault(request.account)

    def start_next(self) -> None:
        """Call this before the engine loop blocks."""
        while self._line and self._being_planned < _AT_ONCE:
            self._line = {account: None for account in self._line if account.unplanned}
            account = min(self._line, key=lambda each: each.pixel_bytes, default=None)
            if account is None or not self._has_room(account):
                return
            self._line[account] = self._line.pop(account)
            request_id, start_planning = account.unplanned.popitem(last=False)
            self._being_planned += 1
            start_planning().add_done_callback(partial(self._on_planned, account.client.requests[request_id]))

    def _has_room(self, account: Account) -> bool:
        return self._accounts.pixel_bytes < (unreserved(self._max_bytes) if account.pixel_bytes else self._max_bytes)

    def _on_planned(self, request: Request, planning: Future[Plan]) -> None:
        self._loop_calls.call_soon(partial(self._charge, request, planning))

    def _charge(self, request: Request, planning: Future[Plan]) -> None:
        self._being_planned -= 1
        if request.is_unfinished and not planning.cancelled() and planning.exception() is None:
            images = planning.result().images
            request.hold_pixels(sum(array.nbytes for image in images for array in image.inputs.values()))
