"""A check at load that a route gives the same logits as transformers' own attention."""

import random

import torch
from torch import Tensor

from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.route import Route
from tailrace_executor.engine.routes.step_input import Span, StepInput
from tailrace_rpc.errors import EngineDeadError, describe

_LENGTH = 12
_TOKENS_PER_BLOCK = 4
_BLOCK_TABLES = ([4, 0, 2], [1, 5, 3])  # One for each sequence, out of order on purpose.
# The (start, stop) of both sequences in each of two steps. The second step mixes a prefill chunk with a decode.
_STEPS = ([(0, 5), (0, _LENGTH - 1)], [(5, _LENGTH), (_LENGTH - 1, _LENGTH)])


class Probe:
    """Holds the reference logprobs of two random sequences. Make it before a route changes the model's modules."""

    def __init__(self, model: StockModel) -> None:
        pick = random.Random(0)
        self._sequences = [[pick.randrange(model.vocab_size) for _ in range(_LENGTH)] for _ in _BLOCK_TABLES]
        self._reference = model.reference_logits(self._sequences).flatten(0, 1).log_softmax(-1).cpu()
        # 16-bit rounding alone moves logits by a few percent, so in 16 bits the probe finds only gross faults.
        self._tolerance = 1e-3 if model.dtype == torch.float32 else 0.25

    def find_problem(self, route: Route, model: StockModel, shapes: list[LayerShape]) -> str:
        """Says what is wrong with the route, or returns an empty string."""
        cache = KvCache(shapes, sum(map(len, _BLOCK_TABLES)), _TOKENS_PER_BLOCK, model.dtype, model.device)
        try:
            logprobs = self._run(route, cache).log_softmax(-1).cpu()
            error = float((logprobs - self._reference).std() / self._reference.std())
        except EngineDeadError:
            raise
        except Exception as failure:
            return f"it cannot run a packed batch ({describe(failure)})"
        if error <= self._tolerance:
            return ""
        return f"its logits in a packed, chunked batch differ from separate runs, by {error:.2g} of their spread"

    def _run(self, route: Route, cache: KvCache) -> Tensor:
        """All logits of the first sequence, then all of the second."""
        first: list[Tensor] = []
        second: list[Tensor] = []
        for ranges in _STEPS:
            spans = [Span(start, stop, table) for (start, stop), table in zip(ranges, _BLOCK_TABLES, strict=True)]
            tokens: list[int] = []
            for span, sequence in zip(spans, self._sequences, strict=True):
                tokens += sequence[span.start : span.stop]
            logits = route.forward(cache, StepInput(tokens, spans, list(range(len(tokens)))), lambda: None)
            boundary = spans[0].stop - spans[0].start
            first.append(logits[:boundary])
            second.append(logits[boundary:])
        return torch.cat(first + second)
