"""One worker and several clients: no client's backlog, large request or mass abort holds up another."""

import contextlib
from collections import Counter

import pytest
from grpc import StatusCode
from transformers import AutoTokenizer

from tailrace import LLM, PostprocParams, RequestError, SamplingParams
from tailrace_executor.memory import available_memory
from tailrace_rpc.control import methods
from tailrace_rpc.v1.inference_pb2 import TokenizeRequest
from tailrace_tools.bench.null_engine import VOCAB_SIZE
from tests.helpers import FOREVER, SMOL, idle_stats, scripted_llm, wait_until
from tests.serving import scripted_flags, serving, tiny_flags

pytestmark = pytest.mark.warm_start

ENDLESS, ONE = SamplingParams(max_tokens=FOREVER), SamplingParams(max_tokens=1)
TRUNCATED = SamplingParams(max_tokens=2, truncate_prompt_tokens=2)
HUGE_TEXT = "The water leaves the wheel. " * 140_000
TRANSPORTS = ["zmq", "grpc"]


@contextlib.contextmanager
def two_clients(server, transport="zmq"):
    with (
        LLM.connect(server.address, transport=transport) as one,
        LLM.connect(server.address, transport=transport) as two,
    ):
        yield one, two
    with LLM.connect(server.address) as llm:
        idle_stats(llm)


def newest_stats(llm):
    (record,) = llm._proxy.channel.call(methods.FETCH_STATS, methods.FETCH_STATS.request(latest=True)).stats or [None]
    return record


def wait_for_queue(llm, outputs):
    wait_until(lambda: (record := newest_stats(llm)) and record.num_queued_requests >= outputs)


def wait_for_two_steps(llm):
    now = newest_stats(llm).iter
    wait_until(lambda: newest_stats(llm).iter >= now + 2)


@pytest.fixture(scope="module")
def server():
    flags = ["--max-batch-size", 4, "--post-processor=ending=tests.post_processors:whoami"]
    with serving(*scripted_flags(pace=0.002, tokenizer=SMOL), *flags) as server:
        yield server


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_tenant_waits_behind_no_other_tenant_of_its_client(server, transport):
    with two_clients(server, transport) as (llm, _):
        backlog = [llm.generate_async([5], SamplingParams(max_tokens=50), tenant="a") for _ in range(1000)]
        assert llm.generate_async([6], SamplingParams(max_tokens=1), tenant="b").result(60).outputs[0].token_ids == [6]
        assert sum(each.finished for each in backlog) < 250
        for each in backlog:
            each.abort()
        assert all(each.result(60).finished for each in backlog)
        with pytest.raises(RequestError, match="tenant must have at most 256 bytes"):
            llm.generate_async([5], tenant="é" * 129).result()


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("n", [1, 100])
def test_a_newcomer_gets_the_first_slot_that_a_backlog_frees(server, transport, n):
    with two_clients(server, transport) as (busy, newcomer):
        holders = [busy.generate_async([5], ENDLESS, streaming=True) for _ in range(4)]
        for holder in holders:
            next(holder)
        backlog = [busy.generate_async([5], SamplingParams(max_tokens=FOREVER, n=n)) for _ in range(300 // n)]
        wait_for_queue(busy, 300)
        late = newcomer.generate_async([6], ONE)
        wait_for_queue(busy, 301)
        holders[0].abort()
        assert late.result(20).outputs[0].token_ids == [6]
        assert not any(output.finished for output in backlog)
        wait_until(lambda: newest_stats(busy).num_active_requests == 4)  # Alone again, it has every slot.


def test_the_torch_engine_preempts_for_a_newcomer_and_the_preempted_lose_nothing(tiny_llama):
    params = SamplingParams(max_tokens=None, n=16, temperature=1, seed=0, ignore_eos=True)
    with serving(*tiny_flags(tiny_llama, blocks=2000), "--max-batch-size", 4) as server, two_clients(server) as clients:
        hog, newcomer = clients
        alone = [output.token_ids for output in hog.generate([5, 6], params).outputs]
        assert not hog.get_totals()["preemptions"]
        shared = hog.generate_async([5, 6], params, streaming=True)
        next(shared)
        for _ in range(3):
            wait_for_two_steps(hog)  # Until then, a slot may be free: the one that the last newcomer left.
            assert newcomer.generate([7], ONE).finished
        assert [output.token_ids for output in shared.result().outputs] == alone
        assert hog.get_totals()["preemptions"] >= 2  # One may have come just as an output ended.


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tokens_flow_and_a_page_of_text_passes_while_megabytes_are_tokenized(server, transport):
    with two_clients(server, transport) as (noisy, other):
        huge = [noisy.generate_async(HUGE_TEXT, TRUNCATED) for _ in range(2)]
        assert other.generate("A page. " * 1000, SamplingParams(max_tokens=20)).outputs[0].length == 20
        assert noisy.generate("Short.", ONE).finished
        assert other._proxy.channel.call(methods.TOKENIZE, TokenizeRequest(prompt="A")).token_ids
        assert not huge[1].finished
        huge[1].abort()
        assert huge[0].result(120).outputs[0].text == ". "
        assert huge[1].result(20).outputs[0].finish_reason == "cancelled"


def test_a_large_request_that_is_invalid_or_aborted_ends_like_a_small_one(server):
    with two_clients(server) as (llm, _):
        text = HUGE_TEXT[:400_000]
        with pytest.raises(RequestError, match="temperature must be at least 0"):
            llm.generate(text, SamplingParams(temperature=-1))
        plain = llm.generate_async(text, SamplingParams(n=3, temperature=1))
        custom = llm.generate_async(text, ENDLESS, postproc_params=PostprocParams("ending"))
        plain.abort(), custom.abort()
        assert [output.finish_reason for output in plain.result(20).outputs] == ["cancelled"] * 3
        (output,) = custom.result(60).outputs
        assert output.finish_reason == "cancelled" and output.postprocess_result is not None


def test_a_chat_template_that_would_take_hours_holds_up_nobody_and_is_stopped():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = (
        "{% for a in messages %}{% for b in messages if a.role == b.content %}{% endfor %}{% endfor %}x"
    )
    message = {"role": "user", "content": "Hi"}
    with scripted_llm(tokenizer=tokenizer, stall_timeout=1) as llm:
        slow = llm.chat_async([message] * 50_000, TRUNCATED)
        assert llm.chat([message], SamplingParams(max_tokens=3)).outputs[0].text == "xxx" and not slow.finished
        with pytest.raises(RequestError, match=r"chat template .* still running after stall_timeout \(1 s\)"):
            slow.result(200)


@pytest.mark.parametrize(
    "options", [{"cache_salt": "s" * 3_000_000}, {"stop_token_ids": list(range(100, 49_000))}], ids=["salt", "stop ids"]
)
def test_the_outputs_of_a_large_request_reach_the_engine_a_few_at_a_time(options):
    salt = options.pop("cache_salt", None)
    with scripted_llm() as llm:
        result = llm.generate([5], SamplingParams(max_tokens=1, n=256, temperature=1, **options), cache_salt=salt)
        started = [record["numNewActiveRequests"] for record in llm.get_stats()]
    assert [output.token_ids for output in result.outputs] == [[5]] * 256
    assert sum(started) == 256 and max(started) <= 20


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ten_thousand_aborts_all_arrive_in_a_few_calls(server, transport, monkeypatch):
    with two_clients(server, transport) as (llm, _):
        calls, call = [], llm._proxy.channel.call
        monkeypatch.setattr(
            llm._proxy.channel, "call", lambda method, *rest: calls.append(method) or call(method, *rest)
        )
        outputs = [llm.generate_async([5], ENDLESS) for _ in range(10_000)]
        wait_for_queue(llm, 500)
        for output in outputs:
            output.abort()
        assert Counter(output.result(60).outputs[0].finish_reason for output in outputs) == {"cancelled": 10_000}
        assert idle_stats(llm) and calls.count(methods.ABORT) < 1000


def test_an_abort_whose_call_fails_is_sent_again(server, monkeypatch):
    with two_clients(server) as (llm, _):
        failures, call = [RequestError("too slow", StatusCode.DEADLINE_EXCEEDED)] * 2, llm._proxy.channel.call

        def unreliable(method, *rest):
            if method is methods.ABORT and failures:
                raise failures.pop()
            return call(method, *rest)

        monkeypatch.setattr(llm._proxy.channel, "call", unreliable)
        output = llm.generate_async([5], ENDLESS)
        output.abort()
        assert output.result(20).outputs[0].finish_reason == "cancelled" and not failures


def test_a_burst_over_grpc_opens_only_some_calls_at_a_time_and_all_finish():
    with serving(*scripted_flags(), "--max-queued-requests", 600) as server, two_clients(server, "grpc") as (llm, _):
        outputs = [llm.generate_async([number], ONE) for number in range(3000)]
        assert [output.result(120).outputs[0].token_ids for output in outputs] == [[number] for number in range(3000)]


def test_a_request_for_logits_waits_its_turn_for_memory_that_other_clients_have_reserved():
    """Each request reserves over half of the free memory, and writes only a few rows of it."""
    params = SamplingParams(max_tokens=int(0.6 * available_memory()) // (4 * VOCAB_SIZE), return_generation_logits=True)
    flags = [*scripted_flags(pace=0.05), "--max-logits-bytes", params.max_tokens * 4 * VOCAB_SIZE]
    with serving(*flags) as server, two_clients(server) as (hog, other):
        first, second = (hog.generate_async([5], params, streaming=True) for _ in range(2))
        next(first)
        waiting = other.generate_async([6], params, streaming=True)
        assert other.generate([7], ONE).finished and not waiting.finished and not waiting.outputs[0].length
        first.abort()
        assert next(waiting).outputs[0].generation_logits[0, 0] == 6 and not second.outputs[0].length
        waiting.abort()
        assert next(second).outputs[0].length
