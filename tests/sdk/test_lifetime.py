"""Loading, dying and shutting down, with real processes and signals."""

import asyncio
import gc
import json
import logging
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tailrace import LLM, EngineDeadError, KvCacheConfig, LoadError, SamplingParams
from tailrace_rpc.control.methods import ABORT
from tests.engines import CRASH, SPAWN
from tests.helpers import FOREVER, is_gone, names_held, script, scripted_llm, still_there, wait_until

ENDLESS = SamplingParams(max_tokens=FOREVER)


def test_every_waiter_hears_of_a_killed_worker():
    llm = scripted_llm(pace=0.01)
    finished = llm.generate([5], SamplingParams(max_tokens=2, return_generation_logits=True))

    async def awaiting():
        await llm.generate_async([5], ENDLESS)

    async def streaming():
        async for _ in llm.generate_async([5], ENDLESS, streaming=True):
            pass

    waits = [
        lambda: llm.generate([5], ENDLESS),
        lambda: llm.generate([[5], [6]], ENDLESS, use_tqdm=False),
        lambda: list(llm.generate_async([5], ENDLESS, streaming=True)),
        lambda: asyncio.run(awaiting()),
        lambda: asyncio.run(streaming()),
        lambda: [llm.get_kv_cache_events(60) for _ in range(2)],
        lambda: [llm.get_stats(60) for _ in range(FOREVER)],
    ]
    with ThreadPoolExecutor(len(waits)) as pool:
        futures = [pool.submit(wait) for wait in waits]
        wait_until(lambda: len(llm._proxy.ledger.requests) == 6)
        os.kill(llm.info.pids[0], signal.SIGKILL)
        deadline = time.monotonic() + 2
        errors = [future.exception(deadline - time.monotonic()) for future in futures]
    assert all(isinstance(error, EngineDeadError) and "SIGKILL" in str(error) for error in errors), errors
    for later in (lambda: llm.generate([5]), lambda: llm.generate_async([5]), llm.get_stats, llm.get_kv_cache_events):
        with pytest.raises(EngineDeadError, match="SIGKILL"):
            later()
    llm.shutdown(), llm.shutdown()
    assert time.monotonic() < deadline + 1 and (finished.outputs[0].generation_logits == 5).all()


@pytest.mark.parametrize("ending", ["os.kill(llm.info.pids[0], 9); llm.shutdown(); llm.shutdown()", "pass"])
def test_a_program_exits_at_once_and_quietly(ending):
    source = f"""
        llm = scripted_llm(pace=0.01)
        next(llm.generate_async([5], SamplingParams(max_tokens=FOREVER), streaming=True))
        print(llm.info.pids[0])
        {ending}
    """
    with script(source, stderr=subprocess.PIPE) as program:
        worker = int(program.stdout.readline())
        assert program.wait(3) == 0 and is_gone(worker) and program.stderr.read() == ""


@pytest.mark.parametrize("stage", ["starting", "loading", "idle", "generating", "both killed"])
def test_nothing_outlives_a_killed_caller(stage):
    source = """
        print("starting")
        llm = scripted_llm(pace=0.01, load_seconds=60 if sys.argv[1] == "loading" else 0)
        if sys.argv[1] != "idle":
            params = SamplingParams(max_tokens=5000, return_generation_logits=True)
            output = llm.generate_async([5], params, streaming=True)
            next(output)
        print("ready")
        time.sleep(60)
    """
    with script(source, stage) as program:
        for _ in range(1 if stage in ("starting", "loading") else 2):
            program.stdout.readline()
        family = wait_until(lambda: psutil.Process(program.pid).children(recursive=True))
        time.sleep(2 if stage == "loading" else 0)
        names = names_held(psutil.Process(program.pid), *family)
        if stage == "both killed":
            family[0].kill()
        program.kill()
        wait_until(lambda: all(is_gone(process.pid) for process in family), 2)
    wait_until(lambda: not still_there(names), 2)
    assert names or stage in ("starting", "loading")


def test_a_worker_dies_with_its_caller_while_it_imports_torch(tiny_llama):
    with script("LLM(sys.argv[1])", tiny_llama) as program:
        (worker,) = wait_until(psutil.Process(program.pid).children)
        wait_until(lambda: "libtorch" in Path(f"/proc/{worker.pid}/maps").read_text())
        program.kill()
        wait_until(lambda: is_gone(worker.pid), 2)


@pytest.mark.parametrize("victim", ["worker", "caller"])
def test_processes_that_the_engine_started_die_with_the_worker(victim):
    with script(f"llm = scripted_llm(); llm.generate([{SPAWN}]); print(llm.info.pids[0]); time.sleep(60)") as program:
        worker = psutil.Process(int(program.stdout.readline()))
        children = worker.children()
        assert any("sleep" in str(child.cmdline()) for child in children)
        (worker if victim == "worker" else program).kill()
        wait_until(lambda: all(is_gone(child.pid) for child in children), 2)


def test_the_worker_outlives_the_thread_that_made_it():
    with ThreadPoolExecutor(1) as pool:
        llm = pool.submit(scripted_llm).result()
    time.sleep(0.3)
    with llm:
        assert llm.generate([5]).outputs[0].length == 32


def test_shutdown_ends_waiters_and_leaves_no_process_thread_or_descriptor():
    scripted_llm().shutdown()  # gRPC keeps a few of its own from the first use on.
    gc.collect()
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    with scripted_llm(pace=0.01) as llm:
        output = llm.generate_async([5], ENDLESS)
    with pytest.raises(EngineDeadError, match="shut down"):
        output.result(0)
    assert is_gone(llm.info.pids[0]) and llm._proxy._child.ending.result() == "exited with status 0"
    wait_until(lambda: set(threading.enumerate()) <= threads and psutil.Process().num_fds() <= descriptors)


def test_a_collected_llm_finishes_its_requests_and_then_ends():
    llm = scripted_llm(pace=0.05)
    pid, output = llm.info.pids[0], llm.generate_async([5])
    del llm
    assert output.result().outputs[0].length == 32
    wait_until(lambda: is_gone(pid))


def test_an_engine_that_raises_ends_the_worker_with_its_cause():
    with scripted_llm() as llm, pytest.raises(EngineDeadError, match="ZeroDivisionError: the engine broke"):
        llm.generate([CRASH])
    assert is_gone(llm.info.pids[0])


def test_an_abort_that_overtakes_its_request_still_wins():
    with scripted_llm() as llm:
        proxy = llm._proxy
        proxy.channel.call(ABORT, ABORT.request(attachment_id=proxy._aborts.attachment_id, request_ids=[2]))
        outputs = [llm.generate([5]).outputs[0] for _ in range(3)]
    assert [(each.finish_reason, each.length) for each in outputs] == [("length", 32), ("cancelled", 0), ("length", 32)]


def test_a_slow_load_shows_progress(caplog):
    with caplog.at_level(logging.DEBUG, "tailrace"):
        scripted_llm(load_seconds=1).shutdown()
    assert sum("taking its time" in line for line in caplog.messages) >= 2


def test_ctrl_c_while_loading_leaves_no_worker():
    source = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            scripted_llm(load_seconds=60)
        except KeyboardInterrupt:
            print(psutil.Process().children())
    """
    with script(source) as program:
        wait_until(psutil.Process(program.pid).children)
        time.sleep(1.5)
        program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=10)[0] == "[]\n"


def failed_load(*arguments, **options):
    children = set(psutil.Process().children())
    with pytest.raises(LoadError) as caught:
        LLM(*arguments, **options)
    assert set(psutil.Process().children()) <= children
    assert len(str(caught.value)) < 600 and "Traceback" in caught.value.worker_traceback
    return str(caught.value)


def test_no_such_model(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "cannot load model 'no-such/model': it is no folder" in failed_load("no-such/model")


@pytest.mark.warm_start
def test_an_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    assert "unsupported architecture 't5'" in failed_load(tmp_path)


@pytest.mark.warm_start
def test_too_little_memory_is_found_before_any_weight_is_read(tmp_path, tiny_llama):
    huge = {"model_type": "llama", "hidden_size": 1 << 18, "intermediate_size": 1 << 20, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(huge))
    assert "too little memory: the model in float32 takes" in failed_load(tmp_path)
    assert "too little memory: a KV cache" in failed_load(tiny_llama, kv_cache_config=KvCacheConfig(max_tokens=1 << 40))


@pytest.mark.warm_start
def test_a_folder_with_no_tokenizer(tiny_llama):
    assert "tokenizer" in failed_load(tiny_llama)


@pytest.mark.warm_start
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch_size": 0}, "max_batch_size must be above 0"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"kv_cache_config": {"tokens_per_block": -1}}, "tokens_per_block must be above 0"),
        ({"engine": "nowhere:Engine"}, "No module named 'nowhere'"),
    ],
)
def test_a_bad_option(options, message):
    assert message in failed_load("any", **options)


@pytest.mark.parametrize("options", [{"tensor_parallel_size": "two"}, {"backend": "tensorrt"}, {"max_seq_len": "long"}])
def test_an_option_that_is_refused_before_a_worker_starts(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LLM("any", **options)


def test_the_sdk_loads_torch_only_for_a_tensor():
    source = """
        with scripted_llm() as llm:
            output = llm.generate([5], SamplingParams(return_context_logits=True))
            print("torch" in sys.modules, "transformers" in sys.modules, "tailrace_executor" in sys.modules)
            print(output.context_logits.shape)
    """
    with script(source) as program:
        assert program.communicate()[0] == "False False False\ntorch.Size([1, 49152])\n"


def test_shutdown_from_a_signal_handler_that_interrupts_a_submit():
    source = """
        import signal
        llm = scripted_llm()
        signal.signal(signal.SIGUSR1, lambda *_: llm.shutdown())
        with llm._proxy.ledger.lock:
            signal.raise_signal(signal.SIGUSR1)
        wait_until(lambda: is_gone(llm.info.pids[0]))
    """
    with script(source) as program:
        assert program.wait(30) == 0


@pytest.mark.parametrize("sent", [False, True])
def test_ctrl_c_in_the_middle_of_a_send_harms_no_other_request(sent):
    with scripted_llm(pace=0.01) as llm:
        other, sender = llm.generate_async([5], SamplingParams(max_tokens=50)), llm._proxy.transport._datapath._requests

        def interrupted(payload, counter):
            del sender.send
            assert not sent or sender.send(payload, counter)
            raise KeyboardInterrupt

        with llm._proxy.ledger.lock, pytest.raises(KeyboardInterrupt):
            sender.send = interrupted
            llm.generate([6], ENDLESS)
        assert llm.generate([7]).finished and other.result().outputs[0].length == 50
        wait_until(lambda: not llm._proxy.ledger.requests)


def test_a_worker_starts_from_a_folder_that_was_deleted(tmp_path):
    source = """
        sys.path.append(os.getcwd())
        os.chdir(sys.argv[1]), os.rmdir(sys.argv[1])
        print(scripted_llm().generate([5]).finished)
    """
    with script(source, tmp_path) as program:
        assert program.communicate(timeout=60)[0] == "True\n"
