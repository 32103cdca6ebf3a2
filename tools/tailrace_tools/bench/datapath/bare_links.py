"""gloo and NIXL with nothing of ours on top, and a `DataPlane` beside them, all served by one child process."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.network import gloo_group
from tailrace_executor.transfer import DataPlane
from tailrace_rpc.errors import TailraceError
from tailrace_rpc.host.process import Child, Parent


def pattern(size: int) -> Tensor:
    return torch.arange(size // 4, dtype=torch.int32).view(torch.uint8)


class Bare:
    """One side of a connection that moves the first bytes of `memory` from rank 0 to rank 1, in one message."""

    def __init__(self, backend: str, folder: Path, rank: int, memory: Tensor) -> None:
        self._memory = memory
        store = torch.distributed.FileStore(str(folder / f"store-{backend}"), -1)
        self._group = gloo_group(store, rank, 2, "127.0.0.1", 600)
        self._agent: Any = None
        if backend == "ucx":
            from tailrace_executor.transfer.ucx import new_agent

            self._agent = agent = new_agent("127.0.0.1")
            agent.register_memory(memory)
            store.set(f"agent{rank}", agent.get_agent_metadata())
            store.set(f"address{rank}", str(memory.data_ptr()))
            self._other = agent.add_remote_agent(store.get(f"agent{1 - rank}"))
            self._address = int(store.get(f"address{1 - rank}"))

    def fetch(self, size: int) -> float:
        """Seconds. The clock starts once the other side is awake and ready."""
        self._group.send([torch.tensor([size])], 0, 0).wait()
        self._group.recv([torch.tensor([0])], 0, 0).wait()
        began, agent = time.perf_counter(), self._agent
        if agent is None:
            self._group.recv([self._memory[:size]], 0, 0).wait()
            return time.perf_counter() - began
        places = (self._memory.data_ptr(), self._address)
        here, there = (agent.get_xfer_descs([(place, size, 0)], "DRAM") for place in places)
        state = agent.transfer(handle := agent.initialize_xfer("READ", here, there, self._other, b"done"))
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        seconds = time.perf_counter() - began
        handle.release()
        return seconds

    def answer(self) -> None:
        self._group.recv([size := torch.tensor([0])], 1, 0).wait()
        self._group.send([size], 1, 0).wait()
        if self._agent is None:
            self._group.send([self._memory[: int(size)]], 1, 0).wait()
        while self._agent and not self._agent.get_new_notifs():
            pass


@contextlib.contextmanager
def start_peer(backend: str, key_file: Path, sizes: list[int]) -> Iterator[str]:
    """Yields the address of a plane that holds `pattern(size)` under each size. A `Bare` of rank 1 must follow."""
    child = Child(__name__)
    try:
        child.tell(json.dumps([backend, str(key_file), sizes]).encode())
        if not (address := child.answer(120)):
            raise TailraceError(f"the peer for {backend} did not start")
        yield address.decode()
    finally:
        child.stop(0)


def _serve() -> None:
    parent = Parent()
    backend, key_file, sizes = json.loads(parent.message)
    plane = DataPlane(backend, key_file=key_file)
    for size in sizes:
        plane.put(str(size), pattern(size))
    parent.answer(plane.address.encode())
    bare = Bare(backend, Path(key_file).parent, 0, pattern(max(sizes)))
    while True:
        bare.answer()


if __name__ == "__main__":
    _serve()
