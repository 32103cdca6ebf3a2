"""`LLM.connect(reconnect=True)`, and what a client is told when a worker that lives on has dropped it."""

import asyncio
import contextlib
import gc
import math
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace import LLM, EngineDeadError, RequestError, SamplingParams
from tailrace_rpc.auth.keys import Key, write_key
from tailrace_rpc.host import silence
from tests.clients.rust_programs import Cable
from tests.helpers import FOREVER, SMOL, CacheCopy, free_port, idle_stats, script, wait_until
from tests.serving import Server, scripted_flags, serving

pytestmark = pytest.mark.warm_start

ENDLESS = SamplingParams(max_tokens=FOREVER)
CACHING = [*scripted_flags(pace=0.002), "--engine", "tests.engines:CachingEngine", "--kv-cache-max-tokens", 1024]
each_transport = pytest.mark.parametrize("transport", ["zmq", "grpc"])


class CuttableCable(Cable):
    def __init__(self, stack, address):
        self._connections = []
        super().__init__(stack, address)

    def _join(self, near):
        self._connections.append(near)
        super()._join(near)

    def cut_open_connections(self):
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def address():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def orphaned(address, *flags, **options):
    """A reconnecting LLM that has noticed the death of its worker."""
    with serving(*scripted_flags(), *flags, listen=address):
        llm = LLM.connect(address, reconnect=True, **options)
    wait_until(lambda: llm._proxy.ledger.death_reason)
    return llm


def is_reconnecting():
    return any(thread.name == "tailrace-reconnect" for thread in threading.enumerate())


@contextlib.contextmanager
def serving_after(setup, *flags):
    """Like `serving`, for a worker that first runs the statement `setup`."""
    source = f"{setup}\nfrom tailrace_tools.cli import main\nmain(sys.argv[1:])"
    with script(source, "serve", "--listen", "127.0.0.1:0", *flags) as process:
        server = Server(process, "", [])
        server.address = re.search(r"on (\S+)", server.read_until("Listening"))[1]
        server.read_until("  grpcurl")
        yield server


@each_transport
def test_requests_in_flight_fail_and_the_next_worker_is_used(address, stack, transport):
    scored = SamplingParams(max_tokens=1, logprobs=0, return_context_logits=True)
    with serving(*CACHING, listen=address):
        llm = stack.enter_context(LLM.connect(address, transport=transport, reconnect=True))
        before, kept = llm.info, llm.generate([7] * 70, scored)
        lost = llm.generate_async([5], ENDLESS, streaming=True)
        rows = llm.generate_iter([[5], [6]], [scored, ENDLESS])
        next(lost), next(rows)
        cache = CacheCopy().apply(llm.get_kv_cache_events())
        assert llm.tokenizer is None and llm.get_stats() and len(cache.blocks) == 2
    for wait in (lost.result, lambda: next(rows)):
        with pytest.raises(EngineDeadError, match=f"the worker at {address} is gone"):
            wait()
    assert llm.info == before

    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(llm.generate, "Water", scored)
        flags = [*scripted_flags(pace=0.002, load_seconds=0.3, tokenizer=SMOL), *CACHING[-4:]]
        stack.enter_context(serving(*flags, listen=address))
        (entry,) = patient.result(60).outputs[0].logprobs[0].values()
    assert entry.decoded_token == "Water" and patient.result().request_id == 5
    assert llm.info.instance_id != before.instance_id and llm.info.model != before.model
    assert llm.info.transport == transport and llm.tokenizer.encode("Water") == patient.result().prompt_token_ids
    assert llm.get_stats()[0]["workerRestarted"] and not cache.apply(llm.get_kv_cache_events()).blocks

    running = llm.generate_async([6], SamplingParams(max_tokens=30))
    assert running._state.id == lost._state.id
    lost.abort(), kept.abort()
    assert running.result().outputs[0].finish_reason == "length" and (kept.context_logits == 7).all()


def test_meanwhile_calls_wait_for_a_limited_time_or_not_at_all(address):
    async def read_stats():
        return [each async for each in llm.get_stats_async()]

    with orphaned(address, reconnect_timeout=0.1) as llm:
        for call in (lambda: llm.generate([5]), lambda: llm.generate_iter([[5]]), llm.reset_prefix_cache):
            with pytest.raises(EngineDeadError, match=r"is gone.*not attached again within reconnect_timeout \(0.1 s"):
                call()
        for call in (lambda: llm.generate_async([5]), llm.get_stats, llm.get_totals, lambda: asyncio.run(read_stats())):
            with pytest.raises(EngineDeadError, match="not attached again yet"):
                call()
        wait_until(lambda: llm._link._last_failure)
        with pytest.raises(EngineDeadError, match=f"last attempt: no worker answers at {address}"):
            llm.generate_async([5])
    for timeout in (-1, math.nan, math.inf):
        with pytest.raises(ValueError, match="reconnect_timeout must be at least 0 and finite"):
            LLM.connect(address, reconnect=True, reconnect_timeout=timeout)
    with pytest.raises(RequestError, match="no worker answers"):  # The first attachment is not retried.
        LLM.connect(address, reconnect=True)


def test_shutdown_wakes_waiting_calls_and_ends_the_attempts(address):
    llm = orphaned(address, reconnect_timeout=3600)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(llm.generate, [5])
        wait_until(waiting.running)
        llm.shutdown(), llm.shutdown()
        with pytest.raises(EngineDeadError, match="the LLM was shut down"):
            waiting.result(20)
    wait_until(lambda: not is_reconnecting())


def test_garbage_collection_ends_the_attempts(address):
    llm = orphaned(address)
    assert is_reconnecting()
    del llm
    wait_until(lambda: not is_reconnecting())


def test_garbage_collection_lets_a_later_attachments_requests_finish(address):
    llm = orphaned(address)
    with serving(*scripted_flags(pace=0.01), listen=address):
        llm.generate([5], SamplingParams(max_tokens=1))
        result, proxy = llm.generate_async([5]), llm._proxy
        del llm
        gc.collect()
        assert result.result().outputs[0].length == 32
        wait_until(lambda: not is_reconnecting())
        assert "garbage-collected" in proxy.ledger.death_reason


def test_a_renewed_key_is_read(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_key(Key.generate(), "key")
    with orphaned(address, "--key-file", tmp_path / "key", key_file="key") as llm:
        monkeypatch.chdir("/")
        (tmp_path / "key").unlink()
        write_key(Key.generate(), tmp_path / "key")
        with serving(*scripted_flags(), "--key-file", tmp_path / "key", listen=address):
            assert llm.generate([5]).finished


def test_a_fork_cannot_use_it_and_exit_does_not_wait_for_a_worker(address):
    source = """
        llm = LLM.connect(sys.argv[1], reconnect=True, reconnect_timeout=3600)
        os.kill(llm.info.pids[0], 9)
        wait_until(lambda: llm._link._last_failure)
        if not os.fork():
            try:
                llm.generate([5])
            except TailraceError as error:
                llm.shutdown()
                print("forked" in str(error))
            os._exit(0)
        print(os.wait()[1])
    """
    with serving(*scripted_flags(), listen=address), script(source, address) as program:
        assert program.communicate(timeout=60)[0] == "True\n0\n" and program.returncode == 0


@each_transport
def test_a_client_whose_connection_breaks_is_told_that_it_was_detached(transport, stack):
    cable = CuttableCable(stack, stack.enter_context(serving(*scripted_flags(pace=0.01))).address)
    with LLM.connect(cable.address, transport=transport) as llm:
        result = llm.generate_async([5], ENDLESS, streaming=True)
        next(result)
        cable.cut_open_connections()
        for call in (result.result, lambda: llm.generate([5])):
            with pytest.raises(EngineDeadError, match=r"^this client was detached from .*: the connection was lost"):
                call()


PAUSED = """
    from tailrace._connection import diagnosis
    diagnosis._LONG_PAUSE_SECONDS = float(sys.argv[3])
    llm = LLM.connect(sys.argv[1], transport=sys.argv[2], reconnect=True)
    before = llm.info.instance_id
    result = llm.generate_async([5], SamplingParams(max_tokens=FOREVER, logprobs=int(sys.argv[4])), streaming=True)
    next(result)
    print("running")
    first = llm._proxy
    try:
        result.result()
    except TailraceError as error:
        print(error)
    print(wait_until(lambda: first.ledger.death_reason))
    print(llm.generate([6]).outputs[0].length, llm.info.instance_id == before)
"""


def pause_until_dropped(server, *arguments, at_least=0.0):
    """Returns the error of the client's request, and why its attachment ended. The client must then attach again."""
    with LLM.connect(server.address) as other, script(PAUSED, server.address, *arguments) as program:
        assert program.stdout.readline() == "running\n"
        program.send_signal(signal.SIGSTOP)
        time.sleep(at_least)
        idle_stats(other)
        program.send_signal(signal.SIGCONT)
        error, reason, afterwards = program.communicate(timeout=60)[0].splitlines()
    assert afterwards == "32 True"
    return error, reason


@each_transport
def test_a_paused_client_is_told_why_it_was_detached_and_attaches_again(transport):
    quick_pings = (
        "from tailrace_rpc.control.channel import KEEPALIVE\n"
        "KEEPALIVE[:] = [(name, min(value, 1200)) for name, value in KEEPALIVE]"
    )
    with serving_after(quick_pings, *scripted_flags(pace=0.01)) as server:
        error, reason = pause_until_dropped(server, transport, 2, 0, at_least=2.5)
    assert error == reason
    assert re.fullmatch(r"this client was detached from the worker at \S+: this process was paused for \d+ s.*", error)


def test_a_client_that_the_worker_drops_gets_the_workers_reason():
    no_grace = "from tailrace_executor.worker import loop\nloop._UNREAD_GRACE_BYTES *= 0"
    with serving_after(no_grace, *scripted_flags(pace=0.001), "--max-unread-bytes", 1 << 20) as server:
        _, reason = pause_until_dropped(server, "zmq", 10, 256)
    assert re.fullmatch(r"this client was detached from .*: the client left more than max_unread_bytes.*", reason)


def test_a_pause_is_known_before_and_shortly_after_the_next_tick(monkeypatch):
    class Clock:
        now = 100.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(silence, "time", clock := Clock())
    timer, pauses = silence.SilenceTimer(1), []
    for seconds in (1, 45, *[1] * 11):
        clock.now += seconds
        pauses.append(timer.recent_pause)
        timer.tick(None)
    assert pauses == [0, *[45] * 10, 0, 0]
