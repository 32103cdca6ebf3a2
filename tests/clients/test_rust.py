"""The Rust library and its router, against real workers."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tailrace import LLM, EngineDeadError, Monitor, RequestError, SamplingParams
from tailrace_rpc.auth.keys import Key, load_key, write_key
from tailrace_rpc.auth.signing import sign_call
from tailrace_rpc.v1.inference_pb2 import GetVocabularyRequest, TokenizeRequest
from tests.clients.rust_programs import (
    CRATE,
    EXAMPLES,
    ROUTER,
    Cable,
    Caller,
    Follower,
    request,
    routing,
    token,
    worker_of,
)
from tests.engines import HANG
from tests.helpers import FOREVER, SMOL, CacheCopy, wait_until
from tests.serving import need_tool, scripted_flags, serving, tailrace, tiny_flags
from tests.tools.http_api.servers import http_in_front_of

# Whichever test comes first pays for the build.
pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("built"), pytest.mark.warm_start]

TINY_LOG = ("--event-buffer-max-size", 8)
# After this the router no longer goes by what it sent, only by the workers' events.
EVENT_LAG = 0.7

draw = random.Random(0)


@pytest.fixture(scope="module")
def built():
    subprocess.run(["make", "-C", CRATE, "build", f"CARGO={need_tool('cargo')}"], check=True)
    load_key()  # Rust never creates one.


def caching_flags(pace=0.005, blocks=1024, tokens_per_block=4, **options):
    cache = ["--kv-cache-max-tokens", blocks * tokens_per_block, "--tokens-per-block", tokens_per_block]
    return [*scripted_flags(pace, **options), "--engine", "tests.engines:CachingEngine", *cache]


def new_tokens(count, among=range(3, 49000)):
    return draw.choices(among, k=count)


@contextlib.contextmanager
def refused(code, words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code and words in caught.value.details()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def pair():
    flags = caching_flags(tokenizer=SMOL)
    with serving(*flags, ready=False) as first, serving(*flags) as second:
        first.read_until("  grpcurl")
        yield first, second


@pytest.fixture
def router(pair, tmp_path):
    """Its key has no admin scope. It starts once the workers are idle, so that no earlier test's load counts."""
    for worker in pair:
        wait_until(lambda worker=worker: not sequences(worker))
    write_key(load_key().derive(["events", "generate", "stats"]), tmp_path / "router.key")
    with routing(pair, "--key-file", tmp_path / "router.key") as router:
        yield router


def sequences(worker):
    with Monitor(worker.address) as monitor:
        return sum(last["numActiveRequests"] + last["numQueuedRequests"] for last in monitor.get_stats(0)[-1:])


def cancelled(worker):
    with Monitor(worker.address) as monitor:
        return monitor.get_totals()["finished"]["cancelled"]


def test_cargo_test():
    subprocess.run(["make", "-C", CRATE, "test", f"CARGO={need_tool('cargo')}"], check=True)


# Following a cache


def assert_exact(followers, worker):
    """Returns the worker's blocks, which are past its log's reach: a new reader gets a snapshot."""
    with Monitor(worker.address) as monitor:
        truth = CacheCopy().apply(monitor.get_kv_cache_events())
    assert truth.snapshots and truth.blocks
    for follower in followers:
        wait_until(lambda follower=follower: follower.holds(truth.blocks), 60)
    return truth.blocks


def test_followers_of_a_real_cache_end_exact_whatever_happens(stack, tiny_llama):
    def churn():
        stems, caller = [new_tokens(8, range(3, 60)) for _ in range(4)], Caller(worker.address)
        prompts = [draw.choice(stems) + new_tokens(draw.randrange(1, 20), range(3, 60)) for _ in range(24)]
        with caller.channel, ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda prompt: caller.generate(prompt, "salt" * (len(prompt) % 2), 5), prompts))

    flags = [*tiny_flags(tiny_llama), *TINY_LOG]
    worker = stack.enter_context(serving(*flags))
    cable = Cable(stack, worker.address)
    followers = steady, stalled, cut_off = [Follower(stack, peer.address) for peer in (worker, worker, cable)]
    churn()
    before = assert_exact(followers, worker)

    stalled.process.send_signal(signal.SIGSTOP)
    cable.bytes_per_connection = 0
    churn()
    followers.append(Follower(stack, worker.address))
    churn()
    assert cut_off.view()["error"]
    stalled.process.send_signal(signal.SIGCONT)
    cable.bytes_per_connection = float("inf")
    churn()
    assert assert_exact(followers, worker).keys() != before.keys()

    # This one sleeps through the restart, and wakes with the old worker's blocks and cursor.
    stalled.process.send_signal(signal.SIGSTOP)
    worker.process.kill()
    wait_until(lambda: steady.view()["error"])
    worker = stack.enter_context(serving(*flags, listen=worker.address))
    churn()
    stalled.process.send_signal(signal.SIGCONT)
    assert_exact(followers, worker)

    subprocess.run([EXAMPLES / "reset_cache", worker.address], check=True, timeout=30)
    for follower in followers:
        wait_until(lambda follower=follower: follower.holds({}))


def test_followers_end_exact_where_the_snapshot_exceeds_4_mib(stack):
    def fill(prompts):
        for _ in range(prompts):
            caller.generate(new_tokens(100 * 256, range(1 << 14, 49000)))  # Three bytes each.

    worker = stack.enter_context(serving(*caching_flags(0, blocks=6000, tokens_per_block=256), *TINY_LOG))
    caller, stalled = Caller(worker.address), Follower(stack, worker.address)
    wait_until(lambda: stalled.holds({}))
    stalled.process.send_signal(signal.SIGSTOP)
    fill(70)
    stalled.process.send_signal(signal.SIGCONT)
    # No connection of this one lasts for a whole snapshot, so it must go on from the middle.
    cable = Cable(stack, worker.address)
    cable.bytes_per_connection = 3 << 20
    followers = [stalled, Follower(stack, worker.address), Follower(stack, cable.address)]
    fill(10)
    blocks = assert_exact(followers, worker)
    assert sum(3 * len(tokens) for _, tokens in blocks.values()) > 4 << 20
    assert cable.cuts


# Routing


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


def words(count):
    return " ".join(map(str, new_tokens(count)))


@pytest.mark.parametrize("make", [new_tokens, words, lambda count: chat(words(count))], ids=["ids", "text", "chat"])
def test_a_prompt_goes_where_it_is_cached(pair, router, make):
    # They are cached behind the router's back, and in an order that taking turns would not follow.
    homes = [(pair[place], make(64)) for place in (1, 1, 0, 0, 0, 1)]
    for worker, prompt in homes:
        Caller(worker.address).generate(prompt)
    time.sleep(EVENT_LAG)
    for worker, prompt in homes:
        served = router.caller.generate(prompt)
        assert served.worker == worker.address and served.cached_tokens >= 60


def test_the_longest_prefix_counts_under_the_salt_and_after_truncation(pair, router):
    first, second = (Caller(worker.address) for worker in pair)
    prompt = new_tokens(200)
    first.generate(prompt[:160])
    second.generate(prompt[:80])
    second.generate(prompt[:40], "pepper")
    second.generate(prompt[-101:])
    time.sleep(EVENT_LAG)
    assert router.caller.generate(prompt, "pepper")[:2] == (pair[1].address, 40)
    assert router.caller.generate(prompt, truncate_prompt_tokens=101)[:2] == (pair[1].address, 100)
    assert router.caller.generate(prompt)[:2] == (pair[0].address, 160)


def test_a_burst_with_a_new_prefix_goes_together(router):
    stem = new_tokens(400)
    calls = [router.caller.start(stem + new_tokens(4), max_tokens=20) for _ in range(8)]
    assert len({worker_of(call) for call in calls}) == 1
    assert sorted(sum(reply.computed.cached_tokens for reply in call) for call in calls) == [0] + [400] * 7


def test_requests_in_flight_outweigh_a_prefix(router):
    prompt = new_tokens(81)  # Its 80 cached tokens are worth two requests and a half.
    calls = [router.caller.hold(prompt) for _ in range(4)]
    home = worker_of(calls[0])
    assert [worker_of(call) == home for call in calls] == [True, True, True, False]


def test_other_clients_load_outweighs_a_prefix(pair, router):
    busy, prompt = Caller(pair[0].address), new_tokens(81)
    calls = [busy.hold(prompt) for _ in range(4)]
    time.sleep(EVENT_LAG)
    assert router.caller.generate(prompt)[:2] == (pair[1].address, 0)
    assert all(call.cancel() for call in calls)


def test_round_robin_takes_turns_whatever_is_cached(pair):
    prompt = words(64)
    with routing(pair, "--policy", "round-robin") as router:
        assert [router.caller.generate(prompt).worker for _ in range(4)] == [worker.address for worker in pair] * 2


# Relaying


def test_replies_and_errors_are_the_workers_own(pair, router):
    direct, text = Caller(pair[0].address), TokenizeRequest(prompt="Water leaves by the tailrace.")
    tokenized, call = router.caller.stub.Tokenize.with_call(text, metadata=direct.metadata)
    assert tokenized == direct.stub.Tokenize(text, metadata=direct.metadata)
    assert worker_of(call) in {worker.address for worker in pair}
    texts = router.caller.stub.GetVocabulary(GetVocabularyRequest(), metadata=direct.metadata).texts
    assert texts[tokenized.token_ids[0]] == "Water"
    assert router.caller.generate(text.prompt, max_tokens=len(tokenized.token_ids)).tokens == tokenized.token_ids
    replies = router.caller.start(new_tokens(64), return_context_logits=True)
    assert sum(len(reply.logits.data) for reply in replies) == 64 * 49152 * 4

    with refused(StatusCode.INVALID_ARGUMENT, "max_tokens must be at least 1"):
        router.caller.generate([5], max_tokens=0)
    with refused(StatusCode.INVALID_ARGUMENT, "chat.messages is empty"):
        router.caller.generate({})


def test_the_sdk_and_the_http_api_attach_to_a_router(pair, router):
    with LLM.connect(router.address) as llm:
        assert (llm.info.transport, llm.info.routed_workers, llm.info.tokenizer) == ("grpc", 2, SMOL)
        (output,) = llm.generate("one two", SamplingParams(max_tokens=2, logprobs=0)).outputs
        assert output.text == llm.detokenize(output.token_ids) == "one two"
        assert output.logprobs[1][output.token_ids[1]].decoded_token == " two"
        with pytest.raises(RequestError, match="max_tokens must be at least 1"):
            llm.generate("a", SamplingParams(max_tokens=0))
        with pytest.raises(RequestError, match="this is a router"):
            llm.reset_prefix_cache()
    with http_in_front_of(router.address) as api:
        wait_until(api.is_healthy)
        prompt = new_tokens(81)
        usages = [api.post(prompt=prompt, max_tokens=1).json()["usage"] for _ in range(3)]
        assert [each["prompt_tokens_details"]["cached_tokens"] for each in usages] == [0, 80, 80]
        assert api.metrics()["tailrace_up"] == 0
        router.process.kill()
        assert api.post(prompt=prompt).status_code == 503 and not api.is_healthy()


def test_a_large_image_passes_the_router(router):
    with_image = request("a")
    with_image.images.add(file=bytes(12 << 20))
    with pytest.raises(grpc.RpcError, match="its engine lacks the capability images"):  # Only a worker says that.
        list(router.caller.stub.Generate(with_image, metadata=router.caller.metadata, timeout=60))


def test_an_attachment_to_a_router_ends_with_its_last_worker():
    with serving(*scripted_flags()) as worker, routing([worker]) as router, LLM.connect(router.address) as llm:
        worker.process.kill()
        wait_until(lambda: llm._proxy.ledger.death_reason)
        with pytest.raises(EngineDeadError, match="no worker that is ready"):
            llm.generate([5])


def test_a_field_that_the_router_does_not_know_reaches_the_worker(router):
    field_999 = b"\xb8\x3e\x01"
    outer, inner, text = request([5]), request("Hello"), TokenizeRequest(prompt="Hello")
    for message in (outer, inner.sampling_params, text):
        message.MergeFromString(field_999)
    for method, message in (("Generate", outer), ("Generate", inner), ("Tokenize", text)):
        with refused(StatusCode.INVALID_ARGUMENT, "this worker does not know"):
            list(getattr(router.caller.stub, method)(message, metadata=router.caller.metadata))


def test_cancelling_a_call_cancels_the_workers(pair, router):
    before = sum(map(cancelled, pair))
    call = router.caller.hold(new_tokens(4))
    wait_until(lambda: sum(map(sequences, pair)) == 1)
    call.cancel()
    wait_until(lambda: sum(map(cancelled, pair)) == before + 1)


def test_cancelling_before_any_reply_frees_the_worker_too(stack):
    worker = stack.enter_context(serving(*scripted_flags(pace=1)))
    router = stack.enter_context(routing([worker]))
    router.caller.hold([5]).cancel()  # The engine is now in a step, and takes no request until that ends.
    call = router.caller.start([6], max_tokens=FOREVER)
    time.sleep(0.2)
    call.cancel()
    wait_until(lambda: cancelled(worker) == 2)


def test_callers_that_stop_reading_hold_up_nobody_else(pair):
    with routing(pair[:1]) as router:
        idlers = [Caller(router.address) for _ in range(24)]
        calls = [idler.start(new_tokens(50), return_context_logits=True) for idler in idlers]
        assert all(map(worker_of, calls))
        time.sleep(2)  # For their logits, 9 MiB each, to fill every buffer on the way.
        # This deadline comes long before theirs, which would free the way.
        assert list(router.caller.stub.Generate(request([5]), metadata=router.caller.metadata, timeout=10))


def test_only_a_good_token_with_the_generate_scope_is_let_in(router):
    good = token()
    signed = sign_call(load_key().derive(["generate"]), "", "/tailrace.v1.Inference/Generate", b"", int(time.time()))
    for header, code, cause in [
        (None, StatusCode.UNAUTHENTICATED, "no authorization header"),
        ("Bearer x", StatusCode.UNAUTHENTICATED, "malformed"),
        (good[:-64] + "0" * 64, StatusCode.UNAUTHENTICATED, "wrong signature"),
        (token(["stats"]).replace("stats", "generate"), StatusCode.UNAUTHENTICATED, "wrong signature"),
        (token(seconds=-1), StatusCode.UNAUTHENTICATED, "expired"),
        (token(key=Key.generate()), StatusCode.UNAUTHENTICATED, "another key"),
        (token(["admin", "generate"]), StatusCode.UNAUTHENTICATED, "key lacks"),
        (signed, StatusCode.UNAUTHENTICATED, "send a token"),
        (token(["events", "stats"]), StatusCode.PERMISSION_DENIED, "needs the generate scope"),
    ]:
        router.caller.metadata = [("authorization", header)] if header else []
        with refused(code, cause):
            router.caller.generate([5])
        with refused(code, cause):
            router.caller.stub.Tokenize(TokenizeRequest(prompt="Hello"), metadata=router.caller.metadata)
    router.caller.metadata = [("authorization", token(["generate", "stats"]))]
    assert router.caller.generate([5]).tokens == [5]


def test_grpcurl_needs_no_proto_file(pair, router):
    def grpcurl(*arguments, flags=()):
        command = [need_tool("grpcurl"), "-plaintext", *flags, router.address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout

    assert "tailrace.v1.Inference" in grpcurl("list")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    header = "authorization: " + tailrace("token", "--scopes", "generate").stdout.strip()
    body = json.dumps({"prompt": "Hello", "sampling_params": {"max_tokens": 1}})
    output = grpcurl("tailrace.v1.Inference/Generate", flags=["-v", "-H", header, "-d", body])
    assert '"text": "Hello"' in output and any(f"tailrace-worker: {worker.address}" in output for worker in pair)
    # grpcurl took reflection v1; this client knows only v1alpha.
    assert "tailrace.v1.Inference" in ProtoReflectionDescriptorDatabase(router.caller.channel).get_services()


# Workers that come and go


def served_by(router, count=4):
    return Counter(router.caller.generate(new_tokens(2)).worker for _ in range(count))


def test_workers_that_are_down_loading_or_strangers_are_passed_over(stack, pair, tmp_path):
    write_key(Key.generate(), tmp_path / "other.key")
    with serving(*scripted_flags()) as down:
        pass
    loading = stack.enter_context(serving(*scripted_flags(load_seconds=600), ready=False))
    stranger = stack.enter_context(serving(*scripted_flags(), "--key-file", tmp_path / "other.key"))
    router = stack.enter_context(routing([down, loading, stranger]))
    assert not router.caller.is_ready() and router.caller.is_ready("liveness")
    with refused(StatusCode.UNAVAILABLE, "no worker is ready"):
        router.caller.generate([5])

    stack.enter_context(serving(*scripted_flags(), "--event-buffer-max-size", 0, listen=down.address))
    wait_until(router.caller.is_ready)
    assert served_by(router) == {down.address: 4}


@pytest.mark.cold_start
def test_a_draining_worker_finishes_its_requests_and_gets_no_more(stack, pair):
    leaving = stack.enter_context(serving(*caching_flags()))
    router = stack.enter_context(routing([leaving, pair[0]], "--load-cost", 0))
    prompt = new_tokens(64)
    call = router.caller.start(prompt, max_tokens=300)
    assert worker_of(call) == leaving.address
    leaving.process.terminate()
    wait_until(lambda: not Caller(leaving.address).is_ready())
    assert router.caller.generate(prompt).worker == pair[0].address
    assert sum(len(reply.delta.token_ids) for reply in call) == 300
    assert leaving.process.wait(10) == 0


@pytest.mark.cold_start
def test_a_workers_death_fails_only_requests_that_had_a_reply(stack, pair):
    doomed = stack.enter_context(serving(*caching_flags()))
    router = stack.enter_context(routing([doomed, pair[0]], "--load-cost", 0))
    prompt = new_tokens(64)
    begun = router.caller.hold(prompt)
    doomed.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(router.caller.generate, prompt)
        time.sleep(0.5)
        assert not waiting.done()
        doomed.process.kill()
        assert waiting.result().worker == pair[0].address
    with refused(StatusCode.UNAVAILABLE, doomed.address):
        list(begun)


def test_a_request_that_a_worker_refuses_as_unavailable_is_tried_on_another(stack, pair):
    stuck = stack.enter_context(serving(*caching_flags(), "--stall-timeout", 4))
    router = stack.enter_context(routing([stuck, pair[0]], "--load-cost", 0))
    prompt, direct = new_tokens(64), Caller(stuck.address)
    assert router.caller.generate(prompt).worker == stuck.address
    hanging = direct.start([HANG])
    time.sleep(0.3)
    # The worker still counts as ready, so it gets the request, and refuses it on finding itself stuck.
    assert direct.is_ready()
    assert router.caller.generate(prompt).worker == pair[0].address
    assert not direct.is_ready()
    hanging.cancel()


# Starting and stopping


def test_sigterm_lets_requests_finish_and_open_streams_do_not_hold_it_up(router):
    health = HealthStub(router.caller.channel).Watch(HealthCheckRequest(), timeout=30)
    assert next(health).status == HealthCheckResponse.SERVING
    call = router.caller.start([5], max_tokens=100)
    next(call)
    router.process.terminate()
    assert next(health).status == HealthCheckResponse.NOT_SERVING
    assert sum(len(reply.delta.token_ids) for reply in call) == 100
    assert router.process.wait(10) == 0


def test_tls_on_both_sides(stack, tmp_path):
    def certificate(name):
        cert, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        kind = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        command = [need_tool("openssl"), "req", *kind.split(), *extensions.split(), "-out", cert, "-keyout", key]
        subprocess.run(command, check=True, capture_output=True)
        return cert, ["--tls-cert", cert, "--tls-key", key]

    (worker_cert, worker_flags), (router_cert, router_flags) = certificate("worker"), certificate("router")
    worker = stack.enter_context(serving(*scripted_flags(), *worker_flags))
    with routing([worker], *router_flags, "--worker-tls-ca", worker_cert, ca=router_cert) as router:
        assert router.caller.generate([5]).tokens == [5]
    with routing([worker], "--worker-tls-ca", router_cert) as router:
        assert not router.caller.is_ready()


def test_a_bad_start_is_one_line_and_creates_no_key(pair, tmp_path):
    def error(*flags, **variables):
        command = [ROUTER, "--worker", pair[0].address, *flags]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=10)
        assert done.returncode == 1 and not done.stdout and done.stderr.count("\n") == 1
        return done.stderr

    narrow, missing = tmp_path / "narrow.key", str(tmp_path / "missing.key")
    write_key(load_key().derive(["events", "generate"]), narrow)
    # With no key, a router that let this address pass would still stop before it listens.
    assert "--trusted-network" in error("--listen", "0.0.0.0:0", "--key-file", missing)
    assert missing in error("--listen", "0.0.0.0:0", "--trusted-network", "--key-file", missing)
    assert "cannot listen" in error("--listen", pair[0].address)
    assert "not HOST:PORT" in error("--worker", "localhost")
    assert "given twice" in error("--worker", pair[0].address)
    assert "not a PEM" in error("--tls-cert", narrow, "--tls-key", narrow)
    assert "lacks the stats scope" in error("--key-file", narrow, TAILRACE_KEY_FILE=missing)
    assert missing in error(TAILRACE_KEY_FILE=missing)
    assert str(tmp_path / "tailrace" / "key") in error(XDG_CONFIG_HOME=str(tmp_path))
    assert list(tmp_path.iterdir()) == [narrow]
