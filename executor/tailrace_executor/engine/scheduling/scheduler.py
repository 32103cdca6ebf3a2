"""Continuous batching: which tokens of which sequences run in the next step.

One client's sequences start in order of arrival, and fairness.py decides between clients. When blocks run out, or
a client is owed a slot, a sequence is preempted: it gives up its blocks and is recomputed later. The oldest running
sequence is never chosen, and the worker accepts only sequences that fit the pool alone, so the oldest always ends.

In split prefill and decode, `kept` and `receiving` sequences hold blocks for a transfer. They cannot be
preempted, so other sequences may have to wait until that transfer ends.
"""

import heapq
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, islice

from tailrace_executor.engine.api import SequenceRequest, SequenceState
from tailrace_executor.engine.scheduling.beam_blocks import blocks_to_resume, grow_beams, release_beams, runnable_beams
from tailrace_executor.engine.scheduling.block_pool import BlockCopy, BlockPool
from tailrace_executor.engine.scheduling.fairness import Shares, Turns
from tailrace_executor.engine.scheduling.sequence import Chunk, Sequence, StepBudget
from tailrace_executor.engine.scheduling.shared_prompts import SharedPrompt, SharedPrompts

_MAX_WAITING_STATES = 1024  # The most queued sequences that one step's stats list.


class Readiness(Enum):
    """Whether a waiting sequence has its adapter."""

    READY = auto()
    LOADING = auto()  # Later sequences may start before this one.
    FAILED = auto()  # The scheduler skips it, and the engine fails it in the same step.
    # `max_loras` other adapters are in use. No later sequence may take up an adapter first, or this one could starve.
    NO_SLOT = auto()


@dataclass
class Batch:
    """The scheduler's decisions for one step."""

    chunks: list[Chunk] = field(default_factory=list)
    started: list[int] = field(default_factory=list)  # As in `StepOutput`.
    preempted: int = 0
    wanted: dict[int, int] = field(default_factory=dict)  # As in `StepOutput`.
    copies: list[BlockCopy] = field(default_factory=list)  # To be made before the chunks run.
    # Sequences that have started from a prompt that another computed. They need no chunk, only their first token.
    forks: dict[Sequence, SharedPrompt] = field(default_factory=dict)
    paused_clients: set[int] = field(default_factory=set)  # They start nothing more in this step.


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        max_batch_size: int,
        max_num_tokens: int,
        max_prompt_rows: int,
        chunked: bool = True,
        prepare: Callable[[Sequence], Readiness] = lambda sequence: Readiness.READY,
        ask_for_images: Callable[[SequenceRequest, int], bool] | None = None,
    ) -> None:
        """`max_prompt_rows` bounds the prompt logits of a step, which take far more memory than tokens.

        `ask_for_images` says whether a sequence's images are encoded, from the given position on, and queues the rest.
        """
        self.pool = pool
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # Oldest first.
        self.receiving: dict[int, Sequence] = {}  # Given blocks, which wait for a context worker's keys and values.
        self.kept: dict[int, Sequence] = {}  # Finished, with blocks that a generation worker is yet to pull.
        self.shared_prompts = SharedPrompts(pool)
        self._slots = min(max_batch_size, max_num_tokens)  # Every running sequence needs a token in each step.
        self._max_num_tokens = max_num_tokens
        self._max_prompt_rows = max_prompt_rows
        self._chunked = chunked
        self._prepare = prepare
        self._ask_for_images = ask_for_images
        self._turns = Turns()

    def add(self, request: SequenceRequest, two_way: Collection[range] = ()) -> None:
        sequence = self.waiting[request.id] = Sequence(request, two_way)
        self.shared_prompts.add(sequence)
        self._turns.sequence_arrived(request.client)

    def remove(self, sequence_id: int) -> Sequence:
        holder = next(each for each in (self.running, self.waiting, self.receiving, self.kept) if sequence_id in each)
        sequence = holder.pop(sequence_id)
        self._release(sequence)
        self.shared_prompts.remove(sequence)
        self._turns.sequence_ended(sequence.client)
        return sequence

    def keep(self, sequence_id: int) -> None:
        """Retires a finished sequence, but leaves it its blocks until `remove`."""
        self.kept[sequence_id] = self.running.pop(sequence_id)

    def finish_receiving(self, sequence_id: int) -> Chunk:
        """For a sequence whose blocks have been imported. Commit the returned chunk as if it had run here."""
        sequence = self.running[sequence_id] = self.receiving.pop(sequence_id)
        return Chunk(sequence, sequence.computed, sequence.prompt_length, 1)

    def schedule(self) -> Batch:
        batch = Batch()
        self._grow_running(batch)
        if self.waiting:
            self._start_waiting(batch)
        self._cut_chunks(batch)
        batch.copies = self.pool.take_copies()
        return batch

    def preempt_all(self) -> None:
        """Takes every block back, so that nothing which was computed so far is used again."""
        assert not (self.kept or self.receiving)
        self.shared_prompts.start_over()
        shares = self._shares()
        for sequence in reversed(list(self.running.values())):
            self._preempt(sequence, shares, Batch())
        for sequence in self.waiting.values():
            sequence.drop_partial_scores()

    def commit(self, chunk: Chunk) -> None:
        """Notes that a chunk was computed. Its sampled token, if any, is appended afterwards."""
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        sequence.next_logit_position = max(sequence.next_logit_position, chunk.stop)
        self.pool.publish(sequence.table, sequence.tokens, chunk.stop)
        if not sequence.request.keep_blocks:  # A generation worker will pull all of its blocks.
            self.pool.slide(sequence.table, chunk.stop)

    def states(self, chunks: list[Chunk]) -> list[SequenceState]:
        """The state of every sequence after `chunks` have run, including those that finished with them."""
        ran = {chunk.sequence.request.id: chunk.sequence for chunk in chunks}
        states = []
        queued = dict(islice(self.waiting.items(), _MAX_WAITING_STATES))
        for sequence_id, sequence in (ran | self.running | self.receiving | queued).items():
            generated = (sequence.beams[0] if sequence.beams else sequence).generated
            if sequence_id in self.waiting:
                stage = "QUEUED"
            elif sequence_id in self.running or sequence_id in self.receiving:
                stage = "GENERATION_IN_PROGRESS" if generated else "CONTEXT_IN_PROGRESS"
            else:
                stage = "GENERATION_COMPLETE"
            position = min(sequence.computed, sequence.prompt_length)
            paused = stage == "QUEUED" and sequence.cached_tokens is not None
            states.append(SequenceState(sequence_id, stage, position, generated, sequence_id in ran, paused))
        return states

    def _grow_running(self, batch: Batch) -> None:
        """Gives every running sequence a block for its newest token, and preempts until that is possible."""
        for sequence_id, sequence in list(self.running.items()):
            while sequence_id in self.running and not self._grow(sequence):
                if not self.shared_prompts.release_blocks():
                    shares = self._shares()
                    self._preempt(shares.most_expendable() or next(reversed(self.running.values())), shares, batch)

    def _grow(self, sequence: Sequence) -> bool:
        if sequence.beams:
            return grow_beams(self.pool, sequence)
        return self.pool.grow(sequence.table, len(sequence.tokens))

    def _start_waiting(self, batch: Batch) -> None:
        shares = self._shares()
        free_slots = self._slots - len(self.running) - len(self.receiving)
        prefills = [sequence for sequence in self.running.values() if sequence.is_prefilling]
        budgets = self._budgets_for_starting(prefills)
        # If another sequence is computing the very block that one lacks, that one waits, and hits the cache later.
        being_computed = set(map(self._next_digest, prefills))
        adapter_slots_are_full = False
        for sequence in self._waiting_in_turn(shares, budgets, batch):
            budget, length = budgets[sequence.client], len(sequence.tokens)
            victim = None if free_slots > 0 else shares.victim_for(sequence.client, self.pool.blocks_for(length))
            if free_slots <= 0 and victim is None:
                break
            if sequence.needs_adapter_slot and adapter_slots_are_full:
                continue
            readiness = self._prepare(sequence)
            sequence.needs_adapter_slot = readiness is Readiness.NO_SLOT
            adapter_slots_are_full |= sequence.needs_adapter_slot
            if readiness is not Readiness.READY:
                continue
            if shared := self.shared_prompts.offered_to(sequence):
                if shared.table:  # Otherwise it waits, and its slot in the batch is kept for it.
                    self._fork(sequence, shared, victim, shares, batch)
                free_slots = max(free_slots - 1, 0)
                continue
            # A sequence whose logits are held wants no more of them, but it has to run something in order to start.
            reusable = min(sequence.next_logit_position, length - 1)
            hits, first_miss = self.pool.match(sequence.table, sequence.tokens, reusable)
            cached = len(hits) * self.pool.tokens_per_block
            if (first_miss is not None and first_miss in being_computed) or self._lacks_images(sequence, cached):
                free_slots = max(free_slots - 1, 0)  # No later sequence may take its slot in the batch.
                continue
            if not self._chunked and self.running and length - cached > budget.tokens:
                break
            preempted_before = batch.preempted
            if not self._admit(sequence, hits):
                if self._has_leased_its_share(sequence):
                    batch.paused_clients.add(sequence.client)
                    continue
                if not self._allocate_by_preempting(sequence, hits, shares, batch):
                    break  # Nothing behind it may start, or a long prompt could wait for ever.
            elif victim:
                self._preempt(victim, shares, batch)
            free_slots += batch.preempted - preempted_before - 1
            runs_now = self._start(sequence, cached, batch)
            shares.add(sequence, preemptible=runs_now)
            if runs_now:
                budget.take_chunk(sequence)
                being_computed.add(first_miss)

    def _lacks_images(self, sequence: Sequence, start: int) -> bool:
        ask, request = self._ask_for_images, sequence.request
        return bool(ask and request.images and not ask(request, start))

    def _budgets_for_starting(self, prefills: list[Sequence]) -> defaultdict[int, StepBudget]:
        """By client, what a step would have left after that client's running prompts, if no other had any.

        A client starts sequences until it could fill a step by itself. So one client's long prompt keeps no other
        from starting. Without chunked prefill a prompt runs in the step that starts it, so all have one budget.
        """
        tokens = max(self._max_num_tokens - len(self.running) + len(prefills), 1)
        common = None if self._chunked else StepBudget(tokens, self._max_prompt_rows)
        budgets: defaultdict[int, StepBudget] = defaultdict(lambda: common or StepBudget(tokens, self._max_prompt_rows))
        for sequence in prefills:
            budgets[sequence.client].take_chunk(sequence)
        return budgets

    def _waiting_in_turn(self, shares: Shares, budgets: dict[int, StepBudget], batch: Batch) -> Iterator[Sequence]:
        """Yields the next sequence of whichever client has the smallest share by then, and can still start one."""
        queues: defaultdict[int, deque[Sequence]] = defaultdict(deque)
        for sequence in self.waiting.values():
            queues[sequence.client].append(sequence)

        def place_of(client: int) -> tuple[float, int, int]:
            return shares.of(client), self._turns.for_slot(client), client

        line = sorted(map(place_of, queues))
        while line:
            *_, client = heapq.heappop(line)
            if queues[client] and budgets[client].tokens and client not in batch.paused_clients:
                yield queues[client].popleft()
                heapq.heappush(line, place_of(client))

    def _has_leased_its_share(self, sequence: Sequence) -> bool:
        """Whether its client has leases, and with this sequence would hold more than an even part of the cache.

        A lease's blocks cannot be won back. So such a client takes only free blocks, and no other waits behind it.
        """
        client = sequence.client
        if not any(each.client == client for each in self.kept.values()):
            return False
        holders = chain(self.kept.values(), self.running.values())
        held = set[int]().union(*(each.table.blocks for each in holders if each.client == client))
        return (len(held) + self.pool.blocks_for(len(sequence.tokens))) * len(self._turns) > self.pool.num_blocks

    def _admit(self, sequence: Sequence, hits: list[int]) -> bool:
        spare = blocks_to_resume(self.pool, sequence)
        while not self.pool.admit(sequence.table, hits, len(sequence.tokens), spare):
            if not self.shared_prompts.release_blocks():
                return False
        return True

    def _allocate_by_preempting(self, sequence: Sequence, hits: list[int], shares: Shares, batch: Batch) -> bool:
        """Gives a waiting sequence the blocks of clients with a larger share."""
        length = len(sequence.tokens)
        while victim := shares.victim_for(sequence.client, self.pool.blocks_for(length)):
            self._preempt(victim, shares, batch)
            if self._admit(sequence, hits):
                return True
        return False

    def _start(self, sequence: Sequence, cached: int, batch: Batch) -> bool:
        """Takes a sequence that has its blocks out of the queue. False if it must first receive their contents."""
        sequence_id = sequence.request.id
        del self.waiting[sequence_id]
        sequence.computed = cached
        if sequence.cached_tokens is None:  # Otherwise it comes back from a preemption.
            sequence.cached_tokens = cached
            sequence.tokens = list(sequence.tokens)
            batch.started.append(sequence_id)
            self.shared_prompts.start(sequence)
            if sequence.request.first_token is not None:
                self.receiving[sequence_id] = sequence
                batch.wanted[sequence_id] = cached
                return False
        self.running[sequence_id] = sequence
        return True

    def _fork(
        self, sequence: Sequence, shared: SharedPrompt, victim: Sequence | None, shares: Shares, batch: Batch
    ) -> None:
        """Starts a sequence from its computed prompt, which takes no blocks. `victim` gives up its slot."""
        assert shared.table
        if victim:
            self._preempt(victim, shares, batch)
        sequence.table = self.pool.fork(shared.table, sequence.prompt_length)
        self._start(sequence, sequence.prompt_length, batch)
        sequence.cached_tokens = shared.cached_tokens
        shares.add(sequence, preemptible=True)
        batch.forks[sequence] = shared

    def _release(self, sequence: Sequence) -> None:
        release_beams(self.pool, sequence)
        self.pool.release(sequence.table)

    def _preempt(self, sequence: Sequence, shares: Shares, batch: Batch) -> None:
        sequence_id = sequence.request.id
        shares.remove(sequence)
        self._release(sequence)
        sequence.computed = 0
        batch.forks.pop(sequence, None)
        self.waiting[sequence_id] = self.running.pop(sequence_id)
        self.waiting.move_to_end(sequence_id, last=False)
        batch.preempted += 1
        batch.paused_clients.add(sequence.client)

    def _cut_chunks(self, batch: Batch) -> None:
        """Every decoding sequence gets its token. Clients take turns to go first with the rest of the budget.

        A beam search is sure of running one beam. Its others come last, in the slots that no sequence has.
        """
        decodes, prefills, further_beams = [], [], []
        for sequence in self.running.values():
            if sequence.beams and (beams := runnable_beams(sequence)):
                sequence = beams[0]
                further_beams += beams[1:]
            if sequence.is_prefilling:
                prefills.append(sequence)
            else:
                decodes.append(sequence)
        if prefills:
            prefills.sort(key=lambda sequence: (self._turns.for_prefill(sequence.client), sequence.client))
            self._turns.prefilled_first(prefills[0].client)
        budget = StepBudget(self._max_num_tokens, self._max_prompt_rows)
        del further_beams[max(self._slots - len(self.running), 0) :]
        batch.chunks += filter(None, map(budget.take_chunk, decodes + prefills + further_beams))

    def _shares(self) -> Shares:
        return Shares(self.running.values(), self.receiving.values(), self._slots, self.pool.num_blocks)

    def _next_digest(self, sequence: Sequence) -> bytes | None:
        """The digest of the first block that the sequence has not finished computing, where that is known."""
        digests, index = sequence.table.digests, sequence.computed // self.pool.tokens_per_block
        return digests[index] if index < len(digests) else None
