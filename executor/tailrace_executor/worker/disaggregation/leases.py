"""The context worker's half of a split request: a prompt's blocks, pinned until they are pulled or given up."""

import asyncio
import math
import secrets
import time
from collections import OrderedDict
from typing import NamedTuple, cast

from grpc import StatusCode

from tailrace_executor.engine import BlockMover
from tailrace_executor.transfer.memory_pool import Bytes, MemoryPool
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.transfer_pb2 import MoveRequest

_MAX_ENDED = 4096  # How many ended leases are remembered, so that a late ticket's error can say why it is void.


class _Lease(NamedTuple):
    sequence_id: int
    tokens: int
    deadline: float


class Leases:
    """The Transfer service calls `memory_for` and `release` on the gRPC thread. All else runs on the engine loop."""

    def __init__(self, loaded: LoadedModel, pool: MemoryPool, loop_calls: LoopCalls, stats: Stats) -> None:
        self.seconds = loaded.config.lease_timeout
        self.active: OrderedDict[str, _Lease] = OrderedDict()  # In the order in which they expire.
        self._ended: OrderedDict[str, str] = OrderedDict()
        self._engine = loaded.engine
        self._pool = pool
        self._loop_calls = loop_calls
        self._stats = stats

    def grant(self, sequence_id: int, tokens: int) -> str:
        lease_id = secrets.token_hex(16)
        self.active[lease_id] = _Lease(sequence_id, tokens, time.monotonic() + self.seconds)
        self._stats.leases = len(self.active)
        return lease_id

    def end(self, lease_id: str, why: str = "was aborted") -> None:
        """Frees the blocks. `why` completes the error "the ticket ..." for whoever still tries to use it."""
        if lease := self.active.pop(lease_id, None):
            self._engine.abort(lease.sequence_id)
            self._stats.leases, self._stats.changed = len(self.active), True
            self._ended[lease_id] = why
            if len(self._ended) > _MAX_ENDED:
                self._ended.popitem(last=False)

    def end_all(self, why: str) -> None:
        for lease_id in list(self.active):
            self.end(lease_id, why)

    def expire(self) -> float:
        """Ends the leases that are overdue, and returns the seconds until the next one is, or inf."""
        while self.active:
            lease_id, lease = next(iter(self.active.items()))
            if (left := lease.deadline - time.monotonic()) > 0:
                return left
            self.end(lease_id, f"has expired: lease_timeout is {self.seconds:g} s")
        return math.inf

    async def memory_for(self, request: MoveRequest) -> Bytes:
        return await asyncio.wrap_future(self._loop_calls.submit(lambda: self._export(request)))

    def finish_put(self, request: MoveRequest, data: Bytes) -> None:
        raise AssertionError("nothing can be put in a worker")

    async def release(self, lease_id: str) -> None:
        self._loop_calls.call_soon(lambda: self.end(lease_id))

    def _export(self, request: MoveRequest) -> Bytes:
        if request.put:
            raise RequestError("a worker takes no tensors, except those of a weight update whose staging is open")
        if (lease := self.active.get(request.id)) is None:
            why = self._ended.get(request.id, "is unknown to the context worker: is it old, or has that restarted?")
            raise RequestError(f"the ticket {why}", StatusCode.FAILED_PRECONDITION)
        engine = cast(BlockMover, self._engine)
        if request.start >= lease.tokens or request.size != engine.export_size(lease.tokens - request.start):
            raise RequestError(f"{request.size} bytes from position {request.start} on are not what the lease holds")
        data = self._pool.allocate(request.size)
        engine.export_blocks(lease.sequence_id, request.start, data.data)
        self.end(request.id, "has been used already")
        return data
