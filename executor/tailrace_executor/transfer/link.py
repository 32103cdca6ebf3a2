"""The interface of a transfer back end: a link between two peers.

The dialer is the peer that opens the link and starts every transfer, whichever way the bytes go. The answerer runs
the Transfer service. On each side, one thread creates, uses and closes a link. Any error leaves a link unusable.
"""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tailrace_executor.imports import import_object
from tailrace_executor.network import interface_of
from tailrace_executor.transfer.memory_pool import Bytes, MemoryPool

Greeting = dict[str, bytes]  # What a back end needs to connect to a peer: its addresses, in its own format.
Exchange = Callable[[Greeting], Greeting]  # Sends our greeting to the peer, and returns the peer's.

IDLE_SECONDS = 60.0  # The answerer closes a link that is unused for this long.
_PIECE_BYTES = 16 << 20  # The timeout applies to each piece, so it need not grow with the tensor.
_BACKENDS = {"torch": "gloo:GlooLink", "ucx": "ucx:UcxLink"}


class Link(Protocol):
    def move(self, data: Bytes, address: int, *, put: bool) -> None:
        """On the dialer: sends `data` (any memory) if `put`, or else fills it. `address` is the answerer's buffer."""

    def serve(self, data: Bytes, *, put: bool) -> None:
        """On the answerer: the other half of `move`. `data` must be in the memory pool."""

    def send_receipt(self) -> None:
        """On the answerer: tells the dialer that the tensor that it put is stored, and can be read."""

    def await_receipt(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Backend:
    """One process's settings for all its links."""

    name: str
    host: str
    timeout: float
    pool: MemoryPool

    def check(self) -> None:
        """Raises ValueError for settings with which no link could open."""
        if self.name not in _BACKENDS:
            raise ValueError(f"the transfer back end must be {' or '.join(_BACKENDS)}, not {self.name!r}")
        if self.name == "ucx" and not importlib.util.find_spec("nixl_cu13"):
            raise ValueError("the ucx back end needs NIXL: pip install 'tailrace[ucx]'")
        if self.host != "127.0.0.1":
            interface_of(self.host)

    def prepare(self) -> Callable[["Backend", Exchange, bool], Link]:
        """Imports the back end, which takes seconds the first time, and returns its link class."""
        reference = f"{__package__}.{_BACKENDS[self.name]}"
        make: Callable[[Backend, Exchange, bool], Link] = import_object("the transfer back end", reference)
        return make

    def open(self, exchange: Exchange, *, dialing: bool) -> Link:
        return self.prepare()(self, exchange, dialing)


def pieces(data: Bytes) -> Iterator[tuple[int, Bytes]]:
    """Splits `data` into views, each with its offset."""
    return ((start, data[start : start + _PIECE_BYTES]) for start in range(0, len(data), _PIECE_BYTES))
