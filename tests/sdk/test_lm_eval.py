"""The harness gives the same scores with Tailrace as with its own `hf` back end."""

import json
import subprocess
import sys

import pytest
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tailrace import LLM
from tailrace.lm_eval import TailraceLM
from tests.helpers import GPT2

pytestmark = pytest.mark.warm_start

LENGTH = 48  # Short, so that few-shot prompts are cut and long texts take several windows.
DOCUMENTS = [
    ("What is the capital of France?", ["Paris", "London", "the city of Rome", "a small village in Wales"], 0),
    ("Which animal barks?", ["a cat", "a dog", "fish", "bird"], 1),
    ("What do mills grind?", ["water", "stones and sand", "grain", "nothing at all, ever"], 2),
    ("Thank you very", ["little", "café", "soon", "much"], 3),
]
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 3,
    },
    "lastword": {"output_type": "loglikelihood", "doc_to_target": " {{choices[label]}}", "target_delimiter": ""},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "story"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": [" is", "."], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [
        {"text": text, "choices": choices, "label": label, "story": f"{text} " * 12}
        for text, choices, label in DOCUMENTS
    ]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "text"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task | {"task": name}))
    return folder


@pytest.fixture(autouse=True)
def no_usage_reports(monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def evaluate(model, folder):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)


@pytest.fixture(scope="module")
def reference():
    return HFLM(GPT2, device="cpu", dtype="float32", max_length=LENGTH)


def flat(value):
    return [each for part in value for each in flat(part)] if isinstance(value, list | tuple) else [value]


def test_every_kind_of_request_scores_as_with_hf(folder, reference):
    with LLM(GPT2, max_seq_len=LENGTH, device="cpu") as llm:
        ours, theirs = evaluate(TailraceLM(llm), folder), evaluate(reference, folder)
        with pytest.raises(ValueError, match="a continuation must have from 1"):
            TailraceLM(llm).loglikelihood([Instance("loglikelihood", {}, ("Hel", "lo"), 0)])
        with pytest.raises(ValueError, match="num_beams=4 is not supported"):
            TailraceLM(llm).generate_until(
                [Instance("generate_until", {}, ("Hi", {"num_beams": 4, "max_gen_toks": 2}), 0)]
            )
    for name in TASKS:
        answers = [flat([sample["resps"] for sample in each["samples"][name]]) for each in (ours, theirs)]
        assert len(answers[0]) >= len(DOCUMENTS) and answers[0] == pytest.approx(answers[1], abs=2e-3)
        for metric, value in theirs["results"][name].items():
            assert isinstance(value, str) or ours["results"][name][metric] == pytest.approx(value, rel=1e-3)
    assert ours["results"]["lastword"]["acc,none"] == 0.25


# `python -m tailrace.lm_eval`, except that the harness does not index its own thousands of task files.
HARNESS = """
import functools, runpy
from lm_eval.tasks import TaskManager
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
runpy.run_module("tailrace.lm_eval", run_name="__main__", alter_sys=True)
"""


def test_the_harness_command_knows_the_model(folder):
    command = [sys.executable, "-c", HARNESS, "--model", "tailrace", "--model_args", f"pretrained={GPT2}"]
    command += ["--tasks", str(folder / "lastword.yaml")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "0.25" in result.stdout, result.stderr
