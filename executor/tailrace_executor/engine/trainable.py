"""Updates a loaded model's weights, and puts its memory to sleep, on every rank alike."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

import torch
from grpc import StatusCode
from torch import Tensor

from tailrace_executor.engine.api import SleepPart, WeightTensor
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.experts import state_by_expert
from tailrace_executor.engine.parallel.group import Command, Group
from tailrace_executor.engine.runner import Runner
from tailrace_executor.engine.weights.folders import read_folder
from tailrace_executor.engine.weights.incoming import DTYPES, NewWeight, UpdateCheck, as_tensors
from tailrace_executor.engine.weights.sleep import Sleeper
from tailrace_executor.memory import release_free_memory
from tailrace_rpc.errors import RequestError, describe

_PARTS = list(SleepPart)


class ModelState:
    """Rank 0 calls the methods, which send a command to the other ranks. Those pass it to `obey`."""

    def __init__(
        self, checkpoint: Checkpoint, runners: Sequence[Runner], group: Group | None, progress: Callable[[], None]
    ) -> None:
        """`runners` has the model's, and then that of any draft model, which only sleeps."""
        self._checkpoint = checkpoint
        self._runners = runners
        self._group = group
        self._progress = progress
        self._slots = runners[0].slots
        self._check = UpdateCheck(checkpoint.meta_model, self._slots, runners[0].unused_tensors)
        self._digests: dict[str, bytes] = {}  # Of each weight that has been updated.
        self._asleep: dict[SleepPart, Sleeper] = {}

    @property
    def fingerprint(self) -> str:
        """Two workers that were given the same weights agree on it, in however many updates those came."""
        updates = repr(sorted(self._digests.items())).encode()
        return hashlib.sha256(self._runners[0].fingerprint.encode() + updates).hexdigest()[:32]

    def check(self, source: Sequence[WeightTensor] | str) -> dict[str, NewWeight]:
        if method := self._checkpoint.quantization:
            raise RequestError(
                f"the weights of a {method} checkpoint cannot be updated; load the model that it was made from, "
                "with quantization='int8' or 'int4' if need be",
                StatusCode.FAILED_PRECONDITION,
            )
        named = read_folder(source, self._progress) if isinstance(source, str) else as_tensors(source)
        return self._check.check(named, self._progress)

    def update(self, weights: Mapping[str, NewWeight]) -> None:
        """The weights must be awake."""
        for name, (values, digest) in weights.items():
            if self._group:
                self._tell(Command.WRITE, self._names.index(name), DTYPES.index(values.dtype))
                self._group.broadcast_tensor(values.contiguous())
            self._slots.write(name, values)
            self._digests[name] = digest
            self._progress()
        release_free_memory()

    def sleep(self, parts: Collection[SleepPart]) -> None:
        for part in sorted(set(parts) - self._asleep.keys(), key=lambda part: part != SleepPart.WEIGHTS):
            self._tell(Command.SLEEP, _PARTS.index(part))
            if problem := self._sleep(part):
                raise RequestError(f"cannot set the weights aside: {problem}", StatusCode.RESOURCE_EXHAUSTED)

    def wake_up(self, parts: Collection[SleepPart]) -> None:
        for part in sorted(self._asleep.keys() & set(parts)):
            self._tell(Command.WAKE_UP, _PARTS.index(part))
            if problem := self._wake_up(part):
                raise RequestError(f"cannot wake {part} up: {problem}", StatusCode.RESOURCE_EXHAUSTED)

    def obey(self, command: Command, arguments: list[int]) -> None:
        assert self._group
        if command == Command.WRITE:
            name, dtype = self._names[arguments[0]], DTYPES[arguments[1]]
            self._slots.write(name, self._group.receive_tensor(torch.empty(self._shapes[name], dtype=dtype)))
        else:
            (self._sleep if command == Command.SLEEP else self._wake_up)(_PARTS[arguments[0]])

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        """Only an update with several ranks needs them."""
        return {name: each.shape for name, each in state_by_expert(self._checkpoint.meta_model).items()}

    @cached_property
    def _names(self) -> list[str]:
        """A command gives a weight's name as its index here."""
        return list(self._shapes)

    def _sleep(self, part: SleepPart) -> str:
        sleeper = Sleeper((tensor for runner in self._runners for tensor in _tensors(runner, part)), self._progress)
        if problem := self._on_all_ranks(sleeper.save) if part == SleepPart.WEIGHTS else "":
            return problem
        sleeper.release()
        if self._group:  # The caller may use the memory as soon as rank 0 returns, so wait for every rank.
            self._group.all_gather(0)
        self._asleep[part] = sleeper
        return ""

    def _wake_up(self, part: SleepPart) -> str:
        if problem := self._on_all_ranks(self._asleep[part].reserve):
            return problem
        self._asleep.pop(part).restore()
        if not self._asleep:
            for runner in self._runners:
                runner.recapture()
        return ""

    def _on_all_ranks(self, attempt: Callable[[], None]) -> str:
        """Says why it failed on any rank, or returns an empty string."""
        problem = ""
        try:
            attempt()
        except (OSError, MemoryError, torch.OutOfMemoryError) as error:
            problem = describe(error)
        return self._group.first_problem(problem) if self._group else problem

    def _tell(self, command: Command, *arguments: int) -> None:
        if self._group:
            self._group.broadcast([command, *arguments])


def _tensors(runner: Runner, part: SleepPart) -> list[Tensor]:
    return list(runner.slots.tensors()) if part == SleepPart.WEIGHTS else runner.cache.tensors()
