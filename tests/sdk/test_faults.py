"""Kills, stops, stalls, forks and shortages, with real processes and signals."""

import contextlib
import gc
import json
import os
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from grpc import StatusCode

from tailrace import LLM, EngineDeadError, LoadError, RequestError, SamplingParams
from tests.engines import HANG, LONG_PREFILL
from tests.helpers import (
    FOREVER,
    arenas,
    idle_stats,
    is_gone,
    names_held,
    script,
    scripted_llm,
    still_there,
    wait_until,
)
from tests.serving import health, scripted_flags, serving

ENDLESS = SamplingParams(max_tokens=FOREVER)

CALLER = """
    from tests.engines import LONG_PREFILL
    stage = sys.argv[1]
    functions = {"f": "tests.slow_import:whoami" if stage == "loading" else "tests.post_processors:whoami"}
    try:
        print("loading")
        with scripted_llm(pace=0.01, num_postprocess_workers=1, post_processors=functions) as llm:
            if stage != "idle":
                prompt = [LONG_PREFILL, 3] if stage in ("prefill", "shutdown") else [5]
                params = SamplingParams(max_tokens=3000, return_generation_logits=True)
                output = llm.generate_async(prompt, params, streaming=True, postproc_params=PostprocParams("f"))
                next(output) if stage == "decode" else time.sleep(0.2)
            print(stage)
            if stage == "idle":
                sys.stdin.readline()
                llm.generate([5], postproc_params=PostprocParams("f"))
            elif stage != "shutdown":
                output.result()
        print("finished")
    except TailraceError as error:
        print(type(error).__name__, error)
"""


@pytest.mark.parametrize("stage", ["loading", "idle", "prefill", "decode", "shutdown"])
@pytest.mark.parametrize("victim", ["caller", "worker", "postprocess worker"])
def test_sigkill_of_each_process_at_each_stage(victim, stage):
    with script(CALLER, stage, stdin=subprocess.PIPE) as program:
        while program.stdout.readline() != stage + "\n":
            assert program.poll() is None
        caller = psutil.Process(program.pid)
        worker, helper = wait_until(lambda: len(family := caller.children(recursive=True)) == 2 and family)
        names = names_held(caller, worker, helper)
        {"caller": caller, "worker": worker, "postprocess worker": helper}[victim].kill()
        if victim != "postprocess worker":
            wait_until(lambda: is_gone(worker.pid) and is_gone(helper.pid), 2)
        elif stage == "idle":
            wait_until(lambda: [child for child in worker.children() if child != helper])
        if victim != "caller":
            said = program.communicate("\n", timeout=20)[0]
            if stage == "shutdown" or (victim, stage) == ("postprocess worker", "idle"):
                assert said == "finished\n"
            else:
                kind = (
                    "EngineDeadError" if victim == "worker" else "LoadError" if stage == "loading" else "RequestError"
                )
                assert said.startswith(kind) and "SIGKILL" in said
            assert program.returncode == 0 and is_gone(worker.pid)
    wait_until(lambda: not still_there(names), 2)
    assert names or stage in ("starting", "loading")


def test_a_stuck_step_fails_health_and_every_kind_of_waiter():
    with serving(*scripted_flags(), "--stall-timeout", 1) as server, contextlib.ExitStack() as stack:
        local, remote = (stack.enter_context(LLM.connect(server.address, transport=each)) for each in ("zmq", "grpc"))
        outputs = [local.generate_async([HANG]), remote.generate_async([5], ENDLESS)]
        for output in outputs:
            with pytest.raises(EngineDeadError, match=r"no progress for stall_timeout \(1 s\)"):
                output.result(20)
        assert [health(server.address, service) for service in ("", "readiness", "liveness")] == [False] * 3
        server.process.terminate(), server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0


@pytest.mark.parametrize("fault", ["stuck", "stopped"])
def test_an_owned_worker_that_is_stuck_or_stopped_fails_its_waiters_and_is_ended(fault):
    with scripted_llm(pace=0.01, stall_timeout=1) as llm, ThreadPoolExecutor(1) as pool:
        llm.get_kv_cache_events()
        reader = pool.submit(llm.get_kv_cache_events, None)
        output = llm.generate_async([HANG if fault == "stuck" else 5], ENDLESS)
        if fault == "stopped":
            os.kill(llm.info.pids[0], signal.SIGSTOP)
        with pytest.raises(EngineDeadError, match=fault):
            output.result(20)
        assert isinstance(reader.exception(20), EngineDeadError)
        wait_until(lambda: is_gone(llm.info.pids[0]))


def test_shutdown_ends_a_stopped_worker():
    with scripted_llm() as llm:
        os.kill(llm.info.pids[0], signal.SIGSTOP)
    assert is_gone(llm.info.pids[0])


def test_a_long_honest_prefill_is_not_a_stall():
    with scripted_llm(stall_timeout=1, num_postprocess_workers=1) as llm:
        pids = llm.info.pids
        assert llm.generate([LONG_PREFILL, 4]).finished and llm.info.pids == pids


def test_a_caller_that_is_paused_keeps_its_worker_and_its_stream():
    source = """
        llm = scripted_llm(pace=0.01, stall_timeout=1)
        output = llm.generate_async([5], SamplingParams(max_tokens=200))
        os.kill(os.getpid(), 19)
        print(output.result().outputs[0].length)
        time.sleep(1.5)
        print(llm.generate([6]).outputs[0].length)
    """
    with script(source) as program:
        wait_until(lambda: psutil.Process(program.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(4)
        program.send_signal(signal.SIGCONT)
        assert program.communicate(timeout=30)[0] == "200\n32\n"


ATTACHED = """
    llm = LLM.connect(sys.argv[1], transport=sys.argv[2])
    kept = llm.generate([5] * 100, SamplingParams(return_context_logits=True))
    params = SamplingParams(max_tokens=FOREVER, logprobs=100)
    outputs = [llm.generate_async([5], params, streaming=True) for _ in range(4)]
    for output in outputs:
        next(output)
    print("running")
    try:
        outputs[0].result()
    except TailraceError as error:
        print(error)
"""


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
def test_an_attached_client_that_dies_frees_its_requests_and_memory(transport):
    with serving(*scripted_flags(pace=0.001)) as server, LLM.connect(server.address) as other:
        with script(ATTACHED, server.address, transport) as program:
            assert program.stdout.readline() == "running\n"
            running = other.generate_async([7], SamplingParams(max_tokens=500))
        assert running.result().outputs[0].token_ids == [7] * 500
        idle_stats(other)
        wait_until(lambda: not other.get_totals()["logitsBytes"])
        assert other.get_totals()["finished"]["cancelled"] == 4
        wait_until(lambda: len(arenas(server.process.pid)) == 1 + (transport == "grpc"))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_attached_client_that_stops_reading_loses_its_requests_and_holds_up_nobody(workers):
    flags = ["--max-unread-bytes", 1 << 20, "--num-postprocess-workers", workers, "--post-processor=f=json:dumps"]
    with serving(*scripted_flags(pace=0.001), *flags) as server, LLM.connect(server.address) as other:
        source = ATTACHED.replace("streaming=True", "postproc_params=PostprocParams('f')").replace(
            "next(output)", "time.sleep(0.1)"
        )
        with script(source, server.address, "zmq") as program:
            assert program.stdout.readline() == "running\n"
            program.send_signal(signal.SIGSTOP)
            assert other.generate([7], SamplingParams(max_tokens=200)).outputs[0].length == 200
            idle_stats(other)
            program.send_signal(signal.SIGCONT)
            assert "max_unread_bytes" in program.communicate(timeout=30)[0]


def test_a_stopped_client_is_detached_by_keepalive():
    with serving(*scripted_flags(pace=0.05)) as server, LLM.connect(server.address) as other:
        with script(ATTACHED, server.address, "zmq") as program:
            assert program.stdout.readline() == "running\n"
            program.send_signal(signal.SIGSTOP)
            wait_until(lambda: len(arenas(server.process.pid)) == 1, 60)
        assert idle_stats(other) and other.generate([5], SamplingParams(max_tokens=1)).finished


def test_a_forked_child_neither_kills_the_worker_nor_uses_it():
    source = """
        import multiprocessing, torch
        llm = scripted_llm(pace=0.001)
        logits = llm.generate([5, 6, 7, 8], SamplingParams(return_context_logits=True)).context_logits
        running = llm.generate_async([5], SamplingParams(max_tokens=FOREVER))
        if not os.fork():
            for use in (lambda: llm.generate([5]), running.result, running.abort, llm.get_stats):
                try:
                    use()
                except TailraceError as error:
                    print("forked" in str(error))
            llm.shutdown()
            del llm, logits
            sys.exit()  # Runs atexit handlers and finalizers.
        print(os.wait()[1])
        loader = torch.utils.data.DataLoader(logits, num_workers=2, multiprocessing_context="fork")
        print([int(row[0, 0]) for row in loader], running.finished, llm.generate([9]).outputs[0].length)
    """
    with script(source) as program:
        assert program.communicate(timeout=120)[0] == "True\n" * 4 + "0\n[5, 6, 7, 8] False 32\n"


def test_a_forked_child_does_not_keep_the_worker_alive():
    source = """
        llm = scripted_llm()
        if not os.fork():
            print(llm.info.pids[0], os.getpid())
        time.sleep(60)
    """
    with script(source) as program:
        worker, child = map(int, program.stdout.readline().split())
        try:
            program.kill()
            wait_until(lambda: is_gone(worker), 2)
            assert not is_gone(child)
        finally:
            os.kill(child, signal.SIGKILL)


def test_past_the_queue_limit_a_request_fails_at_once_while_generate_paces_itself():
    with scripted_llm(pace=0.001, max_queued_requests=10) as llm:
        outputs = [llm.generate_async([5], ENDLESS) for _ in range(11)]
        with pytest.raises(RequestError, match="max_queued_requests") as caught:
            outputs.pop().result(20)
        assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED
        for output in outputs:
            output.abort(), output.result()
        assert len(llm.generate([[5]] * 200, SamplingParams(max_tokens=2), use_tqdm=False)) == 200


def test_generate_on_100_000_prompts_needs_no_limit_raised():
    with scripted_llm() as llm:
        outputs = llm.generate([[n % 40_000] for n in range(100_000)], SamplingParams(max_tokens=1), use_tqdm=False)
    assert [output.outputs[0].token_ids for output in outputs] == [[n % 40_000] for n in range(100_000)]


def test_logits_beyond_free_memory_are_an_error_before_any_page_is_touched():
    with scripted_llm(max_logits_bytes=1 << 60) as llm:
        with pytest.raises(RequestError, match="free memory is") as caught:
            llm.generate([5], SamplingParams(max_tokens=FOREVER, n=100, return_generation_logits=True))
        assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED and not any(arenas(llm.info.pids[0]).values())
        assert llm.generate([5], SamplingParams(return_generation_logits=True)).finished


def test_a_worker_out_of_descriptors_refuses_new_clients_and_serves_the_old():
    with serving(*scripted_flags(), prefix=["prlimit", "--nofile=128"]) as server, contextlib.ExitStack() as stack:
        clients = []
        with pytest.raises(RequestError, match="the worker uses .* of its 128 file descriptors") as caught:  # noqa: RUF043
            for _ in range(128):
                clients.append(stack.enter_context(LLM.connect(server.address)))
        assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED and len(clients) > 1
        assert all(client.generate([5], SamplingParams(return_context_logits=True)).finished for client in clients)


def test_a_caller_out_of_descriptors_is_told_so():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 5, limits[1]))
    try:
        with pytest.raises(RequestError, match="raise `ulimit -n`"):
            scripted_llm()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_arena_fits_a_limit_on_file_size_and_fills_without_a_signal():
    with (
        serving(*scripted_flags(), prefix=["prlimit", f"--fsize={40 << 20}"]) as server,
        LLM.connect(server.address) as llm,
    ):
        kept = []
        with pytest.raises(RequestError, match=r"arena of \d+ bytes has no room"):
            while True:
                kept.append(llm.generate([5] * 20, SamplingParams(return_context_logits=True)))
        assert len(kept) == 5
        kept.clear()
        assert llm.generate([5] * 100, SamplingParams(return_context_logits=True)).finished


@pytest.mark.warm_start
def test_one_timeline_spans_all_processes_and_leaves_the_collector_as_it_was(tiny_llama, tmp_path):
    callbacks, path = list(gc.callbacks), tmp_path / "trace.json"
    with LLM(tiny_llama, tokenizer="distilbert/distilgpt2", num_postprocess_workers=1, trace=path) as llm:
        llm.generate([5, 6], SamplingParams(max_tokens=5, ignore_eos=True))
        assert json.loads(path.read_text())  # Whole at every moment.
    events = json.loads(path.read_text())
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    worker, helper = llm.info.pids
    assert (
        names == {worker: "worker", helper: "postprocess worker", os.getpid(): "client"} and gc.callbacks == callbacks
    )

    def first(pid, name):
        return min(event["ts"] for event in events if (event["pid"], event["name"]) == (pid, name))

    stages = [(worker, name) for name in ("schedule", "forward", "sample", "send")]
    times = [first(*stage) for stage in [*stages, (helper, "postprocess"), (helper, "send"), (os.getpid(), "receive")]]
    assert times == sorted(times) and sum(event["name"] == "forward" for event in events) == 5


def test_a_trace_that_cannot_be_written_fails_the_load(tmp_path):
    with pytest.raises(LoadError, match="cannot write the trace"):
        scripted_llm(trace=tmp_path / "missing" / "trace.json")


def test_a_run_prints_nothing():
    source = """
        with scripted_llm(num_postprocess_workers=1) as llm:
            llm.generate_async([5], SamplingParams(max_tokens=FOREVER)).abort()
            llm.generate([5]), llm.get_stats()
    """
    with script(source, stderr=subprocess.STDOUT) as program:
        assert program.communicate(timeout=60)[0] == ""
