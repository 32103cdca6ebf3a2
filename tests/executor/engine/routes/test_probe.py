"""The check at load tells a fault in a route from a model's sensitivity to some tokens."""

import pytest

from tailrace import LoadError
from tailrace_executor.engine.routes.stock import StockRoute
from tests.executor.engine.model.test_models import make_engine


def test_an_error_counts_only_if_other_tokens_give_it_too(tiny_llama, monkeypatch):
    forward, wrong_tokens = StockRoute.forward, []

    def with_one_wrong_row(route, cache, step, *more):
        logits = forward(route, cache, step, *more)
        if step.spans[0].start == 0 and len(wrong_tokens) < limit:
            wrong_tokens.append(step.tokens[1])
            logits[1] *= 2
        return logits

    monkeypatch.setattr(StockRoute, "forward", with_one_wrong_row)
    limit = 1
    make_engine(tiny_llama, kernels="torch")
    limit = 3
    with pytest.raises(LoadError, match="differ from separate runs"):
        make_engine(tiny_llama, kernels="torch")
    assert wrong_tokens[0] == wrong_tokens[1] != wrong_tokens[2]
