"""Takes tensors that a peer puts, in groups that this process has opened for it."""

from tailrace_executor.transfer.memory_pool import Bytes, MemoryPool
from tailrace_executor.transfer.service import TensorStore
from tailrace_rpc.v1.transfer_pb2 import MoveRequest


class Inbox:
    """A `TensorStore` for puts with the id "GROUP/NAME", while that group is open. All else goes to `others`."""

    def __init__(self, pool: MemoryPool, others: TensorStore) -> None:
        self.pool = pool
        self._others = others
        self._groups: dict[str, dict[str, Bytes]] = {}

    def open(self, group: str) -> None:
        self._groups[group] = {}

    def take(self, group: str) -> dict[str, Bytes]:
        """Closes the group, and returns the tensors that have arrived whole, by name. No peer can change them now."""
        return self._groups.pop(group, {}).copy()

    async def memory_for(self, request: MoveRequest) -> Bytes:
        if request.put and request.id.partition("/")[0] in self._groups:
            return self.pool.allocate(request.size)
        return await self._others.memory_for(request)

    def finish_put(self, request: MoveRequest, data: Bytes) -> None:
        group, _, name = request.id.partition("/")
        self._groups.get(group, {})[name] = data

    async def release(self, name: str) -> None:
        await self._others.release(name)
