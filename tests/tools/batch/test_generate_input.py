"""`tailrace generate --input`, as a user runs it."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess

import pytest
from grpc import StatusCode

from tailrace import LLM, Monitor, RequestError, SamplingParams
from tailrace_tools.batch.pacing import Pacer
from tailrace_tools.cli import main
from tailrace_tools.output_files import OutputFile
from tests.engines import VERSIONS
from tests.helpers import ECHO, FOREVER, ROOT, SMOL, TAILRACE, running, wait_until
from tests.serving import scripted_flags, self_signed, serving, tailrace

pytestmark = pytest.mark.warm_start

# What the first release wrote for RELEASE_INPUT. Never update it.
RELEASE_INPUT = [{"prompt": "é b", "id": 1}, {"input_ids": [5, 6], "task_id": "7"}, {"input_ids": [60000]}, "bare"]
RELEASE_OUTPUT = """\
{"task_id": 0, "prompt": "é b", "text": "é b", "output_ids": [2756, 278], "finish_reason": "length"}
{"task_id": 2, "error": "prompt_token_ids holds 60000; token ids are from 0 to 49151"}
{"task_id": 7, "text": "", "output_ids": [5, 6], "finish_reason": "length"}
"""


@pytest.fixture(scope="module")
def address():
    with serving(*scripted_flags(tokenizer=SMOL), "--engine", ECHO) as server:
        yield server.address


class Job:
    """Runs the command in this process, on a running worker."""

    def __init__(self, address, folder, capfd):
        self.address, self._capfd = address, capfd
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def set_rows(self, *rows):
        self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(self, *flags, status=0):
        """Returns standard error. A flag that is given here replaces the usual one."""
        usual = ["--connect", self.address, "--input", self.input, "--output", self.output, "--max-tokens", 2, "--raw"]
        with pytest.raises(SystemExit) as caught:
            main(["generate", *map(str, [*usual, *flags])])
        self.printed, errors = self._capfd.readouterr()
        assert caught.value.code == status, errors
        return errors

    def results(self):
        return sorted(map(json.loads, self.output.read_bytes().splitlines()), key=lambda line: str(line["task_id"]))

    def requests_run(self):
        with Monitor(self.address) as monitor:
            return sum(monitor.get_totals()["finished"].values())

    def files(self):
        return {path.name: path.read_bytes() for path in self.output.parent.iterdir() if path != self.input}


@pytest.fixture
def job(address, tmp_path, capfd):
    job = Job(address, tmp_path, capfd)
    job.set_rows("a", "b", "c")
    return job


def test_messages_go_through_the_chat_template(job):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich"}]
    job.set_rows({"messages": messages}, {"Messages": json.dumps(messages)}, {"prompt": "a", "messages": messages})
    assert "do not affect the results: messages" in job.run("--max-tokens", 40)
    with LLM.connect(job.address) as llm:
        expected = llm.chat(messages, SamplingParams(max_tokens=40)).outputs[0].token_ids
    first, as_text, with_prompt = job.results()
    assert first["output_ids"] == as_text["output_ids"] == expected and "Be brief." in first["text"]
    assert first["messages"] == as_text["messages"] == with_prompt["messages"] == messages
    assert with_prompt["text"] == "a" * 40


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": 1}, "the row needs prompt, messages or input_ids"),
        ({"question": "a", "id": 1}, "the row needs prompt, messages or input_ids; its fields are question, id"),
        ({"Prompt": "", "id": 1}, "the row needs prompt, messages or input_ids; its prompt is empty"),
        ({"messages": "hello"}, "messages must be a list"),
        ({"messages": [{"from": "human", "value": "hi"}]}, "messages[0] must be an object with role"),
        ({"messages": [{"role": "user", "text": "hi"}]}, "messages[0] has no content"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content must be text"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(job, row, message):
    job.set_rows("a", row)
    assert f"in.jsonl, line 2: {message}" in job.run(status=1) and not job.files()


def test_unknown_fields_pass_through_exactly(job):
    extra = {"id": 2**70 + 1, " Größe ": "日本語\u2028\ud83d", "none": None, "empty": "", "deep": {"a": [0.1, True]}}
    colliding = {"text": "mine", "input_text": "also mine", "error": "not a failure"}
    job.set_rows({"prompt": "a", **extra, **colliding}, {"input_ids": [60_000], **extra})
    assert "error as input_error, text as input_input_text" in job.run(status=1)
    done, failed = job.results()
    renamed = {"input_input_text": "mine", "input_text": "also mine", "input_error": "not a failure"}
    result = {"text": "aa", "output_ids": done["output_ids"], "finish_reason": "length"}
    assert done == {"task_id": 0, "prompt": "a", **extra, **renamed, **result}
    assert extra.items() <= failed.items() and "holds 60000" in failed["error"]
    assert "日本語" in job.output.read_text() and "1 of 2 rows are already" in job.run("--resume", status=1)


def test_each_earlier_output_is_kept(job):
    job.output.write_text("first\n")
    job.output.chmod(0o640)
    assert f"kept as {job.output}.1" in job.run()
    second = job.output.read_bytes()
    assert f"kept as {job.output}.2" in job.run()
    assert (job.files()["out.jsonl.1"], job.files()["out.jsonl.2"], len(job.results())) == (b"first\n", second, 3)
    assert job.output.with_name("out.jsonl.1").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize("earlier", [None, '{"task_id": 0, "error": "x"}\n{"task'])
def test_a_model_that_does_not_load_leaves_the_folder_as_it_was(job, flags, earlier):
    if earlier:
        job.output.write_text(earlier)
    before = job.files()
    result = tailrace("generate", "--engine", "nowhere:Engine", "--input", job.input, "--output", job.output, *flags)
    assert result.returncode == 1 and "nowhere" in result.stderr and job.files() == before


def test_resuming_from_every_kind_of_cut(job):
    job.set_rows({"prompt": "é", "task_id": "same"}, {"prompt": "b", "task_id": "same"}, {"input_ids": [5]})
    job.run("--resume")
    whole = job.output.read_bytes()
    end = whole.index(b"\n")
    cuts = [whole[:size] for size in (0, 3, whole.index("é".encode()) + 1, end - 1, end, end + 1, len(whole) - 2)]
    for cut in [*cuts, whole[: end + 1] + bytes(9), whole[:-1], whole]:
        job.output.write_bytes(cut)
        before = job.requests_run()
        job.run("--resume")
        assert sorted(job.output.read_bytes().splitlines(True)) == sorted(whole.splitlines(True))
        assert job.requests_run() - before == 3 - cut.count(b"}") and list(job.files()) == ["out.jsonl"]


def test_the_first_releases_output_resumes_and_its_failed_row_runs_again(job):
    job.set_rows(*RELEASE_INPUT[:2], {"input_ids": [9]}, RELEASE_INPUT[3])
    job.output.write_text(RELEASE_OUTPUT + '{"task_id": 3, "prompt": "ba')
    assert "2 of 4 rows are already" in job.run("--resume")
    assert job.output.read_text().splitlines()[:2] == RELEASE_OUTPUT.splitlines()[::2]
    assert [(line["task_id"], line["output_ids"]) for line in job.results()[1:3]] == [(2, [9, 9]), (3, [82, 522])]
    assert len(job.results()) == 4 and list(job.files()) == ["out.jsonl"]


def test_a_finished_job_needs_no_worker(job):
    job.run()
    assert "3 of 3 rows are already" in job.run("--resume", "--connect", "127.0.0.1:1")


@pytest.mark.parametrize(
    ("before", "after", "field"),
    [
        ("a", "b", "prompt"),
        ({"input_ids": [5]}, {"input_ids": [6]}, "input_ids"),
        ({"input_ids": [5]}, "a", "input_ids"),
        (
            {"messages": [{"role": "user", "content": "a"}]},
            {"messages": [{"role": "user", "content": "b"}]},
            "messages",
        ),
        ({"prompt": "a", "id": 1}, {"prompt": "a", "id": 2}, "id"),
        ({"prompt": "a", "output_tokens": 1}, {"prompt": "a", "output_tokens": 2}, "output_tokens"),
    ],
)
def test_a_finished_row_that_has_changed_stops_a_resume(job, before, after, field):
    job.set_rows(before)
    job.run()
    files = job.files()
    job.set_rows(after, "new")
    assert f"line 1, is the result for task_id 0, but that row's {field} has changed" in job.run("--resume", status=1)
    assert job.files() == files


def test_an_input_that_was_only_saved_again_has_not_changed(job):
    job.set_rows({"task_id": 17, "prompt": "é", "output_tokens": 3, "id": {"a": 1, "b": float("nan")}})
    job.run()
    row = {"id": {"b": float("nan"), "a": 1.0}, "output_tokens": "3", "Prompt": "é", "task_id": 17.0}
    job.input.write_text(json.dumps([row], indent=2, ensure_ascii=False), encoding="utf-16")
    assert "1 of 1 rows are already" in job.run("--resume")


def test_rows_with_ids_can_be_added_removed_and_reordered(job):
    rows = {name: {"task_id": name, "prompt": name} for name in "abcd"}
    job.set_rows(rows["a"], rows["b"], rows["c"])
    job.run()
    job.set_rows(rows["d"], rows["c"] | {"note": "new"}, rows["a"])
    assert "no longer in the input stay there (1)" in job.run("--resume")
    assert [line["text"] for line in job.results()] == ["aa", "bb", "cc", "dd"]
    job.set_rows("z")
    assert "another job's" in job.run("--resume", status=1)


@pytest.mark.parametrize(
    "text", ["my notes", '{"prompt": "a"}\n', '{"task_id": 0, "pro\n{"task_id": 1, "error": ""}\n']
)
def test_a_file_that_is_not_a_jobs_output_is_not_resumed(job, text):
    job.output.write_text(text)
    assert "out.jsonl, line 1: it is not a result" in job.run("--resume", status=1) and job.output.read_text() == text


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_input_cannot_be_the_output_under_any_name(job, link):
    link(job.input, job.output)
    assert "named twice" in job.run("--resume", status=2) and "named twice" in job.run(status=2)


def test_a_symlink_stays_one(job, tmp_path):
    job.output.symlink_to("target")
    job.run()
    job.run()
    job.output.write_text('{"task_id": 0, "error": "x"}\n')
    job.run("--resume")
    assert job.output.is_symlink() and len(job.results()) == 3
    assert set(job.files()) == {"out.jsonl", "target", "target.1"}


def test_streams_are_only_appended_to(job):
    job.output.write_text("earlier\n")
    with job.output.open("a") as appending:  # As a shell's >> does.
        command = [TAILRACE, "generate", "--connect", job.address, "--input", job.input, "--output", "/dev/stdout"]
        subprocess.run(command, stdout=appending, check=True)
    assert job.output.read_text().startswith("earlier\n{") and job.output.read_text().count("\n") == 4
    assert list(job.files()) == ["out.jsonl"]

    job.run("--output", "-")
    assert job.printed.count("\n") == 3
    job.output.unlink(), os.mkfifo(job.output)
    with running("cat", job.output) as reader:
        job.run()
        assert reader.stdout.read().count("\n") == 3
    for stream in (job.output, "/dev/stdout", "-"):
        assert "regular file" in job.run("--resume", "--output", stream, status=2)
    assert "cannot write /dev/full: No space left" in job.run("--output", "/dev/full", status=1)


def test_two_jobs_cannot_share_an_output_even_after_it_was_rewritten(job):
    with OutputFile(job.output) as first:
        first.write(b"one\n")
        assert "another command is writing" in job.run(status=1)
        first.replace([b"two\n"])
        assert "another command is writing" in job.run("--resume", status=1)
        first.write(b"three\n")
    assert job.files() == {"out.jsonl": b"two\nthree\n"}


@pytest.mark.parametrize("flag", ["--model=m", "--max-batch-size=2", "--disable-lora", "--lora-dir=a", "--tp=0"])
def test_flags_that_a_running_worker_would_ignore_are_an_error(job, flag):
    assert flag.partition("=")[0].replace("--tp", "--tensor") in job.run(flag, status=2).rpartition("drop")[2]


def test_connecting_with_tls(job, tmp_path):
    cert, key = self_signed(tmp_path)
    with serving(*scripted_flags(), "--tls-cert", cert, "--tls-key", key) as server:
        job.set_rows({"input_ids": [5]})
        job.run("--connect", server.address, "--tls-ca", cert)
    assert job.results()[0]["output_ids"] == [5, 5]
    assert "go with --connect" in tailrace("generate", "hi", "--tls").stderr


@pytest.mark.cold_start
@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("job", signal.SIGINT, 130),
        ("job", signal.SIGTERM, 130),
        ("job", signal.SIGKILL, -9),
        ("worker", signal.SIGKILL, 1),
    ],
)
def test_finished_rows_survive_and_are_not_run_again(job, victim, number, status):
    quick = [{"input_ids": [5]}, {"input_ids": [6]}]
    job.set_rows(*quick, {"input_ids": [7], "output_tokens": FOREVER})
    with serving(*scripted_flags(pace=0.01)) as server:
        flags = ["--connect", server.address, "--input", job.input, "--output", job.output, "--max-tokens", 2]
        with running(TAILRACE, "generate", *flags, cwd=ROOT, stderr=subprocess.PIPE) as process:
            wait_until(lambda: job.output.exists() and job.output.read_text().count("\n") == 2, 60)
            finished = job.output.read_text()
            (process if victim == "job" else server.process).send_signal(number)
            errors = process.communicate(timeout=60)[1]
    assert process.returncode == status and ("--resume" in errors or status == -9)
    job.set_rows(*quick, {"input_ids": [7]})
    job.run("--resume")
    assert job.output.read_text().startswith(finished)
    assert [line["output_ids"] for line in job.results()] == [[5, 5], [6, 6], [7, 7]]


def test_rows_that_finished_just_before_ctrl_c_are_written(job, monkeypatch):
    write, generate_async, submitted = OutputFile.write, LLM.generate_async, []

    def submit(*arguments, **options):
        submitted.append(generate_async(*arguments, **options))
        return submitted[-1]

    def write_then_interrupt(self, data):
        write(self, data)
        signal.raise_signal(signal.SIGINT)
        for each in submitted:  # They finish before the event loop gets to the signal.
            each.result(20)

    job.set_rows(*({"input_ids": [5], "output_tokens": 3000 + 1000 * number} for number in range(10)))
    monkeypatch.setattr(LLM, "generate_async", submit)
    monkeypatch.setattr(OutputFile, "write", write_then_interrupt)
    job.run(status=130)
    assert len(job.results()) == len(submitted) > 1


def test_a_row_fails_for_lack_of_room_only_if_it_does_not_fit_alone():
    async def run_all(sizes):
        pacer, used = Pacer(), 0

        async def attempt(size):
            nonlocal used
            await asyncio.sleep(0)
            if used + size > 10:
                raise RequestError("full", StatusCode.RESOURCE_EXHAUSTED)
            used += size
            await asyncio.sleep(0.001)
            used -= size

        async def fits(size):
            with contextlib.suppress(RequestError):
                await pacer.run(lambda: attempt(size))
                return True
            return False

        return await asyncio.gather(*map(fits, sizes))

    sizes = [11, 6, 6, 12, 3, 10, 9, 11, 1]
    assert asyncio.run(run_all(sizes)) == [size <= 10 for size in sizes]


def test_a_job_keeps_to_the_workers_limit_on_queued_tokens(tmp_path, capfd):
    with serving(*scripted_flags(pace=0.002), "--max-queued-tokens", 350) as server:
        job = Job(server.address, tmp_path, capfd)
        job.set_rows(*({"input_ids": [row] * 100} for row in range(20)))
        job.run()
    assert sorted(line["output_ids"] for line in job.results()) == [[row, row] for row in range(20)]


def test_a_result_of_updated_weights_has_their_version_unless_the_row_has_that_field(job):
    job.set_rows({"input_ids": [5, VERSIONS[3]]})
    job.run()
    assert job.results()[0]["weight_version"] == 3
    job.set_rows({"input_ids": [5, VERSIONS[3]], "weight_version": "mine"})
    assert "do not affect the results: weight_version" in job.run()
    assert job.results()[0]["weight_version"] == "mine" and "1 of 1 rows are already" in job.run("--resume")
    job.set_rows({"input_ids": [5, 6]})
    job.run()
    assert "weight_version" not in job.results()[0]
