"""`tailrace bench accuracy`, on a tiny model."""

import math
import re

import pytest
import torch
from click.testing import CliRunner

from tailrace_tools.bench.accuracy.command import accuracy
from tailrace_tools.bench.accuracy.divergence import compare_logits
from tests.serving import tailrace

pytestmark = pytest.mark.warm_start


def test_divergence_is_from_the_reference_and_ignores_a_shift_of_the_logits():
    reference = torch.tensor([[0.6, 0.4, 0.0], [0.1, 0.2, 0.7]]).log()
    other = torch.tensor([[0.2, 0.7, 0.1], [0.1, 0.2, 0.7]]).log() + 3
    expected = 0.6 * math.log(0.6 / 0.2) + 0.4 * math.log(0.4 / 0.7)
    assert compare_logits(reference, other) == (pytest.approx(expected), 1)


def test_fewer_bits_diverge_more_and_another_models_file_gets_no_figure(letter_model, write_gguf, tmp_path):
    (tmp_path / "text").write_text("The wheel turned on a Tuesday in April. " * 10)  # Longer than the context.
    files = [write_gguf("Q8_0"), write_gguf("Q4_0"), write_gguf("F16", scale=-1), tmp_path / "text"]
    flags = ["--precision=float32", "--precision=bfloat16", *(f"--gguf={file}" for file in files)]
    result = tailrace("bench", "accuracy", "--model", letter_model, "--text", tmp_path / "text", *flags)
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"^ +(?:tailrace|GGUF weights) +(\S+) .* (\S+) +\S+% *$", result.stdout, re.MULTILINE)
    kl = {precision: float(figure) for precision, figure in rows}
    assert list(kl) == ["float32", "bfloat16", "Q8_0", "Q4_0"] and "400 tokens" in result.stdout
    assert kl["float32"] < 1e-8 < kl["bfloat16"] < kl["Q4_0"] and 1e-8 < kl["Q8_0"] < kl["Q4_0"] / 10
    assert re.search(r"F16x-1.gguf: its \S+ is not a rounding", result.stdout)
    assert f"No KL divergence for {tmp_path / 'text'}: text is not a GGUF file" in result.stdout


def test_a_gguf_file_is_no_reference(write_gguf):
    result = CliRunner().invoke(accuracy, ["--model", str(write_gguf("Q8_0"))])
    assert result.exit_code == 1 and "needs the original model" in result.output


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (b" \n", [], "is empty"),
        (b"\xef\xbb\xbf\r\n", [], "is empty"),
        (b"\xff", [], "is not UTF-8"),
        (b"a", ["--precision=float32", "--dtype=bfloat16"], "both choose the precision"),
    ],
)
def test_usage_errors(tmp_path, text, flags, message):
    (tmp_path / "text").write_bytes(text)
    result = CliRunner().invoke(accuracy, ["--text", str(tmp_path / "text"), *flags])
    assert result.exit_code == 2 and message in result.output
