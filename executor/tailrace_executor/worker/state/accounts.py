"""What each client has in the worker. Fairness and the limits on queued work are both by account.

An SDK client on this host has one account. Generate calls have one for each connection that they come on.
"""

import itertools
from collections import OrderedDict
from typing import TYPE_CHECKING

from tailrace_rpc.queue_limits import Load

if TYPE_CHECKING:
    from tailrace_executor.worker.state.attachment import Attachment, Request

_clock = itertools.count(1)


class Account:
    """Exists while the client has unsettled requests."""

    def __init__(self, book: "Accounts", client: "Attachment", connection: str) -> None:
        self.book = book
        self.client = client
        self.connection = connection  # Empty unless the client is the gateway.
        self.number = next(_clock)
        self.turn = self.number  # Of two accounts with as many sequences in the engine, the lower turn goes first.
        self.load = Load()
        self.logits_bytes = 0  # Reserved in the arena.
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
        self._open: dict[tuple[int, str], Account] = {}

    def __len__(self) -> int:
        return len(self._open)

    def load_of(self, client: "Attachment", connection: str) -> Load:
        account = self._open.get((client.number, connection))
        return account.load if account else Load()

    def charge(self, client: "Attachment", connection: str, load: Load) -> Account:
        if (account := self._open.get((client.number, connection))) is None:
            account = self._open[client.number, connection] = Account(self, client, connection)
        account.load, self.total = account.load.plus(load), self.total.plus(load)
        return account

    def refund(self, account: Account, load: Load) -> None:
        account.load, self.total = account.load.minus(load), self.total.minus(load)
        if not account.load.requests:
            del self._open[account.client.number, account.connection]
