"""`tailrace.auth`, as a client that has only the generated stubs uses it."""

import asyncio
import time

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tailrace.v1.control_pb2_grpc import ControlStub
from tailrace.v1.inference_pb2_grpc import InferenceStub
from tailrace.v1.telemetry_pb2_grpc import TelemetryStub

from tailrace import KeyFileError, RequestError, auth
from tailrace.v1 import control_pb2, inference_pb2, telemetry_pb2
from tailrace_rpc.auth.keys import Key, load_key, write_key
from tailrace_rpc.auth.signing import Verifier
from tailrace_rpc.control import methods
from tests.helpers import free_port, scripted
from tests.serving import scripted_flags, self_signed, serving

GENERATE = inference_pb2.GenerateRequest(prompt_token_ids={"ids": [5, 6]}, sampling_params={"max_tokens": 3})
RESET = control_pb2.ResetPrefixCacheRequest()
# A map has no fixed order on the wire, and the signature covers the exact bytes.
PROCESSORS = {f"name {number}": "tests.post_processors:whoami" for number in range(20)}
INIT = control_pb2.InitWorkerRequest(config={**scripted(), "post_processors": PROCESSORS})


@pytest.fixture(scope="module")
def address():
    with serving(*scripted_flags()) as server:
        yield server.address


def tokens(responses):
    return [token for response in responses for token in response.delta.token_ids]


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


def test_no_method_is_refused_for_its_credential(address):
    """An empty request is not valid for every method, but the credential is checked first."""
    every = [(service, method) for service in methods.SERVICES for method in service.methods]
    codes = {}
    with auth.channel(address) as channel:
        for service, method in every:
            if method.name != "Shutdown":
                kind = channel.unary_stream if method.server_streaming else channel.unary_unary
                stub = kind(f"/{service.full_name}/{method.name}")
                try:
                    next(stub(b"", timeout=20)) if method.server_streaming else stub(b"", timeout=20)
                    codes[method.name] = StatusCode.OK
                except grpc.RpcError as error:
                    codes[method.name] = error.code()
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert codes["ResetPrefixCache"] == codes["WatchStats"] == codes["Attach"] == StatusCode.OK
    assert not {StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED} & set(codes.values()), codes


def test_one_channel_drives_a_worker_and_its_successor():
    address = f"127.0.0.1:{free_port()}"
    with auth.channel(address) as channel:
        control = ControlStub(channel)
        assert failure(lambda: control.ResetPrefixCache(RESET)) == StatusCode.UNAVAILABLE
        assert failure(lambda: next(control.InitWorker(INIT))) == StatusCode.UNAVAILABLE
        waiting = control.ResetPrefixCache.future(RESET, timeout=0.05, wait_for_ready=True)
        assert waiting.code() == StatusCode.DEADLINE_EXCEEDED
        for _ in range(2):
            with serving(listen=address) as server:
                *_, last = control.InitWorker(INIT, timeout=60, wait_for_ready=True)
                assert last.HasField("ready") and tokens(InferenceStub(channel).Generate(GENERATE)) == [5, 6, 5]
                assert control.ResetPrefixCache.future(RESET).exception() is None
                control.Shutdown(control_pb2.ShutdownRequest())
                assert server.process.wait(20) == 0


def test_so_does_an_asyncio_channel_over_tls(tmp_path):
    address, (cert, key) = f"127.0.0.1:{free_port()}", self_signed(tmp_path)

    async def drive():
        async with auth.aio_channel(address, tls=cert) as channel:
            control = ControlStub(channel)
            assert await control.ResetPrefixCache(RESET).code() == StatusCode.UNAVAILABLE
            for _ in range(2):
                with serving("--tls-cert", cert, "--tls-key", key, listen=address) as server:
                    *_, last = [each async for each in control.InitWorker(INIT, timeout=60, wait_for_ready=True)]
                    call = InferenceStub(channel).Generate(GENERATE, metadata=[("a", "b")])
                    responses = [each async for each in call]
                    assert last.HasField("ready") and tokens(responses) == [5, 6, 5]
                    await asyncio.gather(*(control.ResetPrefixCache(RESET) for _ in range(10)))
                    await control.Shutdown(control_pb2.ShutdownRequest())
                    assert await asyncio.to_thread(server.process.wait, 20) == 0

    asyncio.run(drive())


@pytest.mark.warm_start
def test_a_request_that_names_an_adapters_path_is_signed(tiny_llama, tmp_path):
    request = inference_pb2.GenerateRequest(
        prompt_token_ids={"ids": [5]}, lora_request={"lora_name": "a", "lora_path": str(tmp_path / "none")}
    )
    with serving("--model", tiny_llama, "--skip-tokenizer-init") as server, auth.channel(server.address) as channel:
        generate, token = InferenceStub(channel).Generate, [("authorization", auth.make_token("generate"))]
        assert failure(lambda: list(generate(request, metadata=token))) == StatusCode.PERMISSION_DENIED
        assert failure(lambda: list(generate(request))) == StatusCode.INVALID_ARGUMENT  # There is no such folder.


def test_a_channel_can_do_only_what_its_key_can(address, tmp_path):
    write_key(load_key().derive(["stats"]), tmp_path / "stats")
    write_key(Key.generate(), tmp_path / "other")
    for name, code in (("stats", StatusCode.PERMISSION_DENIED), ("other", StatusCode.UNAUTHENTICATED)):
        with auth.channel(address, key_file=tmp_path / name) as channel:
            assert failure(lambda: ControlStub(channel).ResetPrefixCache(RESET)) == code
            assert failure(lambda: list(InferenceStub(channel).Generate(GENERATE))) == code
    with auth.channel(address, key_file=tmp_path / "stats") as channel:
        assert TelemetryStub(channel).FetchStats(telemetry_pb2.FetchStatsRequest()).cursor.instance_id


def test_tokens():
    def scopes(token, later=0):
        return Verifier(load_key(), "").verify(token, "", b"", time.time() + later).scopes

    assert scopes(auth.make_token()) == ("events", "stats")
    assert scopes(auth.make_token("stats,generate")) == scopes(auth.make_token(["generate", "stats"]))
    with pytest.raises(RequestError, match="expired"):
        scopes(auth.make_token(ttl=30), later=31)
    with pytest.raises(ValueError, match="cannot call an admin method"):
        auth.make_token(["admin"])
    with pytest.raises(ValueError, match="ttl must be"):
        auth.make_token(ttl=float("nan"))
    with pytest.raises(KeyFileError, match="unknown scope 'stat'"):
        auth.make_token("stat")
