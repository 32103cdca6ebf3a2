"""The Go library and its Prometheus exporter, against real workers."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tailrace import LLM, SamplingParams
from tailrace_rpc.auth.keys import Key, load_key, write_key
from tests.helpers import FOREVER, ROOT, scripted, wait_until
from tests.serving import need_tool, scripted_flags, self_signed, serving

pytestmark = pytest.mark.warm_start

SHORT_LOG = [*scripted_flags(), "--iter-stats-max-iterations", 8]


def go(*arguments, folder=ROOT / "clients/go", **variables):
    command = [need_tool("go"), *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("go") / "tailrace-exporter"
    go("build", "-o", path, "./cmd/tailrace-exporter")
    return path


@pytest.fixture
def stats_key(tmp_path):
    write_key(load_key().derive(["stats"]), tmp_path / "stats.key")
    return tmp_path / "stats.key"


@dataclass
class Exporter:
    process: subprocess.Popen
    address: str
    log: Path

    def scrape(self):
        """Values by series, without the prefix that all share."""
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=20)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return {series: float(value) for series, value in re.findall(r"^tailrace_(\S+) (\S+)$", text, re.MULTILINE)}

    def reaches(self, expected):
        """None stands for a series that is absent."""

        def now():
            values = self.scrape()
            return {series: values.get(series) for series in expected}

        with contextlib.suppress(AssertionError):  # The comparison below says more than a timeout does.
            wait_until(lambda: now() == expected)
        assert now() == expected

    def logs(self, words):
        wait_until(lambda: words in self.log.read_text())


@pytest.fixture
def exporting(program, stats_key, tmp_path):
    @contextlib.contextmanager
    def start(worker, *flags):
        log = tmp_path / "exporter.log"
        command = [program, "--worker", worker, "--listen", "127.0.0.1:0", "--key-file", stats_key, "--interval=20ms"]
        with (
            log.open("w") as errors,
            subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, stderr=errors, text=True) as process,
        ):
            try:
                serves = re.search(r"http://(\S+)/metrics", process.stdout.readline())
                assert serves, log.read_text()
                yield Exporter(process, serves[1], log)
            finally:
                process.kill()

    return start


def work(server, requests, **options):
    """Runs requests of 3 prompt tokens and 50 output tokens, one at a time, and returns the worker's totals."""
    with LLM.connect(server.address, **options) as llm:
        for _ in range(requests):
            llm.generate([5, 6, 7], SamplingParams(max_tokens=50), use_tqdm=False)
        return llm.get_totals()


def counts_after(requests):
    return {
        "prompt_tokens_total": 3 * requests,
        "generated_tokens_total": 50 * requests,
        'finished_outputs_total{reason="length"}': requests,
        "time_to_first_token_seconds_count": requests,
        "request_latency_seconds_count": requests,
    }


def step_buckets(*all_totals):
    """The cumulative buckets that these instances' histograms make together."""
    histograms = [totals["stepLatency"] for totals in all_totals]
    bounds = [*(f"{bound:g}" for bound in histograms[0]["bounds"]), "+Inf"]
    return {
        f'step_latency_seconds_bucket{{le="{bound}"}}': sum(sum(each["counts"][: place + 1]) for each in histograms)
        for place, bound in enumerate(bounds)
    }


def test_unit_tests():
    # Go's cache of results does not watch files outside the module, such as the vectors.
    go("test", "-count=1", "./...")


@pytest.mark.cold_start
def test_admin_calls_load_reset_and_stop_a_worker():
    with serving() as server:
        variables = {"WORKER_ADDRESS": server.address, "WORKER_CONFIG": json.dumps(scripted())}
        go("test", "-count=1", "-tags=worker", "-run=TestAWorkersLife", ".", **variables)
        assert server.process.wait(20) == 0


def test_the_manuals_program_runs_in_a_module_of_its_own(tmp_path):
    library = ROOT / "clients/go"
    source = re.search(r"```go\n(.*?)```", (library / "README.md").read_text(), re.DOTALL)[1]
    with serving(*SHORT_LOG) as server:
        work(server, 2)
        (tmp_path / "main.go").write_text(source.replace("127.0.0.1:50051", server.address))
        go("mod", "init", "reader", folder=tmp_path)
        go("mod", "edit", "-replace", f"example.com/tailrace={library}", folder=tmp_path)
        go("mod", "tidy", folder=tmp_path)
        assert go("run", ".", folder=tmp_path) == "100 tokens generated\n"


def test_counts_are_exact_across_gaps(exporting):
    with serving(*SHORT_LOG) as server:
        work(server, 2)  # Most of these steps are off the log before the exporter starts.
        with exporting(server.address) as exporter:
            exporter.reaches({"up": 1, **counts_after(2)})
            exporter.process.send_signal(signal.SIGSTOP)
            totals = work(server, 5)
            exporter.process.send_signal(signal.SIGCONT)
            exporter.reaches({"worker_restarts_total": 0, **counts_after(7), **step_buckets(totals)})
            exporter.process.terminate()
            assert exporter.process.wait(20) == 0


@pytest.mark.cold_start
def test_counts_are_exact_across_a_kill_and_restart(exporting):
    with serving(*SHORT_LOG) as first, exporting(first.address) as exporter:
        before = work(first, 2)
        exporter.reaches({"up": 1, "active_sequences": 0, **counts_after(2), **step_buckets(before)})
        first.process.kill()
        first.process.wait()
        exporter.reaches({"up": 0, "active_sequences": None, **counts_after(2)})

        # The successor passes the old totals unseen, so that no count falls to give the restart away.
        exporter.process.send_signal(signal.SIGSTOP)
        with serving(*SHORT_LOG, listen=first.address) as second:
            after = work(second, 3)
            exporter.process.send_signal(signal.SIGCONT)
            exporter.reaches({"up": 1, "worker_restarts_total": 1, **counts_after(5), **step_buckets(before, after)})


def test_gauges_follow_the_load(exporting):
    flags = [*scripted_flags(pace=0.005), "--max-batch-size", 2]
    with serving(*flags) as server, exporting(server.address) as exporter, LLM.connect(server.address) as llm:
        requests = [llm.generate_async([5], SamplingParams(max_tokens=FOREVER)) for _ in range(5)]
        exporter.reaches({"active_sequences": 2, "queued_sequences": 3, "max_active_sequences": 2})
        for request in requests:
            request.abort()
        exporter.reaches(
            {"active_sequences": 0, "queued_sequences": 0, 'finished_outputs_total{reason="cancelled"}': 5}
        )


def test_it_outwaits_an_empty_worker_and_one_with_another_key(exporting, tmp_path):
    write_key(Key.generate(), tmp_path / "other.key")
    with contextlib.ExitStack() as stack:
        with serving() as empty:
            exporter = stack.enter_context(exporting(empty.address))
            exporter.logs("no model")
            exporter.reaches({"up": 0, "generated_tokens_total": None})
        with serving(*SHORT_LOG, listen=empty.address):
            exporter.reaches({"up": 1})
        with serving(*SHORT_LOG, "--key-file", tmp_path / "other.key", listen=empty.address):
            exporter.logs("refuses the key")
            exporter.reaches({"up": 0})
        with serving(*SHORT_LOG, listen=empty.address):
            exporter.reaches({"up": 1, "worker_restarts_total": 1})


def test_tls(exporting, tmp_path):
    certificate, key = self_signed(tmp_path)
    with serving(*SHORT_LOG, "--tls-cert", certificate, "--tls-key", key) as server:
        work(server, 1, tls=certificate)
        with exporting(server.address, "--tls-ca", certificate) as exporter:
            exporter.reaches({"up": 1, **counts_after(1)})
        with exporting(server.address, "--tls") as exporter:
            exporter.logs("unknown authority")
            exporter.reaches({"up": 0})


def test_mistakes_in_the_set_up_are_named(program, stats_key, tmp_path):
    write_key(load_key().derive(["events"]), tmp_path / "events.key")
    write_key(Key.generate(), tmp_path / "other.key")
    (tmp_path / "text").write_text("hello\n")
    with serving(*scripted_flags(), "--disable-iter-perf-stats") as server:
        command = [program, "--worker", server.address, "--listen", "127.0.0.1:0", "--key-file", stats_key]
        for flags, words in [
            (["--key-file", "missing"], "no such file or directory; run `tailrace key derive"),
            (["--key-file", "text"], "key file text: expected one line"),
            (["--key-file", "events.key"], "lacks the stats scope; it has events"),
            (["--key-file", "other.key"], "refuses the key"),
            (["--tls-ca", "text"], "holds no PEM certificate"),
            (["--worker", "127.0.0.1"], "must be HOST:PORT"),
            (["--listen", server.address], "address already in use"),
            (["--interval", "0s"], "--interval must be"),
            ([server.address], "name the worker with --worker"),
            ([], "enable_iter_perf_stats is off"),
        ]:
            done = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True, timeout=20)
            assert done.returncode == 1 and words in done.stderr, (flags, done.stderr)
