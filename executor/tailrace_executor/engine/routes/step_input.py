"""What a route is given for one step: chunks of several sequences, packed end to end with no padding.

A *row* is an index into the packed tokens. A *position* is an index into one sequence.
"""

from collections.abc import Collection, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from torch import Tensor

from tailrace_executor.engine.scheduling.block_pool import BlockCopy


class Span(NamedTuple):
    """Positions `start` up to `stop` of a sequence, and that sequence's block table."""

    start: int
    stop: int
    blocks: list[int]
    sees_until: int = 0  # If not 0, its tokens also attend to the later ones up to this position.


class ImageRows(NamedTuple):
    """The rows of a step that are images' tokens."""

    rows: Tensor
    # As [depth, row, hidden size]. The first replaces the tokens' embeddings. Each further one is added to the
    # output of one layer, from the first layer on, which Qwen3-VL calls DeepStack.
    features: Tensor


class AdapterRows(NamedTuple):
    """Rows `start` up to `stop` run with one LoRA adapter."""

    weights: Any  # From `Route.pack_adapter`.
    start: int
    stop: int


class StepInput(NamedTuple):
    tokens: list[int]
    # In the order of `tokens`. A sequence may have several, and the later ones attend to the earlier.
    spans: list[Span]
    logit_rows: list[int]  # The rows whose logits are wanted, in increasing order.
    adapter_rows: Sequence[AdapterRows] = ()
    # float32 tensors that take some of the logits, each after the index of its first among them all.
    logit_outputs: Sequence[tuple[int, Tensor]] = ()
    # What the step before sampled, which is still on the device. A negative token `~i` stands in for its entry `i`.
    previous_tokens: Tensor | None = None
    images: ImageRows | None = None
    # What RoPE takes in place of `positions()`, as [axis, row], where images have positions in several axes.
    rope_positions: Tensor | None = None
    # Where the cache has several groups of layers, `spans` has the pages of the first, and these those of the others.
    other_spans: Sequence[list[Span]] = ()
    hidden_states: Tensor | None = None  # To be filled with the output head's input, for each of `logit_rows`.

    def positions(self) -> list[int]:
        """The position of each row."""
        return [position for span in self.spans for position in range(span.start, span.stop)]

    def in_every_group(self, groups: int) -> "StepInput":
        """For a trial step whose results do not matter: all groups of layers use the same pages."""
        return self._replace(other_spans=[self.spans] * (groups - 1))


def encode_step(step: StepInput, copies: Collection[BlockCopy]) -> list[int]:
    """The step as integers, for the other ranks. Lists are prefixed with their length. Ranks run no adapters."""
    numbers = [len(copies), *chain.from_iterable(copies)]
    numbers += [len(step.tokens), *step.tokens, len(step.logit_rows), *step.logit_rows]
    numbers.append(len(step.spans))
    for span in chain(step.spans, *step.other_spans):
        numbers += [span.start, span.stop, len(span.blocks), *span.blocks]
    return numbers


def decode_step(encoded: list[int]) -> tuple[StepInput, list[BlockCopy]]:
    numbers = iter(encoded)

    def read_list() -> list[int]:
        return list(islice(numbers, next(numbers)))

    copies = [BlockCopy(*islice(numbers, 3)) for _ in range(next(numbers))]
    tokens, logit_rows, count, spans = read_list(), read_list(), next(numbers), []
    while (start := next(numbers, None)) is not None:
        stop = next(numbers)
        spans.append(Span(start, stop, read_list()))
    first, *others = (spans[start : start + count] for start in range(0, len(spans), count))
    return StepInput(tokens, first, logit_rows, other_spans=others), copies
