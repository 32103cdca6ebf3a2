"""Continuous batching: which tokens of which sequences run in the next step.

Sequences start in order of arrival and are preempted newest first. Each fits the pool by itself,
so the oldest always gets on. A preempted sequence gives up its blocks and is computed again later.
Blocks that are `kept` or `receiving` cannot be preempted, so all else may have to wait for their transfer.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from tailrace_executor.engine.api import SequenceRequest, SequenceState
from tailrace_executor.engine.scheduling.block_pool import BlockPool, BlockTable

_MAX_WAITING_STATES = 1024
_MAX_PASSED = 1024  # Sequences that wait for their adapters. It bounds what a long queue costs a step.


class Sequence:
    def __init__(self, request: SequenceRequest) -> None:
        self.request = request
        self.prompt_length = len(request.prompt)
        self.tokens = request.prompt  # Copied when it starts, so a queued one costs little.
        self.table = BlockTable(request.cache_salt)
        self.computed = 0  # Tokens whose keys and values are in its blocks.
        self.cached_tokens: int | None = None  # None until it first runs.
        # The first position whose logits are still wanted. Nothing from there on may come from the cache.
        scores_prompt = request.context_logits is not None or request.prompt_logprobs is not None
        self.next_row = request.prompt_logits_start if scores_prompt else self.prompt_length - 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


class Readiness(Enum):
    """Whether a waiting sequence has its adapter."""

    READY = auto()
    NOT_YET = auto()  # Later sequences may pass it.
    NO_ROOM = auto()  # None may, or it could wait for ever.


class Chunk(NamedTuple):
    """Positions `start` up to `stop` of a sequence. Logits are wanted for the last `rows` of them."""

    sequence: Sequence
    start: int
    stop: int
    rows: int

    @property
    def samples(self) -> bool:
        return self.stop == len(self.sequence.tokens)

    @property
    def is_decode(self) -> bool:
        return self.start >= self.sequence.prompt_length and self.start == len(self.sequence.tokens) - 1


@dataclass
class Batch:
    token_budget: int
    row_budget: int
    chunks: list[Chunk] = field(default_factory=list)
    started: list[int] = field(default_factory=list)
    preempted: int = 0
    wanted: dict[int, int] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        max_batch_size: int,
        max_num_tokens: int,
        max_prompt_rows: int,
        chunked: bool = True,
        prepare: Callable[[Sequence], Readiness] = lambda sequence: Readiness.READY,
    ) -> None:
        """`max_prompt_rows` bounds the prompt logits of a step, which take far more memory than tokens."""
        self.pool = pool
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # Oldest first.
        self.receiving: dict[int, Sequence] = {}  # They have blocks, which another worker is to fill.
        self.kept: dict[int, Sequence] = {}  # Finished, with blocks that another worker is to pull.
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens
        self._max_prompt_rows = max_prompt_rows
        self._chunked = chunked
        self._prepare = prepare

    def add(self, request: SequenceRequest) -> None:
        self.waiting[request.id] = Sequence(request)

    def remove(self, sequence_id: int) -> None:
        if self.waiting.pop(sequence_id, None) is None:
            holder = next(each for each in (self.running, self.receiving, self.kept) if sequence_id in each)
            self.pool.release(holder.pop(sequence_id).table)

    def keep(self, sequence_id: int) -> None:
        self.kept[sequence_id] = self.running.pop(sequence_id)

    def receive(self, sequence_id: int) -> Chunk:
        """Its blocks are filled. The chunk stands for their computing."""
        sequence = self.running[sequence_id] = self.receiving.pop(sequence_id)
        return Chunk(sequence, sequence.computed, sequence.prompt_length, 1)

    def schedule(self) -> Batch:
        batch = Batch(self._max_num_tokens, self._max_prompt_rows)
        for sequence in list(self.running.values()):
            if batch.token_budget and self._make_room(sequence, batch):
                self._run(sequence, batch)
        if self.waiting and not batch.preempted:
            self._start_waiting(batch)
        return batch

    def commit(self, chunk: Chunk) -> None:
        """Notes that a chunk was computed. Its sampled token, if any, is appended afterwards."""
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        sequence.next_row = max(sequence.next_row, chunk.stop)
        self.pool.publish(sequence.table, sequence.tokens, chunk.stop)

    def states(self, batch: Batch) -> list[SequenceState]:
        """The sequences after `batch` has run, those that it ended included."""
        ran = {chunk.sequence.request.id: chunk.sequence for chunk in batch.chunks}
        states = []
        queued = dict(islice(self.waiting.items(), _MAX_WAITING_STATES))
        for number, sequence in (ran | self.running | self.receiving | queued).items():
            if number in self.waiting:
                stage = "QUEUED"
            elif number in self.running or number in self.receiving:
                stage = "GENERATION_IN_PROGRESS" if sequence.generated else "CONTEXT_IN_PROGRESS"
            else:
                stage = "GENERATION_COMPLETE"
            position = min(sequence.computed, sequence.prompt_length)
            paused = stage == "QUEUED" and sequence.cached_tokens is not None
            states.append(SequenceState(number, stage, position, sequence.generated, number in ran, paused))
        return states

    def _make_room(self, sequence: Sequence, batch: Batch) -> bool:
        while sequence.request.id in self.running:
            if self.pool.grow(sequence.table, len(sequence.tokens)):
                return True
            number, newest = self.running.popitem()
            self.pool.release(newest.table)
            newest.computed = 0
            self.waiting[number] = newest
            self.waiting.move_to_end(number, last=False)
            batch.preempted += 1
        return False

    def _start_waiting(self, batch: Batch) -> None:
        # A sequence whose next block another is computing lets that one go first, and then hits.
        under_way = {self._next_digest(chunk.sequence) for chunk in batch.chunks if not chunk.is_decode}
        room = self._max_batch_size - len(self.running) - len(self.receiving)
        admitted = []
        for sequence in islice(self.waiting.values(), room + _MAX_PASSED):
            if not (room and batch.token_budget) or (readiness := self._prepare(sequence)) is Readiness.NO_ROOM:
                break
            if readiness is Readiness.NOT_YET:
                continue
            room -= 1
            length = len(sequence.tokens)
            hits, missed = self.pool.match(sequence.table, sequence.tokens, sequence.next_row)
            if missed is not None and missed in under_way:
                continue
            cached = len(hits) * self.pool.tokens_per_block
            if not self._chunked and batch.chunks and length - cached > batch.token_budget:
                break
            if not self.pool.admit(sequence.table, hits, length):
                break
            sequence.computed = cached
            admitted.append(number := sequence.request.id)
            if is_new := sequence.cached_tokens is None:
                sequence.cached_tokens = cached
                sequence.tokens = list(sequence.tokens)
                batch.started.append(number)
            if is_new and sequence.request.first_token is not None:
                self.receiving[number] = sequence
                batch.wanted[number] = cached
            else:
                self.running[number] = sequence
                self._run(sequence, batch)
                under_way.add(missed)
        for number in admitted:
            del self.waiting[number]

    def _next_digest(self, sequence: Sequence) -> bytes | None:
        digests, index = sequence.table.digests, sequence.computed // self.pool.tokens_per_block
        return digests[index] if index < len(digests) else None

    def _run(self, sequence: Sequence, batch: Batch) -> None:
        start, length = sequence.computed, len(sequence.tokens)
        stop = min(length, start + batch.token_budget)
        if sequence.next_row < length - 1:
            stop = min(stop, sequence.next_row + batch.row_budget)
            batch.row_budget -= max(stop - sequence.next_row, 0)
        if stop > start:
            batch.token_budget -= stop - start
            batch.chunks.append(Chunk(sequence, start, stop, max(stop - sequence.next_row, 0)))
