"""A step as the tables of integers that the kernels read. They reach the device together, in one copy."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tailrace_executor.engine.routes.step_input import Span

NO_SLOT = -1  # The slot of a padding row, whose key and value are not stored.


class Tables(NamedTuple):
    """All are int64.

    A *run* is attention's unit of work: some adjacent rows of one sequence. It takes four numbers: its first row, its
    start and stop positions, and where its sequence's block table begins in `blocks`.
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # Where in the KV cache each row's key and value go.
    logit_rows: Tensor
    adapter_tiles: Tensor  # See lora.py.
    decodes: Tensor  # The runs of spans with one token.
    prefills: Tensor  # The runs of all other spans.
    # All block tables, end to end. It is last because it alone changes in length between replays of a CUDA graph.
    blocks: Tensor


class Runs(NamedTuple):
    """The last three of `Tables`, on the host."""

    decodes: list[int]
    prefills: list[int]
    blocks: list[int]


def cut_into_runs(spans: Sequence[Span], max_tokens: int) -> Runs:
    runs, row = Runs([], [], []), 0
    for span in spans:
        start, stop = span.start, span.stop
        table = runs.decodes if stop - start == 1 else runs.prefills
        # A later run has more keys to read. It goes first, so that the GPU ends on short ones.
        for first in reversed(range(start, stop, max_tokens)):
            table += row + first - start, first, min(first + max_tokens, stop), len(runs.blocks)
        runs.blocks.extend(span.blocks)
        row += stop - start
    return runs


def join(tables: Sequence[list[int]]) -> "array[int]":
    """The tables end to end. Each starts at a multiple of 16 bytes, or Triton would compile another kernel for it."""
    joined = array("q")
    for table in tables:
        joined.extend([0] * (len(joined) % 2))
        joined.fromlist(table)
    return joined


def split(joined: Tensor, tables: Sequence[list[int]]) -> list[Tensor]:
    """Views of a tensor that holds `join(tables)`. The last takes all that is left."""
    views, start = [], 0
    for table in tables[:-1]:
        views.append(joined[start : start + len(table)])
        start += len(table) + len(table) % 2
    return [*views, joined[start:]]
