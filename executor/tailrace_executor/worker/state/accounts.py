"""What each client has in the worker. Fairness and the limits on queued work are both by account.

An SDK client on this host has one account. Generate calls have one for each connection that they come on.
Each tenant that a request names has one more.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from tailrace_rpc.queue_limits import Load

if TYPE_CHECKING:
    from tailrace_executor.worker.state.attachment import Attachment, Request
    from tailrace_executor.worker.state.plan import Plan

_clock = itertools.count(1)


class Holder(NamedTuple):
    """Whose account it is."""

    client: int  # The attachment's number.
    connection: str  # Empty unless the client is the gateway.
    tenant: str


class Account:
    """Exists while the client has unsettled requests."""

    def __init__(self, book: "Accounts", client: "Attachment", holder: Holder) -> None:
        self.book = book
        self.client = client
        self.holder = holder
        self.number = next(_clock)
        self.turn = self.number  # Of two accounts with as many sequences in the engine, the lower turn goes first.
        self.load = Load()
        self.logits_bytes = 0  # Reserved in the arena.
        self.pixel_bytes = 0  # Of the processed images in its unfinished requests.
        # For each request that waits for room for its pixels, the function that starts to plan it.
        self.unplanned: OrderedDict[int, Callable[[], Future[Plan]]] = OrderedDict()
        self.waiting: OrderedDict[int, Request] = OrderedDict()  # Requests that wait for room for their logits.
        self.queue: OrderedDict[int, Request] = OrderedDict()  # Accepted requests with outputs yet to start.
        self.queued_outputs = 0  # How many such outputs there are.
        self.sequences = 0  # In the engine.

    def sequence_ended(self) -> None:
        self.sequences -= 1
        self.turn = next(_clock)


class Accounts:
    def __init__(self) -> None:
        self.total = Load()
        self.pixel_bytes = 0
        self._open: dict[Holder, Account] = {}

    def __len__(self) -> int:
        return len(self._open)

    def load_of(self, holder: Holder) -> Load:
        account = self._open.get(holder)
        return account.load if account else Load()

    def charge(self, client: "Attachment", holder: Holder, load: Load) -> Account:
        if (account := self._open.get(holder)) is None:
            account = self._open[holder] = Account(self, client, holder)
        account.load, self.total = account.load.plus(load), self.total.plus(load)
        return account

    def refund(self, account: Account, load: Load) -> None:
        account.load, self.total = account.load.minus(load), self.total.minus(load)
        if not account.load.requests:
            del self._open[account.holder]
