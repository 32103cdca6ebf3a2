from functools import partial

import pytest
import torch

from tailrace_executor.engine.model.layers import LayerShape, ScanInput, StateShape
from tailrace_executor.engine.routes.kernels.library import load, usable_builds
from tailrace_executor.engine.routes.kernels.recurrence import KernelStates
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.recurrence import TorchStates
from tailrace_executor.engine.routes.step_input import Span

HEADS, KEY_SIZE, VALUE_SIZE, TOKENS, BLOCK = 4, 9, 70, 150, 80


def in_float64(inputs):
    """The formula of `ScanInput`, token by token."""
    state, outputs = torch.zeros(HEADS, KEY_SIZE, VALUE_SIZE, dtype=torch.float64), []
    for query, key, value, log_decay, gain in zip(*(each.double() for each in inputs[:5]), strict=True):
        query, key = (each.repeat_interleave(2, 0)[:, None] for each in (query, key))
        state *= log_decay.exp()[:, None, None]
        state += gain[:, None, None] * key.mT * (value[:, None] - inputs.subtracts * (key @ state))
        outputs.append((query @ state)[:, 0])
    return torch.stack(outputs)


def in_chunks(make_states, inputs, stops):
    shapes, states = [LayerShape(1, 1, 1, 1, 1, None)], [StateShape((1, 1), (HEADS, KEY_SIZE, VALUE_SIZE))]
    cache = KvCache(shapes, 3, BLOCK, torch.float32, torch.device("cpu"), states)
    cache.matrices[0].fill_(torch.nan)
    outputs = []
    for start, stop in zip([0, *stops], stops, strict=False):
        chunk = ScanInput(*(each[start:stop] for each in inputs[:5]), inputs.subtracts)
        outputs.append(make_states(cache, [Span(start, stop, [2, 0])]).scan(0, chunk))
    return torch.cat(outputs)


@pytest.mark.parametrize("subtracts", [True, False])
@pytest.mark.parametrize("kernels", ["torch", *usable_builds()])
def test_a_scan_agrees_with_float64_however_it_is_cut(kernels, subtracts):
    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, TOKENS, HEADS // 2, KEY_SIZE), dim=-1)
    log_decay = -torch.rand(TOKENS, HEADS) * torch.tensor([0.01, 0.1, 1, 30])
    inputs = ScanInput(
        query, key, torch.randn(TOKENS, HEADS, VALUE_SIZE), log_decay, torch.rand(TOKENS, HEADS), subtracts
    )
    make_states = TorchStates if kernels == "torch" else partial(KernelStates, load(kernels))
    whole, cut = (in_chunks(make_states, inputs, stops) for stops in ([TOKENS], [1, 79, 80, 81, 100, TOKENS]))
    for result in (whole, cut):
        torch.testing.assert_close(result.double(), in_float64(inputs), atol=2e-4, rtol=0)
    assert kernels == "torch" or torch.equal(whole, cut)
