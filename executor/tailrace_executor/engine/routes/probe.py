"""A check at load that a route gives the same logits as transformers' own attention.

Rounding activations to 16 or 8 bits moves logits as much as many faults do. A model that rounds them is therefore
checked twice: closely, with float32 math on both sides, and then loosely, as it will run. Both sides have the same
weights, so what quantizing those has cost plays no part.

After some random tokens a real model magnifies rounding fifty times. So the check runs twice with different tokens, and
each position counts with its smaller error. A fault in a route shows with any tokens.
"""

import logging
import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.model.precision import Precision
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.routes.expert_choices import ExpertChoices
from tailrace_executor.engine.routes.float32_math import Float32Math
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.route import Route
from tailrace_executor.engine.routes.step_input import Span, StepInput
from tailrace_executor.engine.routes.stock import StockRoute
from tailrace_executor.engine.routes.torch_attention import TorchAttention
from tailrace_rpc.errors import EngineDeadError, describe

logger = logging.getLogger("tailrace.engine")

# How far the logprobs may be from the reference, as a share of their spread.
_FLOAT32_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.25
_LENGTH, _TRIALS = 12, 2
_TOKENS_PER_BLOCK = 4
_BLOCK_TABLES = ([4, 0, 2], [1, 5, 3])  # One for each sequence, out of order on purpose.
# The (start, stop) of both sequences in each of two steps. The second step mixes a prefill chunk with a decode.
_STEPS = ([(0, 5), (0, _LENGTH - 1)], [(5, _LENGTH), (_LENGTH - 1, _LENGTH)])


class Probe:
    """Holds the reference logprobs of random sequences. Make it before a route changes the model's modules."""

    def __init__(self, model: StockModel) -> None:
        pick = random.Random(0)
        self._sequences = [[pick.randrange(model.vocab_size) for _ in range(_LENGTH)] for _ in _BLOCK_TABLES * _TRIALS]
        self._choices = ExpertChoices(model)
        with self._choices.recording():
            self._reference = self._run_separately(model)
        self._close_reference: Tensor | None = self._reference
        if model.dtype != torch.float32:
            with self._choices.settling():
                self._close_reference = _with_float32_math(lambda: self._run_separately(model))

    def find_problem(
        self,
        route: Route,
        model: StockModel,
        shapes: list[LayerShape],
        precision: Precision,
        without_rounding: Callable[[], AbstractContextManager[None]],
    ) -> str:
        """Says what is wrong with the route, or returns an empty string. See `Packer.without_rounding`."""

        def run(route: Route, dtype: torch.dtype) -> Tensor:
            blocks = sum(map(len, _BLOCK_TABLES))
            cache = KvCache(shapes, blocks, _TOKENS_PER_BLOCK, dtype, model.device, model.mixers.shapes)
            pairs = zip(self._sequences[0::2], self._sequences[1::2], strict=True)
            return torch.cat([self._run_pair(pair, route, cache) for pair in pairs])

        try:
            logprobs = run(route, precision.cache_dtype)
        except (EngineDeadError, torch.OutOfMemoryError):
            raise
        except Exception as failure:
            return f"it cannot run a packed batch ({describe(failure)})"
        with without_rounding():
            if model.dtype != torch.float32:
                # On the stock route this run is about the model's own modules and their sharding, so it leaves out
                # the attention kernel.
                plain = route if route.fused else StockRoute(model, TorchAttention)
                close = _with_float32_math(lambda: run(plain, torch.float32))
            else:
                close = logprobs if precision.is_float32 else run(route, torch.float32)

        if logprobs.isnan().any():
            advice = "; try dtype='bfloat16' or 'float32'" if precision.dtype == torch.float16 else ""
            return f"its logits are not finite{advice}"
        error = _distance(logprobs, self._reference)
        if self._close_reference is not None:
            if close is not None and (distance := _distance(close, self._close_reference)) > _FLOAT32_TOLERANCE:
                return _describe_distance(distance)
            # In 16 bits the reference may be the one that is off: eager attention's scores can overflow float16.
            error = min(error, _distance(logprobs, self._close_reference))
        return _describe_distance(error) if error > _ROUNDED_TOLERANCE else ""

    def _run_separately(self, model: StockModel) -> Tensor:
        return model.reference_logits(self._sequences).flatten(0, 1).log_softmax(-1).cpu()

    def _run_pair(self, pair: tuple[list[int], ...], route: Route, cache: KvCache) -> Tensor:
        """All logprobs of the first sequence, then all of the second."""
        first: list[Tensor] = []
        second: list[Tensor] = []
        for ranges in _STEPS:
            spans = [Span(start, stop, table) for (start, stop), table in zip(ranges, _BLOCK_TABLES, strict=True)]
            tokens: list[int] = []
            for span, sequence in zip(spans, pair, strict=True):
                tokens += sequence[span.start : span.stop]
            with self._choices.settling(route, self._reference_rows(pair, spans)):
                logits = route.forward(cache, StepInput(tokens, spans, list(range(len(tokens)))), lambda: None)
            boundary = spans[0].stop - spans[0].start
            first.append(logits[:boundary])
            second.append(logits[boundary:])
        return torch.cat(first + second).log_softmax(-1).cpu()

    def _reference_rows(self, pair: tuple[list[int], ...], spans: list[Span]) -> list[int]:
        firsts = [self._sequences.index(sequence) * _LENGTH for sequence in pair]
        return [first + at for first, span in zip(firsts, spans, strict=True) for at in range(span.start, span.stop)]


def _with_float32_math(run: Callable[[], Tensor]) -> Tensor | None:
    """Returns None for a model that cannot run this way."""
    try:
        with Float32Math():  # type: ignore[no-untyped-call]
            return run()
    except EngineDeadError:
        raise
    except Exception as failure:  # Such as too little memory for the largest weight in float32.
        logger.warning("the model is checked only for gross faults, since float32 math failed (%s)", describe(failure))
        return None


def _distance(logprobs: Tensor, reference: Tensor) -> float:
    errors = (logprobs - reference).view(_TRIALS, -1, reference.shape[1])
    errors = errors[errors.square().sum(2).argmin(0), torch.arange(errors.shape[1])]  # argmin picks a NaN, if any.
    distance = float(errors.std() / reference.std())
    return math.inf if math.isnan(distance) else distance


def _describe_distance(distance: float) -> str:
    return f"its logits in a packed, chunked batch differ from separate runs, by {distance:.2g} of their spread"
