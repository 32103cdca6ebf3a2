"""The messages between the ranks of one model: collectives, rank 0's broadcasts, and heartbeats."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tailrace_executor.network import gloo_group
from tailrace_rpc.errors import EngineDeadError, describe

RENDEZVOUS_SECONDS = 600.0
# Only heartbeats have a deadline. A rank may wait for work, or for another rank's download, however long that takes.
_FOREVER = timedelta(days=3650)
_HEARTBEAT_SECONDS = 0.5
_MIN_HEARTBEAT_TIMEOUT = 15.0
_BROADCAST_TAG, _HEARTBEAT_TAG = 0, 1


class Command(IntEnum):
    """The first number of each of rank 0's broadcasts."""

    STEP = 0
    WRITE = 1
    SLEEP = 2
    WAKE_UP = 3


class Place(NamedTuple):
    """Which rank a process is, and of how many."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # Among the ranks on this host.
    local_size: int = 1


class Group:
    """Every rank makes the same calls of `all_reduce` and `all_gather`, in the same order, on its main thread."""

    def __init__(self, store: dist.Store, place: Place, host: str, stall_timeout: float) -> None:
        self.place = place
        # Resolves to what went wrong, or to None once rank 0 has told the others to exit.
        self.ending: Future[str | None] = Future()
        # Says how a lost rank ended. Rank 0 sets it when the ranks are its own child processes.
        self.describe_exit: Callable[[int], str | None] = lambda rank: None
        self._store = store
        self._gloo = gloo_group(dist.PrefixStore("gloo", store), place.rank, place.size, host, RENDEZVOUS_SECONDS)
        self._gloo._set_default_timeout(_FOREVER)
        self._nccl: Any = None
        self._heartbeat_timeout = timedelta(seconds=max(stall_timeout, _MIN_HEARTBEAT_TIMEOUT))
        self._closing = threading.Event()
        self._heartbeats = threading.Thread(target=self._exchange_heartbeats, name="tailrace-ranks", daemon=True)
        self._heartbeats.start()
        self.pids = self.all_gather(os.getpid())

    def on_failure(self, callback: Callable[[str], None]) -> None:
        """Calls back, from any thread, with the cause if a rank is lost."""

        def check(ending: "Future[str | None]") -> None:
            if cause := ending.result():
                callback(cause)

        self.ending.add_done_callback(check)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over all ranks, in place."""
        if tensor.is_cuda:
            if self._nccl is None:
                store, options = dist.PrefixStore("nccl", self._store), dist.ProcessGroupNCCL.Options()
                self._nccl = dist.ProcessGroupNCCL(store, self.place.rank, self.place.size, options)
            self._nccl.allreduce([tensor]).wait()
        elif tensor.numel():
            self._complete(self._gloo.allreduce, [tensor])
        return tensor

    def all_gather(self, number: int) -> list[int]:
        """Every rank's number, in the order of the ranks."""
        numbers = torch.zeros(self.place.size, dtype=torch.int64)
        numbers[self.place.rank] = number
        return self.all_reduce(numbers).tolist()

    def first_problem(self, problem: str) -> str:
        """This rank's own problem, or else a mention of another's. It is empty only if every rank's is."""
        failed = self.all_gather(bool(problem))
        return problem or (f"rank {failed.index(1)} has found a fault" if any(failed) else "")

    def broadcast(self, numbers: list[int]) -> None:
        """On rank 0: sends the list's length, then the list, to each of the other ranks."""
        self.broadcast_tensor(torch.tensor([len(numbers)]))
        self.broadcast_tensor(torch.tensor(numbers))

    def receive_broadcast(self) -> list[int]:
        length = self.receive_tensor(torch.tensor([0]))
        return self.receive_tensor(torch.empty(int(length), dtype=torch.int64)).tolist()

    def broadcast_tensor(self, tensor: Tensor) -> None:
        for rank in range(1, self.place.size):
            self._complete(self._gloo.send, [tensor], rank, _BROADCAST_TAG)

    def receive_tensor(self, empty: Tensor) -> Tensor:
        self._complete(self._gloo.recv, [empty], 0, _BROADCAST_TAG)
        return empty

    def close(self) -> None:
        """On rank 0: tells the others to exit. Any thread may call it."""
        self._closing.set()
        self._heartbeats.join(2 * _HEARTBEAT_SECONDS)

    def _complete(self, operation: Callable[..., Any], *arguments: Any) -> None:
        """Starts a gloo operation and waits for it."""
        try:
            operation(*arguments).wait(_FOREVER)
        except RuntimeError as error:
            self._heartbeats.join(3 * _HEARTBEAT_SECONDS)  # The heartbeat thread finds out which rank was lost.
            cause = self.ending.result() if self.ending.done() else None
            raise EngineDeadError(cause or f"the ranks lost each other ({describe(error)})") from None

    def _exchange_heartbeats(self) -> None:
        """Rank 0 sends each other rank a flag that says whether to exit, and that rank sends it back."""
        is_leader, should_exit = self.place.rank == 0, torch.tensor([False])
        if is_leader:
            peers, operations = range(1, self.place.size), (self._gloo.send, self._gloo.recv)
        else:
            peers, operations = range(1), (self._gloo.recv, self._gloo.send)
        while not should_exit:
            should_exit[0] = is_leader and self._closing.wait(_HEARTBEAT_SECONDS)
            for peer in peers:
                try:
                    for operation in operations:
                        operation([should_exit], peer, _HEARTBEAT_TAG).wait(self._heartbeat_timeout)
                except RuntimeError as error:
                    self.ending.set_result(self._describe_loss(peer, error))
                    return
        self.ending.set_result(None)

    def _describe_loss(self, rank: int, error: RuntimeError) -> str:
        if "Timed out" in str(error):
            return f"rank {rank} has been silent for {self._heartbeat_timeout.total_seconds():g} s"
        return f"rank {rank} {self.describe_exit(rank) or 'is gone'}"
