"""The `torch` back end: point-to-point messages on a private gloo group of two."""

from datetime import timedelta

import numpy as np
import torch
from torch.distributed import Store

from tailrace_executor.network import gloo_group
from tailrace_executor.transfer.link import Backend, Exchange, Greeting, pieces
from tailrace_executor.transfer.memory_pool import Bytes


class _GreetingStore(Store):
    """gloo's rendezvous store, carried by the Meet call. A TCPStore would open a port that anyone could use.

    gloo sets its own address before it gets its peer's, so one exchange, at the first unknown key, is enough.
    """

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self._entries: Greeting = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._entries[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        if key not in self._entries:
            self._entries |= self._exchange(dict(self._entries))
        return self._entries[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass


class GlooLink:
    def __init__(self, backend: Backend, exchange: Exchange, dialing: bool) -> None:
        self._store = _GreetingStore(exchange)  # The group does not keep the store's Python object alive.
        self._group = gloo_group(self._store, int(dialing), 2, backend.host, backend.timeout)
        self._peer_rank = int(not dialing)
        self._timeout = timedelta(seconds=backend.timeout)

    def move(self, data: Bytes, address: int, *, put: bool) -> None:
        self._transfer(data, sending=put)

    def serve(self, data: Bytes, *, put: bool) -> None:
        self._transfer(data, sending=not put)

    def send_receipt(self) -> None:
        self._transfer(np.zeros(1, np.uint8), sending=True)

    def await_receipt(self) -> None:
        self._transfer(np.zeros(1, np.uint8), sending=False)

    def close(self) -> None:
        del self._group

    def _transfer(self, data: Bytes, *, sending: bool) -> None:
        start = self._group.send if sending else self._group.recv
        works = [start([torch.from_numpy(piece)], self._peer_rank, 0) for _, piece in pieces(data)]
        for work in works:
            work.wait(self._timeout)
