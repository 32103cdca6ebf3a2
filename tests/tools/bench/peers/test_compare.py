"""`tailrace bench compare`, on a tiny model."""

import re
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from tailrace_tools.bench.peers.compare import compare
from tests.helpers import is_gone, running, wait_until
from tests.serving import TAILRACE, tailrace
from tests.tools.bench.serving.test_throughput import write_rows

pytestmark = pytest.mark.warm_start


def write_program(path, command):
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def llama_flags(write_gguf, tmp_path):
    script = Path(__file__).with_name("scripted_llama_server.py")
    server = write_program(tmp_path / "llama-server", f"exec {sys.executable} {script}")
    return ["--llama-server", server, "--gguf", write_gguf("Q8_0")]


def tables(output):
    """Each table's rows by its title. A row is its cells that are not empty, by its engine and precision."""
    found = {}
    for title, body in re.findall(r"^(\S.*?) *\n *\n.*\n ─+ *\n((?: +\S.*\n)+)", output, re.MULTILINE):
        rows = (re.split(r" {2,}", line.strip()) for line in body.splitlines())
        found[title] = {f"{engine} {precision}": cells for engine, precision, *cells in rows}
    return found


def test_each_precision_has_a_speed_a_share_of_the_limit_and_a_divergence(letter_model, tmp_path):
    rows = write_rows(tmp_path, ([5, 6, 7], 9), ([8] * 20, 4))
    precisions = ["--precision=float32", "--precision=bfloat16"]
    result = tailrace("bench", "compare", "--model", letter_model, *rows, *precisions, "--rounds", 2)
    assert result.returncode == 0, result.stderr
    speeds = tables(result.stdout)["Output tokens per second on d.jsonl"]
    # The checkpoint is in float32, so transformers' default does not run a second time under that name.
    others = ["logits float32", "in-process float32", "transformers float32 (default)", "transformers bfloat16"]
    assert list(speeds) == ["tailrace float32", "tailrace bfloat16", *others]
    assert all(cells[2].endswith("%") for cells in speeds.values())
    assert all(cells[-1] == "2 of 2" for name, cells in speeds.items() if " float32" in name)
    assert float(speeds["tailrace float32"][3]) < 1e-8 < float(speeds["tailrace bfloat16"][3])
    ratios = tables(result.stdout)["Tailrace's speedup on d.jsonl"]
    assert list(ratios) == others and re.fullmatch(r"\* \d+\.\d\dx", ratios["transformers float32 (default)"][0])
    assert re.search(r"Hardware limit.* [1-9]\d* tokens/s in float32, [1-9]\d* tokens/s in bfloat16", result.stdout)


def test_a_peer_that_is_too_slow_or_fails_is_reported_and_the_rest_go_on(letter_model, llama_flags, tmp_path):
    (tmp_path / "slow.jsonl").write_text('{"input_ids": [5], "output_tokens": 9}\n')
    flags = ["--dataset", tmp_path / "slow.jsonl", *write_rows(tmp_path, ([5], 2)), *llama_flags]
    flags += ["--vllm-python", write_program(tmp_path / "python", "echo no such module >&2; exit 1")]
    flags += ["--only=llama.cpp", "--only=vllm", "--skip=vllm:float32", "--time-limit=1.5", "--rounds=1"]
    result = tailrace("bench", "compare", "--model", letter_model, *flags)
    assert result.returncode == 0, result.stderr
    slow, quick = (tables(result.stdout)[f"Output tokens per second on {name}.jsonl"] for name in ("slow", "d"))
    assert list(slow) == ["tailrace float32", "vllm bfloat16 (default)", "llama.cpp Q8_0"]
    assert slow["vllm bfloat16 (default)"] == ["failed"] and "vllm bfloat16 failed: no such module" in result.stdout
    assert slow["llama.cpp Q8_0"] == ["did not finish"] and "in 1.5 s, so it is below 6.0 tokens/s" in result.stdout
    assert re.fullmatch(r"0\.\d+w", quick["llama.cpp Q8_0"][3]) and "llama.cpp Q8_0 ran with slots=1" in result.stdout


def test_stopped_contenders_end_when_the_command_is_killed(letter_model, llama_flags, tmp_path):
    flags = [*write_rows(tmp_path, ([5], 9)), *llama_flags, "--only=llama.cpp", "--skip=accuracy"]
    command = [TAILRACE, "bench", "compare", "--model", letter_model, *flags]
    with running(*command) as process:
        assert any(line.startswith("CPU:") for line in process.stdout)
        family = psutil.Process(process.pid).children(recursive=True)
        assert any(each.status() == psutil.STATUS_STOPPED for each in family)
        process.kill()
        wait_until(lambda: all(is_gone(each.pid) for each in family))


def test_a_failure_of_tailrace_ends_the_command_with_its_cause(letter_model, tmp_path):
    flags = [*write_rows(tmp_path, ([5], 2)), "--kernels=none", "--skip=accuracy"]
    result = tailrace("bench", "compare", "--model", letter_model, *flags)
    assert result.returncode == 1 and re.search(r"(?s)tailrace failed.*kernels='none' is unknown", result.stderr)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--skip=tailrace", "'tailrace' is not one of logits"),
        ("--only=openvino", "openvino is not in this comparison"),
        ("--skip=transformers:int8", "which has tailrace:auto"),
        (f"--openvino-python={sys.executable}", "--openvino-python needs --gguf"),
    ],
)
def test_usage_errors(letter_model, tmp_path, flag, message):
    result = CliRunner().invoke(compare, ["--model", letter_model, *map(str, write_rows(tmp_path, ([5], 2))), flag])
    assert result.exit_code == 2 and message in result.output
