"""Chooses each step's drafts, and afterwards goes through them token by token.

A draft is never part of `Sequence.tokens`. The step computes a row of logits after each of its tokens, and those rows
are then sampled in order, as later steps would have sampled them, for as long as the sampled token is the drafted one.
So penalties, grammars and random numbers see only real tokens, and only real tokens are ever cached.
"""

import time
from collections.abc import Iterator, Mapping
from itertools import takewhile

from tailrace_executor.engine.api import StepStats
from tailrace_executor.engine.sampling.sampler import SamplerState
from tailrace_executor.engine.sampling.step_logits import StepLogits
from tailrace_executor.engine.scheduling.block_pool import BlockPool
from tailrace_executor.engine.scheduling.sequence import Chunk, Sequence
from tailrace_executor.engine.speculation.costs import StepCosts
from tailrace_executor.engine.speculation.drafter import Drafter, Guess, Prices
from tailrace_rpc.v1.control_pb2 import SpeculativeConfig

_LEAST_GAIN = 1.02  # The costs and the chances are only estimates, so drafts must promise at least this speedup.
_PRICED_ROWS = 4  # The price of checking a guess is the mean over this many, since kernels take rows in tiles.


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        drafter: Drafter,
        costs: StepCosts,
        pool: BlockPool,
        samplers: Mapping[int, SamplerState],
        vocab_size: int,
    ) -> None:
        self.drafter = drafter
        self._config = config
        self._schedule = sorted(config.draft_len_schedule.items())
        self._costs = costs
        self._pool = pool
        self._samplers = samplers
        self._vocab_size = vocab_size

    def add_drafts(self, chunks: list[Chunk], spare_rows: int, stats: StepStats) -> None:
        """Sets `draft` on some of the decoding sequences, and gives them blocks for it if that takes no preemption."""
        began = time.perf_counter()
        decoding = [chunk.sequence for chunk in chunks if chunk.is_decode]
        most = min(self._max_length(len(decoding)), spare_rows)
        lengths = {
            sequence: length
            for sequence in decoding
            if (length := min(most, sequence.request.max_tokens - sequence.generated - 1)) > 0
            and sequence.samples_at_once
        }
        if not lengths:
            return
        rows, keys = len(decoding), sum(len(sequence.tokens) for sequence in decoding)
        drafts = self._forced_by_grammars(lengths)
        unforced = {sequence: length for sequence, length in lengths.items() if sequence not in drafts}
        drafts |= self.drafter.draft(unforced, None if self._schedule else self._prices(rows, keys))
        # A draft's chances only fall, and the sort is stable, so each draft's guesses stay in order.
        offers = [(guess, sequence) for sequence, draft in drafts.items() for guess in draft]
        offers = sorted(offers, key=lambda offer: -offer[0].chance)[:spare_rows]
        for guess, sequence in offers if self._schedule else offers[: self._best_count(offers, rows, keys)]:
            if self._pool.grow(sequence.table, len(sequence.tokens) + len(sequence.draft) + 1):
                sequence.draft.append(guess.token)
        stats.drafted_sequences = sum(bool(sequence.draft) for sequence in drafts)
        stats.draft_tokens = sum(len(sequence.draft) for sequence in drafts)
        stats.draft_seconds = time.perf_counter() - began

    def verify(self, logits: StepLogits, stats: StepStats) -> Iterator[StepLogits]:
        """Yields the row after each sequence's latest token, for as long as that token was drafted.

        Run it to its end once the step's own tokens are appended, and sample what it yields before taking the next.
        At its end it drops the drafts and their blocks.
        """
        going_on = drafted = [chunk for chunk in logits.chunks if chunk.sequence.draft]
        offset = 0
        while going_on := [chunk for chunk in going_on if self._was_drafted(chunk.sequence, offset)]:
            stats.accepted_tokens += len(going_on)
            chunks = [Chunk(chunk.sequence, chunk.stop + offset, chunk.stop + offset + 1, 1) for chunk in going_on]
            rows = [logits.after_draft(chunk, offset) for chunk in going_on]
            yield StepLogits.of_held(dict(zip(chunks, rows, strict=True)))
            offset += 1
        for chunk in drafted:
            chunk.sequence.draft = []
            self._pool.truncate(chunk.sequence.table, len(chunk.sequence.tokens))

    def _was_drafted(self, sequence: Sequence, offset: int) -> bool:
        has_ended = sequence.request.id not in self._samplers
        return not has_ended and sequence.tokens[-1:] == sequence.draft[offset : offset + 1]

    def _max_length(self, batch: int) -> int:
        if self._config.HasField("max_concurrency") and batch > self._config.max_concurrency:
            return 0
        if not self._schedule:
            return self._config.max_draft_len
        return next((length for most, length in self._schedule if batch <= most), 0)

    def _forced_by_grammars(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[Guess]]:
        # A tokenizer can have tokens that the model lacks.
        return {
            sequence: [Guess(token, 1.0) for token in takewhile(lambda each: each < self._vocab_size, forced[:length])]
            for sequence, length in lengths.items()
            if (steering := sequence.request.steering) and (forced := steering.forced())
        }

    def _prices(self, rows: int, keys: int) -> Prices:
        seconds, per_key = self._costs.of(rows, keys), self._costs.seconds_per_key
        per_row = (self._costs.of(rows + _PRICED_ROWS, keys) - seconds) / _PRICED_ROWS
        return Prices(seconds / rows, lambda sequence: per_row + per_key * len(sequence.tokens))

    def _best_count(self, offers: list[tuple[Guess, Sequence]], rows: int, keys: int) -> int:
        """How many of the offers, from the first on, give the most expected tokens per second."""
        tokens = float(rows)
        best_count, best_rate = 0, _LEAST_GAIN * tokens / self._costs.of(rows, keys)
        for count, (guess, sequence) in enumerate(offers, 1):
            tokens += guess.chance
            keys += len(sequence.tokens)
            if (rate := tokens / self._costs.of(rows + count, keys)) > best_rate:
                best_count, best_rate = count, rate
        return best_count
