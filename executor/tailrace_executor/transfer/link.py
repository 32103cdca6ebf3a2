"""What a back end provides: a link between a dialer and an answerer. One thread makes, uses and closes it.

Any error leaves a link unusable.
"""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tailrace_executor.imports import import_object
from tailrace_executor.network import interface_of
from tailrace_executor.transfer.memory_pool import Bytes, MemoryPool

Greeting = dict[str, bytes]
Exchange = Callable[[Greeting], Greeting]  # Gives ours to the other side, and returns theirs.

IDLE_SECONDS = 60.0
_PIECE_BYTES = 16 << 20  # Each piece has the whole timeout, so a large tensor needs no longer one.
_BACKENDS = {"torch": "gloo:GlooLink", "ucx": "ucx:UcxLink"}


class Link(Protocol):
    def move(self, data: Bytes, address: int, *, put: bool) -> None:
        """The dialer's part. `data` is any memory, and `address` is where the answerer has its own."""

    def serve(self, data: Bytes, *, put: bool) -> None:
        """The answerer's part. `data` is in its pool."""

    def send_receipt(self) -> None:
        """From the answerer: what was put can be read now."""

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
        """Imports the library, which takes seconds."""
        reference = f"{__package__}.{_BACKENDS[self.name]}"
        make: Callable[[Backend, Exchange, bool], Link] = import_object("the transfer back end", reference)
        return make

    def open(self, exchange: Exchange, *, dialing: bool) -> Link:
        return self.prepare()(self, exchange, dialing)


def pieces(data: Bytes) -> Iterator[tuple[int, Bytes]]:
    return ((start, data[start : start + _PIECE_BYTES]) for start in range(0, len(data), _PIECE_BYTES))
