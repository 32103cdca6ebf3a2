"""The baseline of `tailrace bench transfer`: gloo and NIXL called directly, without Tailrace's `DataPlane`.

One child process is the peer for both sides of the comparison. It serves a `DataPlane` and a `BareConnection`.
"""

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
    """`size` bytes of known content, so that the receiver can check what arrived."""
    return torch.arange(size // 4, dtype=torch.int32).view(torch.uint8)


class BareConnection:
    """One end of a connection on which rank 1 fetches the start of rank 0's `memory`, in a single transfer.

    gloo always carries the handshake. The data goes by gloo too, or by NIXL if `backend` is "ucx".
    """

    def __init__(self, backend: str, folder: Path, rank: int, memory: Tensor) -> None:
        self._memory = memory
        store = torch.distributed.FileStore(str(folder / f"store-{backend}"), -1)
        self._group = gloo_group(store, rank, 2, "127.0.0.1", 600)
        self._agent: Any = None
        if backend == "ucx":
            from tailrace_executor.transfer.ucx import new_agent

            agent = new_agent("127.0.0.1")
            self._agent = agent
            agent.register_memory(memory)
            store.set(f"agent{rank}", agent.get_agent_metadata())
            store.set(f"address{rank}", str(memory.data_ptr()))
            self._remote_agent = agent.add_remote_agent(store.get(f"agent{1 - rank}"))
            self._remote_address = int(store.get(f"address{1 - rank}"))

    def fetch(self, size: int) -> float:
        """On rank 1: fetches `size` bytes and returns the seconds taken, after a handshake that wakes rank 0."""
        self._group.send([torch.tensor([size])], 0, 0).wait()
        self._group.recv([torch.tensor([0])], 0, 0).wait()
        agent = self._agent
        began = time.perf_counter()
        if agent is None:
            self._group.recv([self._memory[:size]], 0, 0).wait()
            return time.perf_counter() - began
        local = agent.get_xfer_descs([(self._memory.data_ptr(), size, 0)], "DRAM")
        remote = agent.get_xfer_descs([(self._remote_address, size, 0)], "DRAM")
        handle = agent.initialize_xfer("READ", local, remote, self._remote_agent, b"done")
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        seconds = time.perf_counter() - began
        handle.release()
        return seconds

    def serve_fetch(self) -> None:
        """On rank 0: serves one `fetch`."""
        size = torch.tensor([0])
        self._group.recv([size], 1, 0).wait()
        self._group.send([size], 1, 0).wait()
        if self._agent is None:
            self._group.send([self._memory[: int(size)]], 1, 0).wait()
        else:
            while not self._agent.get_new_notifs():  # Rank 1 reads the memory itself, and notifies when it is done.
                pass


@contextlib.contextmanager
def start_peer(backend: str, key_file: Path, sizes: list[int]) -> Iterator[str]:
    """Starts the peer, and yields the address of its `DataPlane`, which holds `pattern(size)` under `str(size)`.

    The peer then waits for the caller to make a `BareConnection` of rank 1, in the key file's folder.
    """
    child = Child(__name__)
    try:
        child.tell(json.dumps([backend, str(key_file), sizes]).encode())
        address = child.answer(120)
        if not address:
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
    bare = BareConnection(backend, Path(key_file).parent, 0, pattern(max(sizes)))
    while True:
        bare.serve_fetch()


if __name__ == "__main__":
    _serve()
