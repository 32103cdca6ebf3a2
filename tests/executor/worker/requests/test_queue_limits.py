"""What may be queued is bounded, for each client and for the worker, and lists pace themselves under the bounds."""

import contextlib

import psutil
import pytest
from grpc import StatusCode

from tailrace import LLM, LoadError, RequestError, SamplingParams
from tests.helpers import FOREVER, scripted_llm
from tests.serving import scripted_flags, serving

pytestmark = pytest.mark.warm_start

ONE = SamplingParams(max_tokens=1)
# For each limit, a request that counts as one of the 4 that a client may have, and 16 that the worker may.
QUARTERS = {"requests": (4, [5], 1), "outputs": (40, [5], 10), "tokens": (4100, [5] * 1000, 1)}


def endless(n=1):
    return SamplingParams(max_tokens=FOREVER, n=n, temperature=1)


def hold(llm, count, prompt=(5,), n=1):
    """Requests that are accepted and never end."""
    outputs = [llm.generate_async(list(prompt), endless(n), streaming=True) for _ in range(count)]
    return [next(output) for output in outputs]


def assert_full(llm, cause, prompt=(5,), n=1):
    with pytest.raises(RequestError, match=cause) as caught:
        llm.generate(list(prompt), endless(n))
    assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
@pytest.mark.parametrize("unit", QUARTERS)
def test_each_limit_holds_for_a_client_and_for_the_worker_and_leaves_room_for_light_clients(unit, transport):
    limit, *request = QUARTERS[unit]
    with serving(*scripted_flags(pace=0.02), f"--max-queued-{unit}", limit) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(LLM.connect(server.address, transport=transport)) for _ in range(8)]
        limits = clients[0].info.limits
        assert (limits[f"max_queued_{unit}"], limits[f"max_total_queued_{unit}"]) == (limit, 4 * limit)
        for llm in clients[:3]:
            hold(llm, 4, *request)
        assert_full(clients[0], f"this client has .* unfinished {unit}, and max_queued_{unit} is {limit}$", *request)
        for llm in clients[3:7]:
            hold(llm, 1, *request)
            if llm is clients[3]:
                assert_full(llm, "last quarter is kept for clients that hold little", *request)
        assert_full(clients[7], f"all clients together .* max_total_queued_{unit} is {4 * limit}$", *request)

        for llm in clients[:3]:
            llm.shutdown()
        clients[7].get_stats(timeout=0)
        while clients[7].get_stats()[-1]["numActiveRequests"] > 4 * request[1]:
            pass
        assert len(hold(clients[7], 4, *request)) == 4


def test_a_request_that_could_never_fit_is_told_so_and_text_and_options_count_as_tokens():
    with scripted_llm(max_queued_tokens=1000, max_queued_outputs=8) as llm:
        assert_full(llm, "^the request counts as 9 outputs; max_queued_outputs is 8$", n=9)
        for arguments in ({"inputs": "x" * 4100}, {"inputs": [5], "cache_salt": "s" * 4100}):
            with pytest.raises(RequestError, match=r"^the request counts as 102\d tokens; max_queued_tokens is 1000$"):
                llm.generate(**arguments)
        assert llm.generate([5] * 990, ONE).finished


def test_the_default_limits_follow_a_raised_max_queued_requests_and_must_be_positive():
    with scripted_llm(max_queued_requests=2_000_000) as llm:
        assert llm.info.limits["max_queued_outputs"] == 2_000_000
    with pytest.raises(LoadError, match="max_total_queued_tokens must be above 0"):
        scripted_llm(max_total_queued_tokens=0)


@pytest.mark.parametrize("transport", ["zmq", "grpc"])
def test_a_list_paces_itself_and_slows_down_when_others_have_filled_the_worker(transport):
    flags = ["--max-queued-outputs", 60, "--max-total-queued-outputs", 80, "--max-queued-tokens", 4000]
    with (
        serving(*scripted_flags(pace=0.002), *flags) as server,
        LLM.connect(server.address, transport=transport) as llm,
        LLM.connect(server.address) as other,
    ):

        def run(length, n):
            prompts = [[row] * length for row in range(100)]
            results = llm.generate(prompts, SamplingParams(max_tokens=2, n=n, temperature=1), use_tqdm=False)
            assert [result.outputs[-1].token_ids for result in results] == [[row] * 2 for row in range(100)]
            return llm.get_totals()["finished"]["error"]

        assert run(500, 1) == 0 and run(2, 10) == 0
        llm.generate([1])  # A request counts until its client confirms the result, which this one's frame does.
        hold(other, 1, n=55)
        assert run(2, 2) > 0  # Some rows were refused, and sent again.
        hold(llm, 1, n=25)
        outcomes = list(llm.generate_iter([[5]] * 5, ONE))
        assert [str(outcome).startswith("the queue is full") for outcome in outcomes] == [True] * 5


def test_a_backlog_takes_little_of_the_workers_memory():
    with scripted_llm(pace=0.01, max_batch_size=4) as llm:
        worker = psutil.Process(llm.info.pids[0])
        hold(llm, 4)
        before = worker.memory_info().rss
        for _ in range(1000):
            llm.generate_async([5], endless(256))
            llm.generate_async(list(range(1000, 9000)), endless())
        while llm.get_stats()[-1]["numQueuedRequests"] < 257_000:
            pass
        assert worker.memory_info().rss - before < 100 << 20  # 8 million tokens take 32 MB.
