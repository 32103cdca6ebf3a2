"""The examples of docs/training.md, each in a process of its own, with tiny models."""

import contextlib
import itertools
import json
import os
import re
import statistics
import string
import subprocess
import sys
import time

import psutil
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tailrace import LLM, GuidedDecodingParams, SamplingParams
from tests import warm_start
from tests.helpers import ROOT, SMOL, is_gone, running, wait_until
from tests.tiny_models import VOCAB, save_tiny_model

pytestmark = pytest.mark.warm_start


def run_example(name, *arguments, **variables):
    command = [sys.executable, str(ROOT / "examples" / name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def numbers(pattern, output):
    return [float(each) for each in re.findall(pattern + r" (\S+?),?\s", output)]


def save_word_model(folder, **changes):
    """A random model whose tokens are words. A few are from the examples' prompts, and half of the rest are numbers."""
    words = ["<pad>", "<unk>", "<end>", "is", "has", "needs", "costs", "My", "A", "Describe", "Tell", "Why", "Write"]
    spellings = zip(itertools.product("0123456789", repeat=3), itertools.product("abcdefghij", repeat=3), strict=True)
    words += ["".join(word) for pair in spellings for word in pair][: VOCAB - len(words)]
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", unk_token="<unk>", eos_token="<end>")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder)
    return save_tiny_model("llama", folder, **changes)


def test_grpo_raises_the_reward_and_its_logprobs_are_the_trainers(tmp_path):
    options = ["--model", save_word_model(tmp_path), "--steps", 10, "--learning-rate", 0.01]
    output = run_example("grpo.py", *options, CI="1")  # TRL reports no run in CI.
    rewards = numbers("reward", output)
    assert len(rewards) == 10 and statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:3]) + 0.2, output
    # Stale weights or raw logprobs would be off by far more.
    assert numbers("gap:", output)[0] < 1e-4
    assert len(re.findall(r" s \(median of 2\)", output)) == 3


def test_on_policy_distillation_lowers_the_kl(tmp_path):
    student, teacher = save_word_model(tmp_path / "student"), save_word_model(tmp_path / "teacher", hidden_size=48)
    options = ["--student", student, "--teacher", teacher, "--steps", 20, "--learning-rate", 0.01]
    output = run_example("distill_on_policy.py", *options)
    before, *after = numbers("held-out KL .*:", output)
    assert len(after) == 2 and all(0 < each < 0.7 * before for each in after), output
    assert numbers("weight version", output) == list(range(1, 21))


def test_a_model_is_at_no_distance_from_itself_as_teacher(tmp_path):
    """This fails if the teacher's rows are out of step with the student's, or are not what its head takes."""
    model = save_word_model(tmp_path)
    output = run_example("distill_on_policy.py", "--student", model, "--teacher", model, "--steps", 0)
    assert numbers("held-out KL .*:", output) == [0, 0, 0]


def watch(program):
    """Until it exits, notes the command lines of its descendants, and the addresses on which they have sockets."""
    commands, addresses = {}, set()
    while program.poll() is None:
        for process in psutil.Process(program.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if command := " ".join(process.cmdline()):
                    commands[process.pid] = command
                addresses |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
        time.sleep(1)
    return commands, addresses


@pytest.mark.cold_start  # Ray sets up its processes between fork and exec.
def test_ray_labels_as_one_worker_does_on_loopback_and_leaves_no_worker(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    # A random model heeds little but its last token, so the prompt is cut to end with the review.
    tokenizer.chat_template = "{{ messages[-1].content.splitlines()[0] }}"
    tokenizer.save_pretrained(tmp_path / "model")
    model = save_tiny_model("llama", tmp_path / "model", vocab_size=len(tokenizer))
    texts, too_long = [f"I give it {grade}" for grade in string.ascii_uppercase], "word " * 300
    (tmp_path / "in.txt").write_text("\r\n".join([*texts, too_long]), "utf-8-sig")  # As Notepad saves it.

    command = [sys.executable, ROOT / "examples/label_with_ray.py", "in.txt", "out", "--model", model]
    with running(*command, cwd=tmp_path) as program:
        commands, addresses = watch(program)
    assert program.returncode == 0
    workers = [pid for pid, command in commands.items() if "-m tailrace_executor.worker" in command]
    assert len(workers) == 2, commands
    wait_until(lambda: all(map(is_gone, workers)))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard/dashboard.py" in command for command in commands.values())

    rows = [json.loads(line) for path in (tmp_path / "out").iterdir() for line in path.read_text().splitlines()]
    (failed,) = (row for row in rows if row["error"])
    assert (failed["text"], failed["model_label"]) == (too_long, "") and len(rows) == len(texts) + 1
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["Positive", "Negative"]))
    with warm_start.enabled(), LLM(model) as llm:
        expected = {text: llm.generate(f"Review: {text}", params).outputs[0].text for text in texts}
    assert set(expected.values()) == {"Positive", "Negative"}
    assert {row["text"]: row["model_label"] for row in rows if row is not failed} == expected
