"""Continuous batching: which tokens of which sequences run in the next step.

Sequences start in order of arrival. When blocks run out, the newest is preempted: it gives up its blocks and
is recomputed later. The worker accepts only sequences that fit the pool alone, so the oldest always advances.

In split prefill and decode, `kept` and `receiving` sequences hold blocks for a transfer. They cannot be
preempted, so other sequences may have to wait until that transfer ends.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from tailrace_executor.engine.api import SequenceRequest, SequenceState
from tailrace_executor.engine.scheduling.block_pool import BlockPool, BlockTable

_MAX_WAITING_STATES = 1024  # The most queued sequences that one step's stats list.
# The most queued sequences that a step skips while their adapters load. It bounds the cost of a long queue.
_MAX_SKIPPED = 1024


class Sequence:
    """The scheduler's state for one output of a request."""

    def __init__(self, request: SequenceRequest) -> None:
        self.request = request
        self.prompt_length = len(request.prompt)
        self.tokens = request.prompt  # Prompt and output. Copied when it starts, so queued ones share the list.
        self.table = BlockTable(request.cache_salt)
        self.computed = 0  # How many tokens have their keys and values in its blocks.
        self.cached_tokens: int | None = None  # Prompt tokens that hit the prefix cache. None until it starts.
        # The first position whose logits are still wanted. From there on, tokens must be computed even if cached.
        scores_prompt = request.context_logits is not None or request.prompt_logprobs is not None
        self.next_logit_position = request.prompt_logits_start if scores_prompt else self.prompt_length - 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


class Readiness(Enum):
    """Whether a waiting sequence has its adapter."""

    READY = auto()
    LOADING = auto()  # Later sequences may start before this one.
    FAILED = auto()  # The scheduler skips it, and the engine fails it in the same step.
    # `max_loras` other adapters are in use. No later sequence may start first, or this one could starve.
    NO_SLOT = auto()


class Chunk(NamedTuple):
    """Positions `start` up to `stop` of a sequence. Logits are wanted for the last `logit_count` of them."""

    sequence: Sequence
    start: int
    stop: int
    logit_count: int

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the end of its sequence, so that a token is sampled from its last logits."""
        return self.stop == len(self.sequence.tokens)

    @property
    def is_decode(self) -> bool:
        return self.start >= self.sequence.prompt_length and self.start == len(self.sequence.tokens) - 1


@dataclass
class Batch:
    """The scheduler's decisions for one step."""

    token_budget: int  # Tokens that the step may still take.
    row_budget: int  # Rows of prompt logits that it may still take.
    chunks: list[Chunk] = field(default_factory=list)
    started: list[int] = field(default_factory=list)  # As in `StepOutput`.
    preempted: int = 0
    wanted: dict[int, int] = field(default_factory=dict)  # As in `StepOutput`.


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
        self.receiving: dict[int, Sequence] = {}  # Given blocks, which wait for a context worker's keys and values.
        self.kept: dict[int, Sequence] = {}  # Finished, with blocks that a generation worker is yet to pull.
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
        """Retires a finished sequence, but leaves it its blocks until `remove`."""
        self.kept[sequence_id] = self.running.pop(sequence_id)

    def finish_receiving(self, sequence_id: int) -> Chunk:
        """For a sequence whose blocks have been imported. Commit the returned chunk as if it had run here."""
        sequence = self.running[sequence_id] = self.receiving.pop(sequence_id)
        return Chunk(sequence, sequence.computed, sequence.prompt_length, 1)

    def schedule(self) -> Batch:
        batch = Batch(self._max_num_tokens, self._max_prompt_rows)
        for sequence in list(self.running.values()):
            if batch.token_budget and self._make_room(sequence, batch):
                self._add_chunk(sequence, batch)
        if self.waiting and not batch.preempted:
            self._start_waiting(batch)
        return batch

    def commit(self, chunk: Chunk) -> None:
        """Notes that a chunk was computed. Its sampled token, if any, is appended afterwards."""
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        sequence.next_logit_position = max(sequence.next_logit_position, chunk.stop)
        self.pool.publish(sequence.table, sequence.tokens, chunk.stop)

    def states(self, batch: Batch) -> list[SequenceState]:
        """The state of every sequence after `batch` has run, including those that finished in it."""
        ran = {chunk.sequence.request.id: chunk.sequence for chunk in batch.chunks}
        states = []
        queued = dict(islice(self.waiting.items(), _MAX_WAITING_STATES))
        for sequence_id, sequence in (ran | self.running | self.receiving | queued).items():
            if sequence_id in self.waiting:
                stage = "QUEUED"
            elif sequence_id in self.running or sequence_id in self.receiving:
                stage = "GENERATION_IN_PROGRESS" if sequence.generated else "CONTEXT_IN_PROGRESS"
            else:
                stage = "GENERATION_COMPLETE"
            position = min(sequence.computed, sequence.prompt_length)
            paused = stage == "QUEUED" and sequence.cached_tokens is not None
            states.append(SequenceState(sequence_id, stage, position, sequence.generated, sequence_id in ran, paused))
        return states

    def _make_room(self, sequence: Sequence, batch: Batch) -> bool:
        """Preempts the newest sequences until this one has its blocks. False if it was preempted itself."""
        while sequence.request.id in self.running:
            if self.pool.grow(sequence.table, len(sequence.tokens)):
                return True
            sequence_id, newest = self.running.popitem()
            self.pool.release(newest.table)
            newest.computed = 0
            self.waiting[sequence_id] = newest
            self.waiting.move_to_end(sequence_id, last=False)
            batch.preempted += 1
        return False

    def _start_waiting(self, batch: Batch) -> None:
        # If another sequence is computing the very block that this one lacks, this one waits, and hits the cache later.
        being_computed = {self._next_digest(chunk.sequence) for chunk in batch.chunks if not chunk.is_decode}
        room = self._max_batch_size - len(self.running) - len(self.receiving)
        admitted = []
        for sequence in islice(self.waiting.values(), room + _MAX_SKIPPED):
            if not (room and batch.token_budget):
                break
            readiness = self._prepare(sequence)
            if readiness is Readiness.NO_SLOT:
                break
            if readiness is not Readiness.READY:
                continue
            room -= 1
            length = len(sequence.tokens)
            hits, first_miss = self.pool.match(sequence.table, sequence.tokens, sequence.next_logit_position)
            if first_miss is not None and first_miss in being_computed:
                continue
            cached = len(hits) * self.pool.tokens_per_block
            if not self._chunked and batch.chunks and length - cached > batch.token_budget:
                break
            if not self.pool.admit(sequence.table, hits, length):
                break
            sequence.computed = cached
            sequence_id = sequence.request.id
            admitted.append(sequence_id)
            is_new = sequence.cached_tokens is None  # Otherwise it comes back from a preemption.
            if is_new:
                sequence.cached_tokens = cached
                sequence.tokens = list(sequence.tokens)
                batch.started.append(sequence_id)
            if is_new and sequence.request.first_token is not None:
                self.receiving[sequence_id] = sequence
                batch.wanted[sequence_id] = cached
            else:
                self.running[sequence_id] = sequence
                self._add_chunk(sequence, batch)
                being_computed.add(first_miss)
        for sequence_id in admitted:
            del self.waiting[sequence_id]

    def _next_digest(self, sequence: Sequence) -> bytes | None:
        """The digest of the first block that the sequence has not finished computing, where that is known."""
        digests, index = sequence.table.digests, sequence.computed // self.pool.tokens_per_block
        return digests[index] if index < len(digests) else None

    def _add_chunk(self, sequence: Sequence, batch: Batch) -> None:
        """Adds as much of the sequence to the batch as the budgets allow."""
        start, length = sequence.computed, len(sequence.tokens)
        stop = min(length, start + batch.token_budget)
        if sequence.next_logit_position < length - 1:  # It wants prompt logits.
            stop = min(stop, sequence.next_logit_position + batch.row_budget)
            batch.row_budget -= max(stop - sequence.next_logit_position, 0)
        if stop > start:
            batch.token_budget -= stop - start
            batch.chunks.append(Chunk(sequence, start, stop, max(stop - sequence.next_logit_position, 0)))
