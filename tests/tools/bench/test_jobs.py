"""The benchmarks of particular jobs run to their tables, on tiny inputs. Their figures are not checked."""

import json

import pytest

from tests.helpers import GPT2
from tests.serving import tailrace

pytestmark = pytest.mark.warm_start


@pytest.mark.parametrize(
    "arguments, title",
    [
        ("distill --documents 1 --tokens 9 --top-k 2 --long-run 10", "Top-k prompt logprobs"),
        ("adapters --dataset d.jsonl --adapters 2 --rank 2", "2 adapters of rank 2"),
        ("guided --schemas s.jsonl --max-tokens 2", "A step of up to 1 requests"),
        ("processors --requests 2 --max-tokens 2", "A logits processor that does nothing"),
        ("speculation --requests 2 --max-tokens 3 --task batch", "with NGram speculation"),
        ("deterministic --dataset d.jsonl", "largest gap"),
        ("watchers --dataset d.jsonl --watchers 2", "cost"),
        ("transfer --transfer-backend ucx --mib 1 --prompt-tokens 9", "handoff, ms"),
        ("update --updates 2 --restarts 1 --cache-tokens 9 --skip-tokenizer-init", "everything asleep"),
        (f"scoring --model {GPT2} --questions 1 --shots 1 --batch-size 2", "hf, batch 2"),
    ],
)
def test_it_runs(tiny_llama, tmp_path, arguments, title):
    (tmp_path / "d.jsonl").write_text(json.dumps({"input_ids": [5, 6], "output_tokens": 2}))
    (tmp_path / "s.jsonl").write_text('{"schema": {"not": {}}}\n{"schema": {}}')
    name, *flags = arguments.split()
    model = GPT2 if name in ("adapters", "guided", "speculation", "watchers") else tiny_llama
    flags += [] if name == "update" else ["--rounds", 1]
    result = tailrace("bench", name, "--model", model, *flags, cwd=tmp_path)
    assert result.returncode == 0 and title in result.stdout, result.stderr
