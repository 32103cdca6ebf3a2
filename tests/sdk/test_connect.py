"""`LLM.connect`. The suites for requests and streaming also run over both transports."""

import asyncio
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from grpc import StatusCode

from tailrace import LLM, EngineDeadError, KeyFileError, RequestError, SamplingParams
from tailrace_rpc.auth.keys import Key, load_key, write_key
from tailrace_rpc.control import methods
from tests.engines import CRASH
from tests.helpers import FOREVER, arenas, idle_stats, script, wait_until
from tests.serving import scripted_flags, serving

pytestmark = pytest.mark.warm_start

ENDLESS = SamplingParams(max_tokens=FOREVER)
each_transport = pytest.mark.parametrize("transport", ["zmq", "grpc"])


@pytest.fixture(scope="module")
def server():
    with serving(*scripted_flags(pace=0.001)) as server:
        yield server


def test_clients_with_the_same_ids_see_only_their_own_results_and_aborts(server):
    clients = [LLM.connect(server.address, transport=transport) for transport in ("auto", "auto", "grpc", "grpc")]
    assert [client.info.transport for client in clients] == ["zmq", "zmq", "grpc", "grpc"]
    params = SamplingParams(max_tokens=300, return_generation_logits=True)
    outputs = [client.generate_async([10 + number], params) for number, client in enumerate(clients)]
    assert {output.request_id for output in outputs} == {1}
    outputs[0].abort(), outputs[2].abort()
    for number, output in enumerate(outputs):
        result = output.result().outputs[0]
        assert result.finish_reason == ("length" if number % 2 else "cancelled")
        assert set(result.token_ids) <= {10 + number}
        assert number % 2 == 0 or (result.generation_logits == 10 + number).all()
        clients[number].shutdown()


@each_transport
def test_shutdown_only_detaches_and_frees_the_clients_requests(server, transport):
    with LLM.connect(server.address) as other:
        other.generate([5])
        held = len(arenas(server.process.pid))
        with LLM.connect(server.address, transport=transport) as llm:
            kept = llm.generate([7] * 50, SamplingParams(return_context_logits=True)).context_logits
            next(llm.generate_async([5], ENDLESS, streaming=True))
        idle_stats(other)
        wait_until(lambda: len(arenas(server.process.pid)) <= held + (transport == "grpc"))
        assert other.generate([8] * 50, SamplingParams(return_context_logits=True)).finished and (kept == 7).all()


@each_transport
def test_thousands_of_streams_at_once(server, transport):
    async def main(llm):
        outputs = await asyncio.gather(*(llm.generate_async([n], SamplingParams(max_tokens=2)) for n in range(3000)))
        return [output.outputs[0].token_ids for output in outputs]

    with LLM.connect(server.address, transport=transport) as llm:
        assert asyncio.run(main(llm)) == [[n, n] for n in range(3000)]


@pytest.mark.cold_start
@each_transport
def test_a_killed_worker_fails_its_attached_clients(transport):
    with serving(*scripted_flags(pace=0.01)) as server, LLM.connect(server.address, transport=transport) as llm:
        output = llm.generate_async([5], ENDLESS, streaming=True)
        next(output)
        server.process.kill()
        with pytest.raises(EngineDeadError, match=server.address):
            output.result(timeout=2)
        with pytest.raises(EngineDeadError):
            llm.generate([5])


def test_from_another_network_namespace_the_sdk_falls_back_to_generate(server, tmp_path):
    """Abstract sockets end at a namespace, as they do at a host. A relay on a file socket carries gRPC across."""
    unshare = ["unshare", "--user", "--map-current-user", "--net"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(tmp_path / "relay"))
    listener.listen()

    def pump(source, sink):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def relay():
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(server.address.split(":"))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=relay, daemon=True).start()
    source = """
        with LLM.connect(sys.argv[1]) as llm:
            print(llm.info.transport, llm.generate([5, 6], SamplingParams(max_tokens=3)).outputs[0].token_ids)
        try:
            LLM.connect(sys.argv[1], transport="zmq")
        except RequestError as error:
            print("not on this host" in str(error))
    """
    with listener, script(source, f"unix:{tmp_path}/relay", prefix=unshare) as program:
        assert program.communicate(timeout=60)[0] == "grpc [5, 6, 5]\nTrue\n"


def test_a_wrong_key_or_a_missing_scope_is_named(server, tmp_path):
    write_key(Key.generate(), tmp_path / "other")
    with pytest.raises(RequestError, match="not this worker's") as caught:
        LLM.connect(server.address, key_file=tmp_path / "other")
    assert caught.value.code == StatusCode.UNAUTHENTICATED
    for scope in ("stats", "generate"):
        write_key(load_key().derive([scope]), tmp_path / scope)
    with pytest.raises(KeyFileError, match="lacks the generate scope"):
        LLM.connect(server.address, key_file=tmp_path / "stats")
    with LLM.connect(server.address, key_file=tmp_path / "generate") as llm:
        assert llm.generate([5]).finished
        with pytest.raises(RequestError, match="needs the stats scope"):
            llm.get_stats()


@pytest.mark.cold_start
def test_connecting_too_early_fails_unless_told_to_wait():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(RequestError, match=f"no worker answers at {address}"):
            LLM.connect(address)
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(LLM.connect, address, wait=60)
        with serving(*scripted_flags(load_seconds=2), listen=address, ready=False):
            with pytest.raises(RequestError, match=r"loading|no model") as caught:
                LLM.connect(address)
            assert caught.value.code == StatusCode.UNAVAILABLE
            with patient.result(60) as llm:
                assert llm.generate([5]).finished


def test_tokenize_gives_the_ids_that_generate_uses(echo):
    def tokenize(**fields):
        return list(echo._channel.call(methods.TOKENIZE, methods.TOKENIZE.request(**fields)).token_ids)

    messages = [{"role": "user", "content": "héllo"}]
    assert tokenize(prompt="héllo wörld") == echo.generate("héllo wörld").prompt_token_ids
    assert tokenize(chat={"messages": messages}) == echo.chat(messages).prompt_token_ids
    with pytest.raises(RequestError, match="needs a prompt or chat"):
        tokenize()
    with pytest.raises(RequestError, match="at most 1000000"):
        tokenize(prompt="1" * 1_000_001)


@pytest.mark.cold_start
def test_a_fork_of_a_grpc_client_hangs_neither_in_collecting_nor_in_connecting(server):
    source = """
        import gc, signal
        gc.disable()
        with LLM.connect(sys.argv[1], transport="grpc") as llm:
            llm.generate([5])
        del llm
        time.sleep(0.5)  # For its threads to let go of it.
        if not (child := os.fork()):
            signal.alarm(20)
            gc.collect()
            try:
                LLM.connect(sys.argv[1], transport="grpc").generate([6])
            except TailraceError as error:
                print("spawn" in str(error), LLM.connect(sys.argv[1]).generate([7]).finished)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    with script(source, server.address) as program:
        assert program.communicate(timeout=60)[0] == "True True\n0\n"


def test_a_generate_call_that_is_not_read_is_given_up_and_its_memory_freed():
    with serving(*scripted_flags(), "--stall-timeout", 10) as server, LLM.connect(server.address) as llm:
        params = {"max_tokens": 3000, "return_generation_logits": True}
        stream = llm._channel.stream(
            methods.GENERATE, methods.GENERATE.request(prompt_token_ids={"ids": [5]}, sampling_params=params)
        )

        def is_written():
            next(stream)  # A trickle keeps the call alive for however long the logits take to write.
            time.sleep(0.2)
            return sum(arenas(server.process.pid).values()) > 500 << 20

        wait_until(is_written, 100)
        wait_until(lambda: sum(arenas(server.process.pid).values()) <= 256 << 20, 60)
        with pytest.raises(RequestError, match="read nothing") as caught:
            list(stream)
        assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED


def test_a_generate_call_that_falls_behind_ends_alone():
    flags = ["--max-unread-bytes", 8 << 20, "--post-processor", "give=tests.post_processors:give"]
    with serving(*scripted_flags(pace=0.05), *flags) as server, LLM.connect(server.address, transport="grpc") as llm:
        other = llm.generate_async([6], ENDLESS)
        request = methods.GENERATE.request(
            prompt_token_ids={"ids": [5]},
            sampling_params={"max_tokens": 100, "n": 4},
            postproc_params={"name": "give", "args_json": '"large"', "streaming": True},
        )
        stream = llm._channel.stream(methods.GENERATE, request)
        wait_until(lambda: llm.get_totals()["finished"]["cancelled"] == 4)
        with pytest.raises(RequestError, match="max_unread_bytes"):
            list(stream)
        assert not other.finished


@pytest.mark.cold_start
@each_transport
def test_an_engine_that_raises_is_a_dead_worker_on_either_transport(transport):
    with serving(*scripted_flags()) as server, LLM.connect(server.address, transport=transport) as llm:
        with pytest.raises(EngineDeadError, match="the engine broke"):
            llm.generate([CRASH])
        assert server.process.wait(20) == 1
