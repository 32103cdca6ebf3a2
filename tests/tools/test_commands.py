import re

import pytest

from tests.helpers import GPT2
from tests.serving import tailrace

pytestmark = pytest.mark.warm_start

TIMING = r"\[(\d+) tokens, time to first token \d+ ms, \d+\.\d tokens/s\]\n"


def test_generate_uses_the_chat_template_unless_raw():
    chat = tailrace("generate", "What is the capital of France?", "--max-tokens", "12")
    raw = tailrace("generate", "--raw", "-", "--max-tokens", "2", input="The capital of France is")
    assert chat.stdout.startswith("The capital of France is Paris") and re.search(TIMING + "$", chat.stderr)
    assert raw.stdout == " Paris.\n" and re.search(TIMING, raw.stderr)[1] == "2"


def test_generate_with_a_model_that_has_no_template():
    result = tailrace("generate", "--model", GPT2, "--max-tokens", "1", "one, two, three,")
    assert (result.returncode, result.stdout) == (0, " four\n")


@pytest.mark.cold_start
def test_an_error_is_one_line_and_a_failing_status():
    result = tailrace("generate", "--device", "abacus", "hi")
    assert (result.returncode, result.stderr) == (1, "Error: device must be auto, cpu, cuda or cuda:N, not 'abacus'\n")


def test_bench_transport_reports_every_comparison():
    result = tailrace("bench", "transport", "--rounds", "1")
    assert result.returncode == 0, result.stderr
    assert (
        len(re.findall(r"\d(?:x faster|x slower|x less) +at (?:least|most) \d+x +(?:met|MISSED)", result.stdout)) == 7
    )
    assert "First touch" in result.stdout and "Round trip" in result.stdout


def test_bench_postprocess_reports_the_pool_idle_cpu_and_collections():
    result = tailrace("bench", "postprocess", "--rounds", "1", "--idle-seconds", "1")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"at (?:least 3x|most 1%) +(?:met|MISSED)", result.stdout)) == 4
    assert re.search(r"(?s)Garbage collection.*client +\d+ +\d+\.\d\d", result.stdout)
