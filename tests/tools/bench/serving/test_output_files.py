"""The files that `tailrace bench` writes never cost the user an earlier one."""

import json

import pytest
import zmq

from tailrace_tools.bench.serving.iterations import open_log
from tests.executor.worker.telemetry.test_vllm_replay import needs_ipv6
from tests.helpers import ROOT
from tests.serving import scripted_flags, tailrace

pytestmark = pytest.mark.warm_start

NAMES = {"--report-json": "report", "--request-json": "requests", "--output-json": "outputs"}
NAMES |= {"--iteration-log": "log", "--plot": "plot.SVG"}


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_benchmark_keeps_earlier_files_and_one_that_cannot_load_touches_none(tmp_path):
    for name in NAMES.values():
        (tmp_path / name).write_text(name)
    before = contents(tmp_path)
    command = ["bench", "latency", *scripted_flags(), *(f"{flag}={tmp_path / name}" for flag, name in NAMES.items())]
    assert "nowhere" in tailrace(*command, "--engine", "nowhere:Engine").stderr and contents(tmp_path) == before

    result = tailrace(*command, cwd=ROOT)
    after = contents(tmp_path)
    assert result.returncode == 0 and result.stderr.count("is kept as") == len(NAMES)
    assert all(after[f"{name}.1"] == name for name in NAMES.values())
    assert json.loads(after["report"])["request_info"]["num_requests"] == 16 and "<svg" in after["plot.SVG"]
    assert after["log"].startswith("{")


def test_so_does_a_trace(tmp_path):
    (tmp_path / "trace").write_text("earlier")
    assert tailrace("bench", "latency", *scripted_flags(), "--trace", tmp_path / "trace", cwd=ROOT).returncode == 0
    assert contents(tmp_path)["trace.1"] == "earlier" and json.loads(contents(tmp_path)["trace"])


def test_so_does_making_a_dataset(tmp_path):
    (tmp_path / "d").write_text("mine")
    command = ["bench", "dataset", "--num-requests", 2, "--output", tmp_path / "d"]
    assert "past the limit of 2,097,152" in tailrace(*command, "--input-tokens", 2_000_000_000).stderr
    assert contents(tmp_path) == {"d": "mine"}
    assert "is kept as" in tailrace(*command).stderr
    assert contents(tmp_path) == {"d.1": "mine", "d": tailrace(*command, "--output", "-").stdout}


@needs_ipv6
def test_the_iteration_log_reaches_an_ipv6_reader():
    with zmq.Context() as context, context.socket(zmq.PULL) as reader:
        reader.ipv6, reader.rcvtimeo = True, 20_000
        with open_log(f"tcp://[::1]:{reader.bind_to_random_port('tcp://[::1]')}", []) as start:
            start()("a line")
        assert reader.recv_string() == "a line"
