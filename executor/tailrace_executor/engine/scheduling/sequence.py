"""A sequence as the scheduler sees it, and the chunks of it that a step runs."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from tailrace_executor.engine.api import SequenceRequest
from tailrace_executor.engine.scheduling.block_pool import BlockTable
from tailrace_rpc.logprobs import LogprobRows


class Sequence:
    """The scheduler's state for one output of a request."""

    def __init__(self, request: SequenceRequest, two_way: Collection[range] = ()) -> None:
        self.request = request
        self.client = request.client
        self.prompt_length = len(request.prompt)
        self.tokens = request.prompt  # Prompt and output. Copied when it starts, so queued ones share the list.
        self.table = BlockTable(request.cache_salt, request.images)
        self.two_way = two_way  # Ranges of the prompt whose tokens see each other, so no chunk may end within one.
        self.computed = 0  # How many tokens have their keys and values in its blocks.
        self.cached_tokens: int | None = None  # Prompt tokens that hit the prefix cache. None until it starts.
        self.needs_adapter_slot = request.adapter is not None  # False once it holds one of the `max_loras`.
        self.has_prompt_regions = bool(request.context_logits or request.context_hidden_states)
        scores_prompt = self.has_prompt_regions or request.prompt_logprobs is not None
        self._first_logit_position = request.prompt_logits_start if scores_prompt else self.prompt_length - 1
        # The first position whose logits are still wanted. From there on, tokens must be computed even if cached.
        self.next_logit_position = self._first_logit_position
        self.prompt_logprobs: list[LogprobRows] = []  # Those of a prompt that is only partly computed.
        self.draft: list[int] = []  # Within a step: guesses at its next tokens, which run after its chunk.
        # In a beam search this sequence holds only the prompt, and these go on from it. They share its request.
        self.beams: list[Sequence] = []
        # Its length when the caller last edited its logits. A token that a context worker chose needs no edit.
        self.edited_at = 0 if request.first_token is None else self.prompt_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_prefilling(self) -> bool:
        """Whether it has more than its newest token to compute."""
        return len(self.tokens) - self.computed > 1

    @property
    def samples_at_once(self) -> bool:
        """False if its next logits will be held, for the other beams or for the caller's edit."""
        if self.request.editable_logits:
            return self.edited_at == len(self.tokens)
        return self.request.beam_search is None

    @property
    def held_blocks(self) -> int:
        if not self.beams:
            return len(self.table.blocks)
        return len(set(self.table.blocks).union(*(beam.table.blocks for beam in self.beams)))

    def drop_partial_scores(self) -> None:
        """If its prompt is only partly computed, that is scored again from the start."""
        if self.next_logit_position < self.prompt_length:
            self.next_logit_position = self._first_logit_position
            self.prompt_logprobs.clear()
            for region in filter(None, (self.request.context_logits, self.request.context_hidden_states)):
                region.filled_bytes = 0

    def continued(self, token: int, table: BlockTable) -> "Sequence":
        """A beam that has one more token. `table` is a fork of this sequence's."""
        beam = copy.copy(self)
        beam.tokens, beam.table, beam.beams = [*self.tokens, token], table, []
        return beam


class Chunk(NamedTuple):
    """Positions `start` up to `stop` of a sequence. Logits are wanted for the last `logit_count` of them.

    An empty chunk, made by `computed_before`, stands for logits that the engine has already. It is never run.
    """

    sequence: Sequence
    start: int
    stop: int
    logit_count: int

    @classmethod
    def computed_before(cls, sequence: Sequence) -> "Chunk":
        return cls(sequence, len(sequence.tokens), len(sequence.tokens), 1)

    @property
    def is_last(self) -> bool:
        """Whether its last logits are those for the sequence's next token."""
        return self.stop == len(self.sequence.tokens) and self.logit_count > 0

    @property
    def samples(self) -> bool:
        """Whether that token is sampled at once."""
        return self.is_last and self.sequence.samples_at_once

    @property
    def has_prompt_logits(self) -> bool:
        """Whether it has logits for the prompt's positions. After a preemption, those are not wanted again."""
        return self.logit_count > 0 and not self.sequence.generated

    @property
    def is_decode(self) -> bool:
        return self.start >= self.sequence.prompt_length and self.start == len(self.sequence.tokens) - 1


@dataclass(slots=True)
class StepBudget:
    """What a step may still take."""

    tokens: int
    prompt_rows: int  # Rows of prompt logits, which take far more memory than tokens.

    def take_chunk(self, sequence: Sequence) -> Chunk | None:
        """As much of the sequence as the budget allows, if it allows any."""
        start, length = sequence.computed, len(sequence.tokens)
        stop = min(length, start + self.tokens)
        if wants_prompt_logits := sequence.next_logit_position < length - 1:
            stop = min(stop, sequence.next_logit_position + self.prompt_rows)
        if stop <= start:
            return None
        for whole in sequence.two_way:  # It overdraws the budget, since waiting for enough of it could take for ever.
            if whole.start < stop < whole.stop:
                stop = whole.stop
        logit_count = max(stop - sequence.next_logit_position, 0)
        self.tokens = max(self.tokens - (stop - start), 0)
        if wants_prompt_logits:
            self.prompt_rows = max(self.prompt_rows - logit_count, 0)
        return Chunk(sequence, start, stop, logit_count)
