"""How long a forward pass takes on this machine, by its number of rows. It is measured once, at load."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span, StepInput

_ROWS = (1, 2, 3, 4, 6, 8, 16, 32)
_LONG_ROWS, _LONG_CONTEXT = 8, 1024  # The step that shows what attention costs.
_TRIALS = 3


@dataclass(frozen=True)
class StepCosts:
    seconds: tuple[float, ...]  # For each of `_ROWS`, with no context.
    seconds_per_key: float  # What a row takes more for each token of its context.

    def of(self, rows: int, keys: int) -> float:
        """`keys` is the sum of the rows' contexts."""
        above = min(max(bisect_left(_ROWS, rows), 1), len(_ROWS) - 1)
        slope = (self.seconds[above] - self.seconds[above - 1]) / (_ROWS[above] - _ROWS[above - 1])
        return self.seconds[above] + slope * (rows - _ROWS[above]) + self.seconds_per_key * keys


def measure_costs(forward: Callable[[StepInput], Tensor], cache: KvCache, max_seq_len: int) -> StepCosts:
    """It writes to block 0, so call it before any sequence runs."""

    def time_step(rows: int, context: int) -> float:
        span = Span(context - 1, context, [0] * math.ceil(context / cache.tokens_per_block))
        step = StepInput([0] * rows, [span] * rows, list(range(rows))).in_every_group(len(cache.groups.layers))
        began = time.perf_counter()
        forward(step)[0, 0].item()  # That waits for a GPU.
        return time.perf_counter() - began

    context = min(_LONG_CONTEXT, max_seq_len, cache.capacity * cache.tokens_per_block)
    steps = [*((rows, 1) for rows in _ROWS), (_LONG_ROWS, context)]
    # Other work on the machine only ever adds time, so each step counts with its quickest trial.
    trials = [[time_step(*step) for step in steps] for _ in range(_TRIALS)]
    *seconds, long = map(min, zip(*trials, strict=True))
    seconds = [min(seconds[index:]) for index in range(len(seconds))]  # More rows are never quicker.
    attention = max(long - seconds[_ROWS.index(_LONG_ROWS)], 0)
    return StepCosts(tuple(seconds), attention / (_LONG_ROWS * context))
