"""Decides when a request may have shared memory for its logits, and reserves that in its client's arena.

Hidden states count as logits here: they differ only in the width of a row.
"""

from collections.abc import Mapping

from grpc import StatusCode

from tailrace_executor.engine import EditableLogits, LogitsRows
from tailrace_executor.memory import available_memory, format_bytes
from tailrace_executor.worker.state.attachment import Attachment, Request
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, Region
from tailrace_rpc.limits import ITEM_BYTES
from tailrace_rpc.logprobs import row_type
from tailrace_rpc.v1.control_pb2 import WorkerInfo


class LogitsBudget:
    """Two limits apply: `max_logits_bytes` for each client, and the host's free memory for all of them."""

    def __init__(self, clients: Mapping[int, Attachment], max_logits_bytes: int, info: WorkerInfo) -> None:
        self._clients = clients
        self._max_logits_bytes = max_logits_bytes
        self._vocab_size = info.vocab_size
        self._hidden_size = info.hidden_size

    def client_has_room(self, request: Request) -> bool:
        return request.account.logits_bytes + request.plan.logits.total_bytes <= self._max_logits_bytes

    def host_has_room(self, request: Request) -> bool:
        """False if the request must wait for others, of any client. Raises if their memory would not be enough."""
        wanted, reserved = request.plan.logits.total_bytes, sum(each.logits_bytes for each in self._clients.values())
        try:
            free = available_memory()
        except OSError as error:
            raise MemoryError(f"the worker cannot tell how much memory is free: {error}") from None
        if wanted > free + reserved:
            cause = f"the logits may take {format_bytes(wanted)}; free memory is {format_bytes(free)}"
            raise RequestError(cause, StatusCode.RESOURCE_EXHAUSTED)
        # Reserved pages take memory only once they are written, so the system may still count them as free.
        return wanted <= free - reserved

    def reserve(self, request: Request, accepted: Accepted) -> None:
        """Gives the request its regions, and describes them in `accepted`. A MemoryError leaves none reserved."""
        plan, logits = request.plan, request.plan.logits
        vocab_size, hidden_size = self._vocab_size, self._hidden_size
        try:
            if count := logits.context_rows:
                request.context_logits = _reserve_matrix(request, accepted.context_logits, count, vocab_size)
            if count := logits.context_hidden_rows:
                rows = _reserve_matrix(request, accepted.context_hidden_states, count, hidden_size)
                request.context_hidden_states = rows
            for _ in range(plan.n):
                if count := logits.generation_rows:
                    rows = _reserve_matrix(request, accepted.generation_logits.add(), count, vocab_size)
                    request.generation_logits.append(rows)
                if count := logits.generation_hidden_rows:
                    rows = _reserve_matrix(request, accepted.generation_hidden_states.add(), count, hidden_size)
                    request.generation_hidden_states.append(rows)
                if logits.editable:
                    rows = _reserve_matrix(request, accepted.editable_logits.add(), 1, vocab_size, "float32")
                    request.editable_logits.append(EditableLogits(rows.next_rows(1)))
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
        request.account.logits_bytes += logits.total_bytes


def _reserve_matrix(request: Request, region: Region, rows: int, columns: int, dtype: str = "") -> LogitsRows:
    region.columns, region.dtype = columns, dtype or request.plan.logits.dtype
    return _reserve(request, region, rows, columns * ITEM_BYTES[region.dtype])


def _reserve(request: Request, region: Region, rows: int, row_bytes: int) -> LogitsRows:
    arena, size = request.client.arena, rows * row_bytes
    region.offset, region.rows = arena.reserve(size), rows
    room = LogitsRows(arena.view(region.offset, size), row_bytes, request.plan.logits.dtype)
    request.regions.append((region.offset, room))
    return room
