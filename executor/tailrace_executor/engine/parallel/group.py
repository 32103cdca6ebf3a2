"""What the ranks of one model say to each other: sums, steps, and a pulse by which each learns of another's end."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tailrace_executor.engine.routes.kv_cache import Packed, Span
from tailrace_executor.network import gloo_group
from tailrace_rpc.errors import EngineDeadError, describe

MEET_SECONDS = 600.0
# Only the pulse has a deadline. A rank may wait for work, or for another's download, however long that takes.
_FOREVER = timedelta(days=3650)
_PULSE_SECONDS = 0.5
_LEAST_SILENCE = 15.0
_STEP_TAG, _PULSE_TAG = 0, 1


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # Among the ranks on this host.
    local_size: int = 1


class Group:
    """Every rank makes the same calls of `sum` and `gather`, in the same order, on its main thread."""

    def __init__(self, store: dist.Store, place: Place, host: str, patience: float) -> None:
        self.place = place
        self.ending: Future[str | None] = Future()  # Becomes what went wrong, or None when rank 0 has said goodbye.
        self.explain: Callable[[int], str | None] = lambda rank: None  # What else is known of a lost rank.
        self._store = store
        self._gloo = gloo_group(dist.PrefixStore("gloo", store), place.rank, place.size, host, MEET_SECONDS)
        self._gloo._set_default_timeout(_FOREVER)
        self._nccl: Any = None
        self._patience = timedelta(seconds=max(patience, _LEAST_SILENCE))
        self._leaving = threading.Event()
        self._pulse = threading.Thread(target=self._beat, name="tailrace-pulse", daemon=True)
        self._pulse.start()
        self.pids = self.gather(os.getpid())

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, over all ranks."""
        if tensor.is_cuda:
            if self._nccl is None:
                store, options = dist.PrefixStore("nccl", self._store), dist.ProcessGroupNCCL.Options()
                self._nccl = dist.ProcessGroupNCCL(store, self.place.rank, self.place.size, options)
            self._nccl.allreduce([tensor]).wait()
        elif tensor.numel():
            self._wait(lambda: self._gloo.allreduce([tensor]))
        return tensor

    def gather(self, number: int) -> list[int]:
        numbers = torch.zeros(self.place.size, dtype=torch.int64)
        numbers[self.place.rank] = number
        return self.sum(numbers).tolist()

    def send_step(self, packed: Packed) -> None:
        numbers = [len(packed.tokens), *packed.tokens, len(packed.rows), *packed.rows]
        for span in packed.spans:
            numbers += span.start, span.stop, len(span.blocks), *span.blocks
        for tensor in (torch.tensor([len(numbers)]), torch.tensor(numbers)):
            for rank in range(1, self.place.size):
                self._wait(self._gloo.send, [tensor], rank, _STEP_TAG)

    def receive_step(self) -> Packed:
        self._wait(self._gloo.recv, [length := torch.tensor([0])], 0, _STEP_TAG)
        self._wait(self._gloo.recv, [body := torch.empty(int(length), dtype=torch.int64)], 0, _STEP_TAG)
        numbers = iter(body.tolist())

        def counted() -> list[int]:
            return list(islice(numbers, next(numbers)))

        tokens, rows = counted(), counted()
        return Packed(tokens, [Span(start, next(numbers), counted()) for start in numbers], rows)

    def close(self) -> None:
        """On rank 0: tells the others to exit. Any thread may call it."""
        self._leaving.set()
        self._pulse.join(2 * _PULSE_SECONDS)

    def _wait(self, start: Callable[..., Any], *arguments: Any) -> None:
        try:
            start(*arguments).wait(_FOREVER)
        except RuntimeError as error:
            self._pulse.join(3 * _PULSE_SECONDS)  # It finds out which rank it was.
            cause = self.ending.result() if self.ending.done() else None
            raise EngineDeadError(cause or f"the ranks lost each other ({describe(error)})") from None

    def _beat(self) -> None:
        """Rank 0 asks each of the others in turn, and they answer."""
        leads, goodbye, other = self.place.rank == 0, torch.tensor([False]), 0
        turns = (self._gloo.send, self._gloo.recv)[:: 1 if leads else -1]
        try:
            while not goodbye:
                goodbye[0] = leads and self._leaving.wait(_PULSE_SECONDS)
                for other in range(1, self.place.size) if leads else [0]:
                    for turn in turns:
                        turn([goodbye], other, _PULSE_TAG).wait(self._patience)
        except RuntimeError as error:
            silent = f"has been silent for {self._patience.total_seconds():g} s" if "Timed out" in str(error) else ""
            self.ending.set_result(f"rank {other} {silent or self.explain(other) or 'is gone'}")
        else:
            self.ending.set_result(None)
