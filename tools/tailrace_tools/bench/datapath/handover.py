"""How `tailrace bench transport` times a hand-over of logits, in the same way for Tailrace and for each baseline.

A hand-over runs from the moment that the producer has the tensor until the consumer has it. The producer
stamps the start time, from the host's monotonic clock, into the tensor's first eight bytes.
"""

import functools
import time

import torch

from tailrace_executor.engine import LogitsRows
from tailrace_tools.bench.null_engine import VOCAB_SIZE, NullEngine

HANDOVER_ENGINE = f"{__name__}:HandoverEngine"


@functools.cache
def _source(rows: int) -> torch.Tensor:
    return torch.ones(rows, VOCAB_SIZE)


def stamped_logits(rows: int) -> torch.Tensor:
    logits = _source(rows)
    logits.numpy().data.cast("B").cast("d")[0] = time.monotonic()
    return logits


def seconds_since_stamp(logits: torch.Tensor) -> float:
    arrived = time.monotonic()
    if logits[-1, -1] != 1:
        raise RuntimeError("the logits did not arrive whole")
    return arrived - float(logits.view(torch.float64)[0, 0])


class HandoverEngine(NullEngine):
    """A `NullEngine` whose logits carry the time stamp, and are copied once into the arena."""

    def write_logits(self, rows: LogitsRows, tokens: list[int]) -> None:
        logits = stamped_logits(len(tokens))
        torch.frombuffer(rows.next_rows(len(tokens)), dtype=torch.float32).view_as(logits).copy_(logits)
