"""`tailrace bench throughput` and `latency`, and `generate --input`."""

import itertools
import json
import os
import signal
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import zmq
from matplotlib.image import imread

from tailrace import Monitor
from tailrace_tools.bench.serving.load import Run, Timing, measure, poisson_arrivals
from tailrace_tools.bench.serving.report import build_report, percentiles
from tailrace_tools.datasets.rows import Row
from tests.engines import REFUSE
from tests.helpers import FOREVER, ROOT, SMOL, TAILRACE, scripted_llm, wait_until
from tests.serving import scripted_flags, serving, tailrace, tiny_flags

pytestmark = pytest.mark.warm_start

CLOCKWORK = ["--model", "m", "--engine", "tests.engines:ClockworkEngine", "--skip-tokenizer-init", "--warmup", 0]


def write_rows(folder, *rows):
    records = [row if isinstance(row, dict) else {"input_ids": row[0], "output_tokens": row[1]} for row in rows]
    (folder / "d.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return ["--dataset", folder / "d.jsonl"]


def files(folder):
    return [part for name in ("report", "request", "output") for part in (f"--{name}_json", folder / name)]


def bench(folder, *flags, status=0):
    result = tailrace("bench", *flags, *files(folder), cwd=ROOT)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result, *(json.loads((folder / name).read_text()) for name in ("report", "request", "output"))


def test_the_definitions():
    expected = {"p50": 101, "p90": 181, "p95": 191, "p99": 199, "minimum": 1, "maximum": 200, "average": 100.5}
    assert percentiles(range(200, 0, -1)) == expected
    run = Run(2, timings=[Timing(0, 1, 1.5, 3, 10, 0, 4), Timing(1, 2, 3, 5, 30, 20, 9), Timing(2, 4, 5, 5, 40, 0, 1)])
    with scripted_llm() as llm:
        report = build_report(run, llm.info, "d")
    assert report["request_info"] == pytest.approx(
        {"num_requests": 3, "avg_num_concurrent_requests": 1.5, "avg_input_length": 80 / 3, "avg_output_length": 14 / 3}
    )
    assert report["performance"].pop("request_latency_percentiles_ms")["p50"] == 2000
    assert report["performance"] == {
        "total_latency_ms": 4000,
        "avg_request_latency_ms": 2000,
        "request_throughput_req_s": 0.75,
        "system_output_throughput_tok_s": 3.5,
        "system_total_throughput_tok_s": 23.5,
        "output_throughput_per_user_tok_s": 2,
    }
    streaming = report["streaming_metrics"]
    assert [streaming[key] for key in ("avg_ttft_ms", "avg_tpot_ms", "token_output_speed_tok_s")] == pytest.approx(
        [2500 / 3, 375, 1000 / 375]
    )
    assert report["run"]["cache_hit_rate"] == 0.25


def test_metrics_against_an_engine_with_known_delays(tmp_path):
    result, report, _, _ = bench(tmp_path, "latency", *CLOCKWORK, *write_rows(tmp_path, *[([5], 11)] * 5))
    streaming = report["streaming_metrics"]
    assert 300 <= streaming["ttft_percentiles"]["minimum"] < 345 and 47 < streaming["tpot_percentiles"]["p50"] < 75
    assert 800 <= report["performance"]["request_latency_percentiles_ms"]["minimum"] < 1100
    assert 0.95 < report["request_info"]["avg_num_concurrent_requests"] <= 1
    assert all(word in result.stdout for word in ("TTFT", "TPOT", "p99", "Output tokens/s", "Cache hit rate"))
    assert "5/5" in result.stderr


def test_in_an_open_loop_waiting_for_a_slot_counts(tmp_path):
    rows = [{"input_ids": [5], "output_tokens": 1, "timestamp": stamp} for stamp in (7000, 7200, 7100, 11_000)]
    flags = ["throughput", *CLOCKWORK, *write_rows(tmp_path, *rows), "--concurrency", 1]
    _, _, requests, _ = bench(tmp_path, *flags, "--use-timestamps", "--speed", 2)
    assert [each["task_id"] for each in requests] == [0, 2, 1, 3]
    assert [each["start_ms"] - requests[0]["start_ms"] for each in requests] == pytest.approx([0, 50, 100, 2000])
    assert all(each["ttft_ms"] >= least for each, least in zip(requests, [300, 550, 800, 300], strict=True))
    assert (
        bench(tmp_path, *flags, "--request-rate", 1000)[2][-1]["ttft_ms"]
        > 1150
        > bench(tmp_path, *flags)[2][-1]["ttft_ms"]
    )


def test_poisson_arrivals():
    times = list(itertools.islice(poisson_arrivals(50, seed=1), 20_001))
    gaps = sorted(after - before for before, after in itertools.pairwise(times))
    assert times[-1] == pytest.approx(400, rel=0.03) and gaps[10_000] == pytest.approx(0.6931 / 50, rel=0.04)


def test_the_generator_sleeps_while_it_waits():
    with scripted_llm(pace=0.5) as llm:
        before = time.process_time()
        run = measure(llm, [Row(n, [5], 2) for n in range(3)], 1, iter([0, 0.1, 3]), streaming=True, keep_outputs=False)
        assert len(run.timings) == 3 and time.process_time() - before < 0.1 * run.timings[-1].end


def test_ten_thousand_streams_at_once(tmp_path):
    flags = [*scripted_flags(), "--engine", "tests.engines:GatheringEngine", "--max_batch_size", 10_000]
    flags += ["--iteration_log", tmp_path / "log"]
    _, report, _, _ = bench(tmp_path, "throughput", *flags, *write_rows(tmp_path, *[([5], 50)] * 10_000), "--warmup", 0)
    assert report["request_info"]["num_requests"] == 10_000
    assert max(json.loads(line)["numActiveRequests"] for line in (tmp_path / "log").read_text().splitlines()) == 10_000


@pytest.mark.parametrize("streaming", ["--streaming", "--no-streaming"])
def test_each_row_gets_its_own_length(tmp_path, streaming):
    model, *flags = scripted_flags()[1:]
    dataset = write_rows(tmp_path, *[([100 + n], 1 + 7 * n % 11) for n in range(30)])
    flags += [*dataset, "--concurrency", 4, "--num_requests", 20, "--tp", 1, streaming]
    _, report, _, outputs = bench(tmp_path, "--model", model, "throughput", *flags)
    assert {each["task_id"]: each["output_ids"] for each in outputs} == {
        n: [100 + n] * (1 + 7 * n % 11) for n in range(20)
    }
    assert ("streaming_metrics" in report) == (streaming == "--streaming")
    assert report["request_info"]["avg_num_concurrent_requests"] <= 4


def test_a_sweep_on_a_running_worker_hits_only_within_a_run_and_draws(tmp_path, tiny_llama):
    dataset = write_rows(tmp_path, *[([7] * 8 + [10 + n] * 8, 4) for n in range(6)])
    with serving(*tiny_flags(tiny_llama, blocks=200)) as server:
        flags = ["throughput", "--connect", server.address, "--plot", tmp_path / "p.png"]
        _, reports, requests, _ = bench(tmp_path, *flags, *dataset, "--concurrency", "1,3,-1")
        assert [report["run"]["concurrency"] for report in reports] == [1, 3, -1]
        assert [sorted(each["cached_tokens"] for each in run) for run in requests] == [[0, 8, 8, 8, 8, 8]] * 3
        pixels = (255 * imread(tmp_path / "p.png")[..., :3]).round().astype("uint8")
        colours = set(struct.iter_unpack("3B", pixels.tobytes()))
        assert {(31, 119, 180), (255, 127, 14), (44, 160, 44)} <= colours
        assert bench(tmp_path, *flags)[1]["request_info"]["num_requests"] == 16  # The built-in workload.


@pytest.mark.parametrize("target", ["file", "zmq"])
def test_the_iteration_log_has_every_step(tmp_path, target):
    flags = ["latency", *scripted_flags(), *write_rows(tmp_path, *[([5], 3000)] * 3), "--warmup", 0, "--iteration_log"]
    if target == "file":
        bench(tmp_path, *flags, tmp_path / "log")
        records = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    else:
        with zmq.Context() as context, context.socket(zmq.PULL) as socket:
            socket.rcvtimeo, socket.rcvhwm = 20_000, 0
            bench(tmp_path, *flags, f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")
            records = list(iter(socket.recv_json, {"end": True}))
    assert [record["iter"] for record in records] == list(range(9000))


def test_iterations_that_were_lost_are_an_error(tmp_path):
    flags = [*scripted_flags(), *write_rows(tmp_path, ([5], 3000)), "--iter-stats-max-iterations", 2]
    assert (
        "fell off the worker's log"
        in bench(tmp_path, "latency", *flags, "--iteration-log", os.devnull, status=1)[0].stderr
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(
            ([flag, "missing/x.png"], "cannot write missing/x.png: No such file")
            for flag in ("--iteration_log", "--plot")
        ),
        (["--report_json", "d.jsonl"], "named twice"),
        (["--dataset", "none.jsonl"], "cannot read none.jsonl"),
        (["--use-timestamps"], "d.jsonl, line 1: timestamp is missing"),
        (["--concurrency", "0"], "-1 for no limit"),
        (["--tp", "0"], "tensor_parallel_size must be above 0"),
        (["--connect", "127.0.0.1:1"], "has its model and options already"),
    ],
)
def test_a_bad_path_or_flag_is_found_before_the_model_loads(tmp_path, flags, message):
    dataset = write_rows(tmp_path, ([5], 1))
    result = tailrace("bench", "throughput", *scripted_flags(load_seconds=1000), *dataset, *flags, cwd=tmp_path)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def test_failing_rows_are_grouped_and_the_rest_is_kept(tmp_path):
    dataset = write_rows(tmp_path, ([5], 2), ([60_000], 2), ([REFUSE], 2), ([70_000], 2), ([5], 200), ([6], 2))
    result, report, _, _ = bench(tmp_path, "throughput", *scripted_flags(), *dataset, "--max_seq_len", 100, status=1)
    assert "2 of 6 requests failed (task_id 1, 3): prompt_token_ids holds 60000" in result.stderr
    assert "does not like the prompt" in result.stderr and "ended at 99 of 200 tokens" in result.stderr
    assert (report["request_info"]["num_requests"], report["run"]["num_failed"], len(report["run"]["failures"])) == (
        2,
        4,
        3,
    )


@pytest.mark.cold_start
@pytest.mark.parametrize(("event", "status", "cause"), [("kill", 1, "SIGKILL"), ("ctrl-c", 130, "interrupted")])
def test_a_killed_worker_or_ctrl_c_keeps_what_was_measured(tmp_path, event, status, cause):
    dataset, log = write_rows(tmp_path, ([5], 2), ([6], 2), *[([7], FOREVER)] * 5), tmp_path / "log"
    command = [
        TAILRACE,
        "bench",
        "latency",
        *scripted_flags(pace=0.01),
        *dataset,
        *files(tmp_path),
        "--iteration_log",
        log,
    ]
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: log.exists() and log.read_text().count("\n") > 30)
            (worker,) = psutil.Process(process.pid).children()
            worker.kill() if event == "kill" else process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert process.returncode == status and cause in errors and "Traceback" not in errors
    assert json.loads((tmp_path / "report").read_text())["request_info"]["num_requests"] == 2


@pytest.mark.cold_start
def test_generate_writes_a_files_results_as_they_finish(tmp_path):
    rows = [{"task_id": "slow", "prompt": "a", "output_tokens": FOREVER}, {"prompt": "é b"}, {"input_ids": [60_000]}]
    source, results = write_rows(tmp_path, *rows)[1], tmp_path / "results"
    command = [TAILRACE, "generate", *scripted_flags(0.01, tokenizer=SMOL), "--raw", "--max-tokens", "2"]
    with subprocess.Popen(
        [*command, "--input", source, "--output", results], cwd=ROOT, stderr=subprocess.PIPE
    ) as process:
        try:
            wait_until(lambda: results.exists() and results.read_text().count("\n") == 2, 120)
            process.send_signal(signal.SIGINT)
            assert b"1 of 3 requests failed" in process.communicate(timeout=20)[1] and process.returncode == 130
        finally:
            process.kill()
    failed, done = map(json.loads, results.read_text().splitlines())
    assert failed["task_id"] == 2 and "holds 60000" in failed["error"]
    assert (done["task_id"], done["prompt"], done["text"], done["finish_reason"]) == (1, "é b", "é b", "length")
    assert "named twice" in tailrace("generate", "--input", source, "--output", source).stderr


@pytest.mark.cold_start
def test_a_worker_that_dies_between_arrivals_is_noticed(tmp_path):
    rows = [{"input_ids": [5], "output_tokens": 1, "timestamp": stamp} for stamp in (0, 3_600_000)]
    with serving(*scripted_flags()) as server, Monitor(server.address) as monitor, ThreadPoolExecutor(1) as pool:
        flags = ["--connect", server.address, *write_rows(tmp_path, *rows), "--use-timestamps", "--warmup", 0]
        running = pool.submit(bench, tmp_path, "throughput", *flags, status=1)
        wait_until(lambda: monitor.get_totals()["finished"]["length"])
        server.process.terminate()
        result, report, _, _ = running.result(30)
    assert "is gone" in result.stderr and report["request_info"]["num_requests"] == 1


@pytest.mark.cold_start
@pytest.mark.parametrize("event", ["ctrl-c", "closed pipe"])
def test_what_happens_between_runs_does_not_cost_the_files(tmp_path, event):
    command = [TAILRACE, "bench", "latency", *scripted_flags(pace=0.002), "--concurrency", "8,4,1", *files(tmp_path)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT) if event == "ctrl-c" else process.stdout.close()
        assert process.wait(60) == 130 or event != "ctrl-c"
    assert json.loads((tmp_path / "report").read_text())[0]["request_info"]["num_requests"] == 16


def test_a_concurrency_that_the_worker_cannot_take_is_refused():
    result = tailrace("bench", "latency", *scripted_flags(), "--concurrency", 9, "--max-queued-requests", 8, cwd=ROOT)
    assert result.returncode == 2 and "max_queued_requests, 8" in result.stderr


def test_with_no_concurrency_limit_it_keeps_to_the_workers_limit_on_queued_tokens(tmp_path):
    (tmp_path / "d.jsonl").write_text(f"{json.dumps({'input_ids': [5] * 1000, 'output_tokens': 20})}\n" * 30)
    flags = ["--dataset", tmp_path / "d.jsonl", "--max-queued-tokens", 5000]
    result = tailrace("bench", "throughput", *scripted_flags(pace=0.001), *flags, cwd=ROOT)
    assert result.returncode == 0 and "30 of 30" in result.stdout, result.stderr
