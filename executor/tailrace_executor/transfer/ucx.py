"""The `ucx` back end, through NIXL: the dialer reads and writes the answerer's pool.

Each link has an agent of its own, so one peer's failure cannot touch another's. NIXL's progress thread spins
while idle, so there is none: both sides poll, and only while a tensor moves.
"""

import ctypes
import logging
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

from nixl_cu13._api import nixl_agent, nixl_agent_config

from tailrace_executor.network import interface_of
from tailrace_executor.transfer.link import Backend, Exchange, pieces
from tailrace_executor.transfer.memory_pool import Bytes

_BUSY_SECONDS = 0.1  # A piece that takes longer is waiting for the network, so polling pauses from then on.
_POLLS_IN_A_ROW = 8
_give_way = ctypes.CDLL(None).sched_yield  # Unlike the one in `os`, it lets go of the GIL too.

if "UCX_NET_DEVICES" not in os.environ:
    # No RDMA device is in use then. NIXL's copy of their libraries crashes at exit if torch has loaded the system's.
    os.environ.setdefault("UCX_MODULES", "^ib,rdmacm")
if "NIXL_LOG_LEVEL" not in os.environ:
    logging.getLogger("nixl").setLevel(logging.WARNING)  # It logs each agent, on standard output.


def new_agent(host: str) -> Any:
    agent = nixl_agent(secrets.token_hex(8), nixl_agent_config(enable_prog_thread=False, backends=[]))
    only = {"engine_config": f"NET_DEVICES={interface_of(host)}"}  # Left alone, UCX listens on every interface.
    agent.create_backend("UCX", {} if "UCX_NET_DEVICES" in os.environ else only)
    return agent


class UcxLink:
    def __init__(self, backend: Backend, exchange: Exchange, dialing: bool) -> None:
        self._timeout = backend.timeout
        self._agent = new_agent(backend.host)
        self._notices = 0  # Received, and not yet waited for.
        self._pool = backend.pool
        if not dialing:
            self._register(self._pool.whole())
        self._other = self._agent.add_remote_agent(exchange({"nixl": self._agent.get_agent_metadata()})["nixl"])

    def move(self, data: Bytes, address: int, *, put: bool) -> None:
        if not len(data):
            return
        agent, registered = self._agent, self._register(data)  # The other side need not know of this memory.
        try:
            for offset, piece in pieces(data):
                places = (piece.ctypes.data, address + offset)
                here, there = (agent.get_xfer_descs([(place, len(piece), 0)], "DRAM") for place in places)
                self._finish(agent.initialize_xfer("WRITE" if put else "READ", here, there, self._other, b"piece"))
        finally:
            agent.deregister_memory(registered)

    def serve(self, data: Bytes, *, put: bool) -> None:
        try:
            for _ in pieces(data):
                self._poll(self._take_notice)
        except Exception:
            if put:  # On one host, a late write needs no help from our agent.
                self._pool.retired.append(data)
            raise

    def send_receipt(self) -> None:
        self._agent.send_notif(self._other, b"receipt")

    def await_receipt(self) -> None:
        self._poll(self._take_notice)

    def close(self) -> None:
        del self._agent

    def _register(self, data: Bytes) -> Any:
        return self._agent.register_memory([(data.ctypes.data, len(data), 0, "")], "DRAM")

    def _finish(self, handle: Any) -> None:
        def is_done(state: str) -> bool:
            if state == "ERR":
                raise ConnectionError("UCX reports an error")
            return state == "DONE"

        try:
            if not is_done(self._agent.transfer(handle)):
                self._poll(lambda: is_done(self._agent.check_xfer_state(handle)))
        finally:
            handle.release()

    def _take_notice(self) -> bool:
        self._notices += sum(map(len, self._agent.get_new_notifs().values()))
        if found := self._notices > 0:
            self._notices -= 1
        return found

    def _poll(self, is_done: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not any(is_done() for _ in range(_POLLS_IN_A_ROW)):
            if (waited := time.monotonic() - began) > self._timeout:
                raise TimeoutError(f"nothing arrived for {self._timeout:g} s")
            if waited > _BUSY_SECONDS:
                time.sleep(0.0002)
            else:
                _give_way()
