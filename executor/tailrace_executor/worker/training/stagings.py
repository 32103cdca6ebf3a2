"""Holds the tensors of weight updates, from when their callers begin to send them until the engine has read them."""

from collections.abc import Mapping
from dataclasses import dataclass

from grpc import StatusCode

from tailrace_executor.engine import WeightTensor
from tailrace_executor.memory import available_memory
from tailrace_executor.transfer.inbox import Inbox
from tailrace_executor.worker.state.attachment import Attachment
from tailrace_rpc.errors import RequestError
from tailrace_rpc.training import STAGING_ALIGNMENT
from tailrace_rpc.v1.control_pb2 import StagedTensor, StagedWeights
from tailrace_shm import StagingArea


@dataclass
class Staging:
    attachment_id: str
    area: StagingArea | None  # None if the tensors come over the data plane.
    max_bytes: int
    is_taken: bool = False  # An update has it, and will call `finish`.


class Stagings:
    """Runs on the engine loop. A staging serves one update.

    A client's shared memory belongs to its staging for as long as that lasts, and to its attachment between updates.
    So a client that gives up on one update and starts another gets new memory, and cannot overwrite checked weights.
    """

    def __init__(self, clients: Mapping[str, Attachment], inbox: Inbox) -> None:
        self._clients = clients
        self._inbox = inbox
        self._open: dict[str, Staging] = {}

    def open(self, staging_id: str, attachment_id: str) -> Staging:
        if not attachment_id:
            self._inbox.open(staging_id)
            staging = Staging("", None, min(self._inbox.pool.capacity, available_memory()))
        elif client := self._clients.get(attachment_id):
            area, client.staging_area = client.staging_area or StagingArea(), None
            staging = Staging(attachment_id, area, min(len(area.memory), available_memory() + area.resident_bytes))
        else:
            raise RequestError("attachment_id names no attachment of this worker", StatusCode.NOT_FOUND)
        self._open[staging_id] = staging
        return staging

    def abandon(self, staging_id: str) -> None:
        """For a staging whose stream has ended."""
        if (staging := self._open.get(staging_id)) and not staging.is_taken:
            self.finish(staging_id, keep_area=False)

    def take(self, staging_id: str) -> bool:
        """Returns False if there is no such staging to take."""
        if (staging := self._open.get(staging_id)) is None or staging.is_taken:
            return False
        staging.is_taken = True
        return True

    def tensors(self, staged: StagedWeights) -> list[WeightTensor]:
        """Views of a taken staging, which are valid until `finish`."""
        area, arrived = self._open[staged.staging_id].area, self._inbox.take(staged.staging_id)

        def bytes_of(tensor: StagedTensor) -> memoryview:
            start, stop = tensor.place, tensor.place + tensor.size
            if area and not start % STAGING_ALIGNMENT and stop <= len(area.memory):
                return memoryview(area.memory)[start:stop]
            if (data := arrived.get(str(tensor.place))) is not None and len(data) == tensor.size:
                return data.data
            raise RequestError(f"the staging has no {tensor.size} bytes at place {start}, for {tensor.name[:200]}")

        return [WeightTensor(each.name, each.dtype, tuple(each.shape), bytes_of(each)) for each in staged.tensors]

    def finish(self, staging_id: str, *, keep_area: bool) -> None:
        staging = self._open.pop(staging_id)
        self._inbox.take(staging_id)
        client = self._clients.get(staging.attachment_id)
        if keep_area and client and not client.staging_area:
            client.staging_area = staging.area
        elif staging.area:
            staging.area.close()

    def release_idle_memory(self) -> None:
        """Gives back the pages that were kept for later updates."""
        for client in self._clients.values():
            if client.staging_area:
                client.staging_area.release_pages()
        self._inbox.pool.release_free_pages()
