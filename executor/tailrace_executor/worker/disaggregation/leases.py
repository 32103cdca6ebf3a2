"""The context worker's half of a split request: a prompt's blocks, pinned until they are pulled or given up."""

import asyncio
import secrets
import time
from collections import OrderedDict
from typing import NamedTuple, cast

from grpc import StatusCode

from tailrace_executor.engine import BlockMover
from tailrace_executor.transfer.memory_pool import Bytes, Pool
from tailrace_executor.worker.loader import Loaded
from tailrace_executor.worker.loop_calls import Mailbox
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.transfer_pb2 import MoveRequest

_REMEMBERED = 4096  # Ended leases, so that a late ticket's error can say why.


class _Lease(NamedTuple):
    sequence_id: int
    tokens: int
    deadline: float


class Leases:
    """The coroutines are the Transfer service's shelf. All else runs on the engine loop."""

    def __init__(self, loaded: Loaded, pool: Pool, mailbox: Mailbox, stats: Stats) -> None:
        self.seconds = loaded.config.lease_timeout
        self.held: OrderedDict[str, _Lease] = OrderedDict()  # The first to expire is first.
        self._ended: OrderedDict[str, str] = OrderedDict()
        self._engine = loaded.engine
        self._pool = pool
        self._mailbox = mailbox
        self._stats = stats

    def grant(self, sequence_id: int, tokens: int) -> str:
        self.held[name := secrets.token_hex(16)] = _Lease(sequence_id, tokens, time.monotonic() + self.seconds)
        self._stats.leases = len(self.held)
        return name

    def end(self, name: str, why: str = "was aborted") -> None:
        if lease := self.held.pop(name, None):
            self._engine.abort(lease.sequence_id)
            self._stats.leases, self._stats.changed = len(self.held), True
            self._ended[name] = why
            if len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

    def expire(self) -> float | None:
        """Returns the seconds until the next one is due."""
        while self.held:
            name, lease = next(iter(self.held.items()))
            if (left := lease.deadline - time.monotonic()) > 0:
                return left
            self.end(name, f"has expired: lease_timeout is {self.seconds:g} s")
        return None

    async def memory_for(self, request: MoveRequest) -> Bytes:
        return await asyncio.wrap_future(self._mailbox.ask(lambda: self._hand_over(request)))

    def keep(self, request: MoveRequest, data: Bytes) -> None:
        raise AssertionError("nothing can be put in a worker")

    async def release(self, name: str) -> None:
        self._mailbox.post(lambda: self.end(name))

    def _hand_over(self, request: MoveRequest) -> Bytes:
        if request.put:
            raise RequestError("a worker takes no tensors: it only hands out the blocks of its leases")
        if (lease := self.held.get(request.id)) is None:
            why = self._ended.get(request.id, "is unknown to the context worker: is it old, or has that restarted?")
            raise RequestError(f"the ticket {why}", StatusCode.FAILED_PRECONDITION)
        engine = cast(BlockMover, self._engine)
        if request.start >= lease.tokens or request.size != engine.export_size(lease.tokens - request.start):
            raise RequestError(f"{request.size} bytes from position {request.start} on are not what the lease holds")
        data = self._pool.take(request.size)
        engine.export_blocks(lease.sequence_id, request.start, data.data)
        self.end(request.id, "has been used already")
        return data
