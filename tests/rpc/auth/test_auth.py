"""Every method of a real worker, found by reflection, against every kind of bad credential."""

import time
from types import SimpleNamespace

import grpc
import psutil
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tailrace import RequestError
from tailrace.v1 import control_pb2
from tailrace_rpc.auth.keys import SCOPES, Key, write_key
from tailrace_rpc.auth.signing import Verifier, make_token, sign_call
from tailrace_rpc.control.methods import SERVICES
from tests.helpers import scripted_llm

KEY = Key.generate()
METHODS = {f"/{service.full_name}/{method.name}": method for service in SERVICES for method in service.methods}
# Written out again on purpose: a new method fails here until its scope has been thought about.
NEEDS = {
    "InitWorker": "admin",
    "Shutdown": "admin",
    "Attach": "generate",
    "Abort": "generate",
    "GetWorkerInfo": None,
    "ResetPrefixCache": "admin",
    "UpdateWeights": "admin",
    "StageWeights": "admin",
    "PauseGeneration": "admin",
    "ResumeGeneration": "admin",
    "Sleep": "admin",
    "WakeUp": "admin",
    "Generate": "generate",
    "Tokenize": "generate",
    "Detokenize": "generate",
    "GetVocabulary": "generate",
    "WatchStats": "stats",
    "WatchKvCacheEvents": "events",
    "FetchStats": "stats",
    "FetchKvCacheEvents": "events",
    "Meet": "admin",
    "Move": "admin",
    "Release": "admin",
}
# Not a valid message, so a call that gets past the check ends in INVALID_ARGUMENT and does nothing.
BODY = b"\xff"
each_method = pytest.mark.parametrize("path", METHODS)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "key"
    write_key(KEY, path)
    with scripted_llm(key_file=path) as llm, grpc.insecure_channel(llm.info.address) as channel:

        def call(path, header, body=BODY):
            metadata = [("authorization", header)] if header else []
            try:
                list(channel.unary_stream(path)(body, metadata=metadata, timeout=20))
            except grpc.RpcError as error:
                return error.code()
            return StatusCode.OK

        def sign(path, key=KEY, body=BODY, age=0, instance=llm.info.instance_id):
            return sign_call(key, instance, path, body, int(time.time()) - age)

        yield SimpleNamespace(llm=llm, channel=channel, call=call, sign=sign)


def token(key, seconds=60):
    return make_token(key, int(time.time()) + seconds)


def test_reflection_needs_no_credential_and_shows_just_these_methods(worker):
    database = ProtoReflectionDescriptorDatabase(worker.channel)
    pool = DescriptorPool(database)
    ours = [name for name in database.get_services() if not name.startswith("grpc.")]
    assert {f"/{name}/{method.name}" for name in ours for method in pool.FindServiceByName(name).methods} == set(
        METHODS
    )


@pytest.mark.parametrize("service", ["", "readiness", "liveness"])
def test_health_needs_no_credential(worker, service):
    answer = health_pb2_grpc.HealthStub(worker.channel).Check(health_pb2.HealthCheckRequest(service=service))
    assert answer.status == answer.SERVING


@each_method
def test_a_bad_credential_is_unauthenticated(worker, path):
    impostor = Key(KEY.id, Key.generate().secrets)
    stats = KEY.derive(["stats"])
    good = worker.sign(path)
    bad = {
        "missing": None,
        "malformed": "Bearer x",
        "token of another key": token(Key.generate()),
        "token with our id and another secret": token(impostor),
        "call with our id and another secret": worker.sign(path, impostor),
        "expired token": token(KEY, -1),
        "old call": worker.sign(path, age=65),
        "call from the future": worker.sign(path, age=-65),
        "another body": worker.sign(path, body=b""),
        "another method": worker.sign(path + "x"),
        "another worker": worker.sign(path, instance="0" * 32),
        "widened token": token(stats).replace(".stats.", f".{'+'.join(SCOPES)}."),
        "widened call": worker.sign(path, stats).replace(".stats.", f".{'+'.join(SCOPES)}."),
        "extended token": token(KEY).replace("stats.1", "stats.9"),
        "altered signature": good[:-1] + ("1" if good[-1] == "0" else "0"),
    }
    assert {name: worker.call(path, header) for name, header in bad.items()} == dict.fromkeys(
        bad, StatusCode.UNAUTHENTICATED
    )
    assert worker.call(path, good) == StatusCode.INVALID_ARGUMENT
    assert worker.call(path, good) == StatusCode.UNAUTHENTICATED, "replayed"


@each_method
def test_scopes(worker, path):
    needed = NEEDS[METHODS[path].name]
    for scope in SCOPES:
        expected = StatusCode.INVALID_ARGUMENT if needed in (scope, None) else StatusCode.PERMISSION_DENIED
        assert worker.call(path, worker.sign(path, KEY.derive([scope]))) == expected
        assert worker.call(path, token(KEY.derive([scope]))) == (
            StatusCode.PERMISSION_DENIED if needed == "admin" else expected
        )
    if needed:
        assert worker.call(path, worker.sign(path, KEY.derive(set(SCOPES) - {needed}))) == StatusCode.PERMISSION_DENIED


def test_an_unknown_field_is_refused(worker):
    path = "/tailrace.v1.Control/GetWorkerInfo"
    assert worker.call(path, token(KEY), b"") == StatusCode.OK
    assert worker.call(path, token(KEY), b"\x78\x01") == StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("offer", "code"),
    [
        ({"frame_version": 999}, StatusCode.FAILED_PRECONDITION),
        ({"frame_version": 1, "result_address": "tcp://127.0.0.1:1", "nonce": bytes(16)}, StatusCode.INVALID_ARGUMENT),
    ],
)
def test_attach_checks_the_version_and_dials_only_abstract_sockets(worker, offer, code):
    body = control_pb2.AttachRequest(data_path=offer).SerializeToString()
    assert worker.call("/tailrace.v1.Control/Attach", token(KEY), body) == code


def test_the_key_is_in_neither_argv_nor_the_environment(worker):
    process = psutil.Process(worker.llm.info.pids[0])
    assert KEY.root.hex() not in str([process.cmdline(), process.environ()])
    assert worker.llm.info.address.startswith("127.0.0.1:")


def test_a_call_cannot_be_replayed_after_the_clock_goes_back():
    verifier = Verifier(KEY, "w")
    first = sign_call(KEY, "w", "/m", b"", 1000)
    verifier.verify(first, "/m", b"", 1000)
    verifier.verify(sign_call(KEY, "w", "/m", b"", 2000), "/m", b"", 2000)
    with pytest.raises(RequestError, match="clock"):
        verifier.verify(first, "/m", b"", 1000)
