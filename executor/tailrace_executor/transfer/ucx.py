"""The `ucx` back end, through NIXL: the dialer reads and writes the answerer's memory pool directly.

Each link has a NIXL agent of its own, so one peer's failure cannot affect another's link. NIXL's progress thread
is turned off, because it spins while idle. Instead both sides poll, and only while a tensor moves.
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

_BUSY_SECONDS = 0.1  # A piece that takes longer is waiting for the network, so sleep between polls from then on.
_POLLS_IN_A_ROW = 8
_sched_yield = ctypes.CDLL(None).sched_yield  # Unlike `os.sched_yield`, this releases the GIL.

if "UCX_NET_DEVICES" not in os.environ:
    # Without that variable no RDMA device is used, so leave out the RDMA modules. NIXL's copy of their libraries
    # crashes at exit if torch has loaded the system's copy.
    os.environ.setdefault("UCX_MODULES", "^ib,rdmacm")
if "NIXL_LOG_LEVEL" not in os.environ:
    logging.getLogger("nixl").setLevel(logging.WARNING)  # It logs each agent, on standard output.


def new_agent(host: str) -> Any:
    agent = nixl_agent(secrets.token_hex(8), nixl_agent_config(enable_prog_thread=False, backends=[]))
    one_interface = {"engine_config": f"NET_DEVICES={interface_of(host)}"}  # By default, UCX listens on all of them.
    agent.create_backend("UCX", {} if "UCX_NET_DEVICES" in os.environ else one_interface)
    return agent


class UcxLink:
    def __init__(self, backend: Backend, exchange: Exchange, dialing: bool) -> None:
        self._timeout = backend.timeout
        self._agent = new_agent(backend.host)
        self._notifications = 0  # Received, and not yet waited for.
        self._pool = backend.pool
        if not dialing:
            self._register(self._pool.as_array())
        their_greeting = exchange({"nixl": self._agent.get_agent_metadata()})
        self._remote_agent = self._agent.add_remote_agent(their_greeting["nixl"])

    def move(self, data: Bytes, address: int, *, put: bool) -> None:
        if not len(data):
            return
        agent = self._agent
        registered = self._register(data)  # Only locally: the answerer never addresses this memory.
        operation = "WRITE" if put else "READ"
        try:
            for offset, piece in pieces(data):
                local = agent.get_xfer_descs([(piece.ctypes.data, len(piece), 0)], "DRAM")
                remote = agent.get_xfer_descs([(address + offset, len(piece), 0)], "DRAM")
                self._run_transfer(agent.initialize_xfer(operation, local, remote, self._remote_agent, b"piece"))
        finally:
            agent.deregister_memory(registered)

    def serve(self, data: Bytes, *, put: bool) -> None:
        try:
            for _ in pieces(data):  # The dialer moves the bytes, and notifies us after each piece.
                self._poll(self._take_notification)
        except Exception:
            if put:  # On one host, the dialer can still write to this buffer after our agent is gone.
                self._pool.quarantined.append(data)
            raise

    def send_receipt(self) -> None:
        self._agent.send_notif(self._remote_agent, b"receipt")

    def await_receipt(self) -> None:
        self._poll(self._take_notification)

    def close(self) -> None:
        del self._agent

    def _register(self, data: Bytes) -> Any:
        return self._agent.register_memory([(data.ctypes.data, len(data), 0, "")], "DRAM")

    def _run_transfer(self, handle: Any) -> None:
        def is_done(state: str) -> bool:
            if state == "ERR":
                raise ConnectionError("UCX reports an error")
            return state == "DONE"

        try:
            if not is_done(self._agent.transfer(handle)):
                self._poll(lambda: is_done(self._agent.check_xfer_state(handle)))
        finally:
            handle.release()

    def _take_notification(self) -> bool:
        self._notifications += sum(map(len, self._agent.get_new_notifs().values()))
        if self._notifications == 0:
            return False
        self._notifications -= 1
        return True

    def _poll(self, is_done: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not any(is_done() for _ in range(_POLLS_IN_A_ROW)):
            if (waited := time.monotonic() - began) > self._timeout:
                raise TimeoutError(f"nothing arrived for {self._timeout:g} s")
            if waited > _BUSY_SECONDS:
                time.sleep(0.0002)
            else:
                _sched_yield()
