"""Lets the `n` outputs of a request compute their prompt once.

The first of them to start is the *leader*, and the others wait in the queue. Once the leader has computed the prompt, a
fork of its table is kept, and each of the others starts from that. One that arrives too late uses the prefix cache.
"""

from dataclasses import dataclass, field
from typing import Any

from tailrace_executor.engine.scheduling.block_pool import BlockPool, BlockTable
from tailrace_executor.engine.scheduling.sequence import Sequence


@dataclass(eq=False)
class SharedPrompt:
    unstarted: set[Sequence] = field(default_factory=set)  # The outputs that can still use it.
    leader: Sequence | None = None  # Set while the prompt is being computed.
    table: BlockTable | None = None  # Set once it is computed.
    cached_tokens: int = 0
    # The engine keeps tensors in these two.
    last_logits: Any = None
    logprobs: list[Any] = field(default_factory=list)


class SharedPrompts:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._by_group: dict[int | None, SharedPrompt] = {}  # Only those that some output can still use.

    def __bool__(self) -> bool:
        return bool(self._by_group)

    def add(self, sequence: Sequence) -> None:
        if (group := sequence.request.group) is not None:
            self._by_group.setdefault(group, SharedPrompt()).unstarted.add(sequence)

    def offered_to(self, sequence: Sequence) -> SharedPrompt | None:
        """The prompt that a waiting sequence can start from, or should wait for if it has no table yet."""
        shared = self._by_group.get(sequence.request.group)
        if not (shared and sequence in shared.unstarted) or sequence.has_prompt_regions:
            return None
        table = shared.leader.table if shared.leader else shared.table
        # The adapter's files may have been rewritten since the leader started.
        return shared if table and table.adapter == sequence.table.adapter else None

    def led_by(self, sequence: Sequence) -> SharedPrompt | None:
        shared = self._by_group.get(sequence.request.group)
        return shared if shared and shared.leader is sequence else None

    def start(self, sequence: Sequence) -> None:
        """For a sequence that leaves the queue for the first time."""
        if shared := self._by_group.get(sequence.request.group):
            if not (shared.leader or shared.table):
                shared.leader, shared.cached_tokens = sequence, sequence.computed
            self._withdraw(sequence, shared)

    def keep(self, leader: Sequence) -> None:
        """For a leader that has just computed the prompt."""
        shared = self._by_group[leader.request.group]
        shared.table, shared.leader = self._pool.fork(leader.table, leader.prompt_length), None

    def remove(self, sequence: Sequence) -> None:
        if self.led_by(sequence):
            self._start_over(sequence.request.group)
        elif shared := self._by_group.get(sequence.request.group):
            self._withdraw(sequence, shared)

    def release_blocks(self) -> bool:
        """Gives up every computed prompt, for when blocks have run out. Returns whether there was any."""
        groups = [group for group, shared in self._by_group.items() if shared.table]
        for group in groups:
            self._start_over(group)
        return bool(groups)

    def start_over(self) -> None:
        """Gives up every prompt, whether it is computed or on the way."""
        for group in list(self._by_group):
            self._start_over(group)

    def _withdraw(self, sequence: Sequence, shared: SharedPrompt) -> None:
        shared.unstarted.discard(sequence)
        if not shared.unstarted:
            self._drop(sequence.request.group)

    def _start_over(self, group: int | None) -> None:
        self._by_group[group] = SharedPrompt(self._drop(group).unstarted)

    def _drop(self, group: int | None) -> SharedPrompt:
        shared = self._by_group.pop(group)
        if shared.table:
            self._pool.release(shared.table)
        return shared
