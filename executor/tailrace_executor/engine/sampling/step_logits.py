"""Where a step's logits are: in the tensor that the route returns, or straight in the memory that a caller reads."""

from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_executor.engine.api import LogitsRows
from tailrace_executor.engine.sampling.copier import Copier, next_rows
from tailrace_executor.engine.scheduling.sequence import Chunk


class HeldRow(NamedTuple):
    """One position's results, which are sampled from later than they were computed."""

    logits: Tensor
    hidden: Tensor | None = None


class StepLogits:
    """The rows that the chunks want, one chunk's after another's."""

    def __init__(self, chunks: list[Chunk], given: Tensor | None = None, hidden: Tensor | None = None) -> None:
        """`given` has one row for each chunk, in place of a run. In a run, a draft's rows follow its chunk's."""
        self.chunks = chunks
        self.hidden = hidden  # The output head's input, row for row with the logits, if any chunk wants it.
        self.computed = torch.empty(0) if given is None else given  # Set it to the route's result.
        counts = (chunk.logit_count + len(chunk.sequence.draft) if given is None else 1 for chunk in chunks)
        starts = accumulate(counts, initial=0)
        self._starts = dict(zip(chunks, starts, strict=False))
        self._shared: dict[Chunk, Tensor] = {}
        self._served: set[LogitsRows] = set()

    @classmethod
    def of_held(cls, rows: Mapping[Chunk, HeldRow]) -> "StepLogits":
        logits, hidden = zip(*rows.values(), strict=True)
        return cls(list(rows), logits[0][None] if len(logits) == 1 else torch.stack(logits), stack_hidden(hidden))

    def reserve_hidden(self, rows: int, size: int, device: torch.device) -> Tensor | None:
        """For `StepInput.hidden_states`."""
        requests = (chunk.sequence.request for chunk in self.chunks)
        if any(each.context_hidden_states or each.generation_hidden_states for each in requests):
            self.hidden = torch.empty(rows, size, device=device)
        return self.hidden

    def reserve_outputs(self) -> list[tuple[int, Tensor]]:
        """For `StepInput.logit_outputs`: the shared memory of each chunk whose logits are all wanted in float32."""
        for chunk in self._starts:
            for region, rows in _regions_of(chunk):
                if rows == chunk.logit_count and region.dtype == "float32" and chunk not in self._shared:
                    self._shared[chunk] = next_rows(region, rows)
                    self._served.add(region)
        return [(self._starts[chunk], rows) for chunk, rows in self._shared.items()]

    def announce_to(self, copier: Copier) -> None:
        for chunk in self._starts:
            for region, rows in chain(_regions_of(chunk), _regions_of(chunk, hidden=True)):
                copier.expect(region, rows)

    def of_chunk(self, chunk: Chunk) -> Tensor:
        if chunk in self._shared:
            return self._shared[chunk]
        return self.computed[self._starts[chunk] : self._starts[chunk] + chunk.logit_count]

    def last_hidden(self, chunk: Chunk) -> Tensor | None:
        """A copy of the hidden state that goes with the chunk's last logits."""
        return None if self.hidden is None else self.hidden[self._starts[chunk] + chunk.logit_count - 1].clone()

    def after_draft(self, chunk: Chunk, offset: int) -> HeldRow:
        """The one row that follows a token of the chunk's draft."""
        row = self._starts[chunk] + chunk.logit_count + offset
        return HeldRow(self.computed[row], None if self.hidden is None else self.hidden[row])

    def last_rows(self, sampling: list[Chunk]) -> Tensor:
        """One row for each of these chunks."""
        if len(sampling) == len(self.computed) and not self._shared:
            return self.computed
        rows = [self.of_chunk(chunk)[-1:] for chunk in sampling]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def to_deliver(self, chunks: list[Chunk], last_rows: Tensor) -> Iterator[tuple[LogitsRows, Tensor]]:
        """The logits that callers still lack, in the types that they want. `last_rows` is that method's result."""
        cast: dict[str, Tensor] = {}  # One cast of `last_rows` serves all requests for a type.
        row = -1
        for chunk in chunks:
            row += chunk.samples
            for region, _ in _regions_of(chunk):
                if region in self._served:
                    continue
                if region is chunk.sequence.request.context_logits:
                    yield region, self.of_chunk(chunk).to(getattr(torch, region.dtype))
                else:
                    if region.dtype not in cast:
                        cast[region.dtype] = last_rows.to(getattr(torch, region.dtype))
                    yield region, cast[region.dtype][row : row + 1]
            if self.hidden is not None:
                stop = self._starts[chunk] + chunk.logit_count
                for region, rows in _regions_of(chunk, hidden=True):
                    yield region, self.hidden[stop - rows : stop].to(getattr(torch, region.dtype))


def stack_hidden(rows: Collection[Tensor | None]) -> Tensor | None:
    """A row is None only if its chunk wants none, so any other can stand in for it."""
    some = next((each for each in rows if each is not None), None)
    return None if some is None else torch.stack([some if each is None else each for each in rows])


def _regions_of(chunk: Chunk, *, hidden: bool = False) -> Iterator[tuple[LogitsRows, int]]:
    """The caller's regions that get logits or hidden states from this chunk, and how many rows each gets."""
    request = chunk.sequence.request
    context = request.context_hidden_states if hidden else request.context_logits
    generation = request.generation_hidden_states if hidden else request.generation_logits
    if context is not None and chunk.has_prompt_logits and chunk.stop > chunk.start:
        yield context, chunk.logit_count
    if generation is not None and chunk.samples:
        yield generation, 1
