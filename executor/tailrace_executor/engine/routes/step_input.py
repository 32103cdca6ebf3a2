"""What a route is given for one step: chunks of several sequences, packed end to end with no padding.

A *row* is an index into the packed tokens. A *position* is an index into one sequence.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor


class Span(NamedTuple):
    """Positions `start` up to `stop` of a sequence, and that sequence's block table."""

    start: int
    stop: int
    blocks: list[int]


class AdapterRows(NamedTuple):
    """Rows `start` up to `stop` run with one LoRA adapter."""

    weights: Any  # From `Route.pack_adapter`.
    start: int
    stop: int


class StepInput(NamedTuple):
    tokens: list[int]
    spans: list[Span]  # One for each sequence, in the order of `tokens`.
    logit_rows: list[int]  # The rows whose logits are wanted, in increasing order.
    adapter_rows: Sequence[AdapterRows] = ()
    # For a fused route: float32 tensors that take some of the logits, each after the index of its first among them all.
    logit_outputs: Sequence[tuple[int, Tensor]] = ()

    def positions(self) -> list[int]:
        """The position of each row."""
        return [position for span in self.spans for position in range(span.start, span.stop)]


def encode_step(step: StepInput) -> list[int]:
    """The step as integers, for the other ranks. Lists are prefixed with their length. Ranks run no adapters."""
    numbers = [len(step.tokens), *step.tokens, len(step.logit_rows), *step.logit_rows]
    for span in step.spans:
        numbers += [span.start, span.stop, len(span.blocks), *span.blocks]
    return numbers


def decode_step(encoded: list[int]) -> StepInput:
    numbers = iter(encoded)

    def read_list() -> list[int]:
        return list(islice(numbers, next(numbers)))

    tokens, logit_rows, spans = read_list(), read_list(), []
    while (start := next(numbers, None)) is not None:
        stop = next(numbers)
        spans.append(Span(start, stop, read_list()))
    return StepInput(tokens, spans, logit_rows)


def cut_into_runs(spans: Sequence[Span], max_tokens: int) -> tuple[list[int], list[int]]:
    """Cuts spans into runs of at most `max_tokens`, which are the Triton kernel's units of work.

    Returns two flat lists. The first has four numbers for each run: its first row, its start and stop
    positions, and where its block table begins in the second, which has all block tables end to end.
    """
    runs: list[int] = []
    blocks: list[int] = []
    row = 0
    for span in spans:
        for start in range(span.start, span.stop, max_tokens):
            runs += row + start - span.start, start, min(start + max_tokens, span.stop), len(blocks)
        blocks += span.blocks
        row += span.stop - span.start
    return runs, blocks
