"""Decides when a request may have shared memory for its logits, and reserves that in its client's arena."""

from collections.abc import Mapping

from grpc import StatusCode

from tailrace_executor.engine import LogitsRows
from tailrace_executor.memory import available_memory, format_bytes
from tailrace_executor.worker.state.attachment import Attachment, Request
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, Region
from tailrace_rpc.limits import ITEM_BYTES
from tailrace_rpc.logprobs import row_type


class LogitsBudget:
    """Two limits apply: `max_logits_bytes` for each client, and the host's free memory for all of them."""

    def __init__(self, clients: Mapping[int, Attachment], max_logits_bytes: int, vocab_size: int) -> None:
        self._clients = clients
        self._max_logits_bytes = max_logits_bytes
        self._vocab_size = vocab_size

    def has_room(self, request: Request) -> bool:
        """False if the request must wait for its client's earlier ones. Raises if there is nothing to wait for."""
        client, wanted = request.client, request.plan.logits.total_bytes
        if client.logits_bytes + wanted > self._max_logits_bytes:
            return False
        try:
            # Reserved pages take memory only once they are written, so the system still counts them as free.
            free = available_memory() - sum(other.logits_bytes for other in self._clients.values())
        except OSError as error:
            raise MemoryError(f"the worker cannot tell how much memory is free: {error}") from None
        if wanted > free and not client.logits_bytes:
            cause = f"the logits may take {format_bytes(wanted)}; free memory is {format_bytes(max(free, 0))}"
            raise RequestError(cause, StatusCode.RESOURCE_EXHAUSTED)
        return wanted <= free

    def reserve(self, request: Request, accepted: Accepted) -> None:
        """Gives the request its regions, and describes them in `accepted`. A MemoryError leaves none reserved."""
        plan, logits = request.plan, request.plan.logits
        try:
            if logits.context_rows:
                request.context_logits = self._reserve_logits(request, accepted.context_logits, logits.context_rows)
            for _ in range(plan.n):
                if logits.generation_rows:
                    rows = self._reserve_logits(request, accepted.generation_logits.add(), logits.generation_rows)
                    request.generation_logits.append(rows)
                if logits.prompt_logprob_rows:
                    row_bytes = row_type(plan.prompt_logprobs or 0).itemsize
                    rows = _reserve(request, accepted.prompt_logprobs.add(), logits.prompt_logprob_rows, row_bytes)
                    request.prompt_logprobs.append(rows)
        except MemoryError:
            while request.regions:
                offset, _ = request.regions.pop()
                request.client.arena.free(offset)
            raise
        request.client.logits_bytes += logits.total_bytes

    def _reserve_logits(self, request: Request, region: Region, rows: int) -> LogitsRows:
        region.columns, region.dtype = self._vocab_size, request.plan.logits.dtype
        return _reserve(request, region, rows, self._vocab_size * ITEM_BYTES[region.dtype])


def _reserve(request: Request, region: Region, rows: int, row_bytes: int) -> LogitsRows:
    arena, size = request.client.arena, rows * row_bytes
    region.offset, region.rows = arena.reserve(size), rows
    room = LogitsRows(arena.view(region.offset, size), row_bytes, request.plan.logits.dtype)
    request.regions.append((region.offset, room))
    return room
