"""What a worker says as it stops, and that it does stop, whatever its engine does."""

import contextlib
import re
import subprocess

import pytest

from tailrace import LLM, SamplingParams
from tests.helpers import FOREVER, ROOT, TAILRACE, running, script
from tests.serving import Server, scripted_flags


@contextlib.contextmanager
def busy_server(*flags, requests=1, transport="zmq"):
    command = [TAILRACE, "serve", "--listen", "127.0.0.1:0", *scripted_flags(pace=0.01), *flags]
    with running(*command, cwd=ROOT, stderr=subprocess.PIPE) as process:
        server = Server(process, "", [])
        address = server.read_until("Listening").split()[-1]
        server.read_until("  grpcurl")
        with LLM.connect(address, transport=transport) as llm:
            params = SamplingParams(max_tokens=FOREVER)
            for output in [llm.generate_async([5], params, streaming=True) for _ in range(requests)]:
                next(output)
            yield server


def stop(server):
    server.process.terminate()
    log = server.process.communicate(timeout=60)[1]
    return server.process.returncode, log


@pytest.mark.parametrize(
    ("engine", "function", "cause"),
    [
        ("RaisingEngine", "close", "close() failed with OSError: the device is busy"),
        ("ExitingEngine", "close", "close() failed with SystemExit"),
        ("HangingEngine", "close", "close() did not return in time"),
        ("GilHoldingEngine", "close", "Timeout"),
        ("UnabortableEngine", "abort", "its engine failed with OSError: the device is busy"),
        ("HealthBreakingEngine", "_stop", "its shutdown failed with TypeError"),
    ],
)
def test_a_shutdown_that_fails_exits_with_the_traceback(engine, function, cause):
    flags = ["--engine", f"tests.closing_engines:{engine}", "--drain-timeout", 0, "--stall-timeout", 2]
    with busy_server(*flags) as server:
        status, log = stop(server)
    assert status == 1 and cause in log and "has stopped" not in log
    assert re.search(rf'File ".*\.py", line \d+,? in {function}\n', log)


def test_one_more_signal_ends_the_wait_for_a_close_that_hangs():
    flags = ["--engine", "tests.closing_engines:HangingEngine"]
    source = """
        from tailrace_executor.worker import lifecycle
        from tailrace_tools.cli import main
        lifecycle._CLOSE_SECONDS = 3600
        main(["serve", "--listen", "127.0.0.1:0", "--stall-timeout", "3600", *sys.argv[1:]])
    """
    with script(source, *scripted_flags(), *flags, stderr=subprocess.PIPE) as process:
        server = Server(process, "", [])
        server.read_until("  grpcurl")
        process.terminate()
        server.read_until("closing")
        status, log = stop(server)
    assert status == 1 and "time.sleep(3600)" in log


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
def test_sigterm_logs_how_many_requests_drain_and_then_the_stop(transport):
    with busy_server("--drain-timeout", 0.2, requests=3, transport=transport) as server:
        status, log = stop(server)
    assert status == 0
    assert re.findall(r"INFO \S+ (.*)", log) == [
        "draining 3 requests, for at most 0.2 s",
        "the drain is over: failing 3 requests",
        "the worker has stopped",
    ]


def test_a_log_level_that_was_asked_for_holds():
    with busy_server("--drain-timeout", 0, "--log-level", "warning") as server:
        status, log = stop(server)
    assert status == 0 and "INFO" not in log


def test_the_sdks_own_worker_stops_quietly():
    source = """
        with scripted_llm(pace=0.01) as llm:
            next(llm.generate_async([5], SamplingParams(max_tokens=FOREVER), streaming=True))
    """
    with script(source, stderr=subprocess.PIPE) as process:
        assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
