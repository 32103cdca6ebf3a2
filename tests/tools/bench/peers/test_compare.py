"""`tailrace bench compare`, on a tiny model."""

import re

import pytest

from tests.helpers import GPT2
from tests.serving import tailrace
from tests.tiny_models import save_tiny_model
from tests.tools.bench.serving.test_throughput import write_rows

pytestmark = pytest.mark.warm_start


def test_every_contender_gives_the_same_outputs_and_a_ratio(tmp_path):
    from transformers import AutoTokenizer

    model = save_tiny_model("llama", tmp_path / "model")
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(model)
    rows = write_rows(tmp_path, ([5, 6, 7], 9), ([8] * 20, 4))
    result = tailrace("bench", "compare", "--model", model, *rows, "--rounds", 2)
    assert result.returncode == 0, result.stderr
    names = re.findall(r"^ +(\S+) .* \d+\.\d\dx .* 2 of 2", result.stdout, re.MULTILINE)
    assert names == ["tailrace", "logits", "in-process", "transformers"]
    assert re.search(r"Hardware limit.* [1-9]\d* tokens/s", result.stdout)


def test_a_contender_that_fails_is_named_with_its_cause(tmp_path):
    result = tailrace("bench", "compare", "--model", GPT2, *write_rows(tmp_path, ([5], 2)), "--kernels", "none")
    assert result.returncode == 1 and re.search(r"(?s)tailrace failed.*kernels='none' cannot run", result.stderr)
