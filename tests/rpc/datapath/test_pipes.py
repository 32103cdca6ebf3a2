"""Forged, replayed and lost frames: first the rules, then on the pipes of a real worker."""

import pytest
import zmq
from grpc import StatusCode

from tailrace import RequestError, SamplingParams
from tailrace_rpc.control.methods import FETCH_STATS
from tailrace_rpc.datapath.pipes import FrameChecker, Receiver, Sender, seal
from tailrace_rpc.internal.v1.frames_pb2 import RequestFrame, ResultFrame
from tailrace_rpc.limits import INDEX_BITS, MAX_FRAME_BYTES
from tests.helpers import FOREVER, idle_stats, scripted_llm, wait_until

KEY = bytes(32)


def test_no_byte_of_a_frame_can_change_or_go():
    frame, checker = seal(KEY, 3, 1, b"payload"), FrameChecker(KEY)
    for place in range(len(frame)):
        assert checker.open(frame[:place] + bytes([frame[place] ^ 1]) + frame[place + 1 :]) is None
        assert checker.open(frame[:place]) is None
    assert checker.dropped == 2 * len(frame)
    assert checker.open(frame) == (3, 1, b"payload", False)


def test_each_sender_counts_for_itself():
    checker = FrameChecker(KEY)
    opened = [checker.open(seal(KEY, *frame, b"")) for frame in [(0, 1), (1, 1), (0, 1), (0, 3), (0, 2), (1, 2)]]
    assert [frame and frame.after_gap for frame in opened] == [False, False, None, True, None, False]


def test_an_oversized_frame_is_refused_by_the_sender_and_costs_no_other():
    with zmq.Context() as context:
        receiver = Receiver(context).expect(KEY)
        sender = Sender(context, receiver.address, KEY)
        with pytest.raises(ValueError, match="over the limit"):
            sender.send(bytes(MAX_FRAME_BYTES + 1))
        sender.send(b"next")
        assert wait_until(receiver.receive) == (0, 1, b"next", False)
        sender.close(), receiver.close()


@pytest.fixture
def llm():
    with scripted_llm(pace=0.005, stall_timeout=2) as llm:
        yield llm


def datapath_of(llm):
    return llm._proxy.transport._datapath


def inject(address, *frames):
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.linger = 5000
        socket.connect(address)
        for frame in frames:
            socket.send(frame)


def tap(llm, lose=lambda frame: False):
    """Records the raw result frames, and loses those that `lose` picks."""
    checker, seen = datapath_of(llm).results.checker, []
    real = checker.open

    def open_frame(data):
        seen.append(data)
        return None if lose(ResultFrame.FromString(data[12:-32])) else real(data)

    checker.open = open_frame
    return seen


def test_forged_and_replayed_results_are_dropped_and_counted(llm):
    seen, results = tap(llm), datapath_of(llm).results
    output = llm.generate_async([5, 6], SamplingParams(max_tokens=200), streaming=True)
    next(output)
    forged = ResultFrame(token_outputs=[output.request_id << INDEX_BITS], tokens=[999]).SerializeToString()
    inject(results.address, seal(KEY, 0, 10**6, forged), seen[0])
    assert output.result().outputs[0].token_ids == [5, 6] * 100
    wait_until(lambda: results.checker.dropped == 2)


def test_forged_and_replayed_requests_are_dropped_and_counted(llm):
    sender = datapath_of(llm)._requests
    llm.generate([1], SamplingParams(max_tokens=1))
    frame = RequestFrame(submissions=[{"request_id": 7, "request": {"prompt_token_ids": {"ids": [1]}}}])
    payload = frame.SerializeToString()
    inject(sender._socket.last_endpoint, seal(KEY, 0, 99, payload), seal(sender._key, 0, 1, payload), b"")

    def totals():
        return llm._proxy.channel.call(FETCH_STATS, FETCH_STATS.request()).totals

    wait_until(lambda: totals().dropped_frames == 3)
    assert llm.generate([2], SamplingParams(max_tokens=2)).outputs[0].token_ids == [2, 2]
    assert totals().generated_tokens == 3


@pytest.mark.parametrize("which", ["first", "middle", "last"])
def test_a_lost_result_frame_is_an_error_and_never_missing_tokens(llm, which):
    token = {"first": 11, "middle": 13, "last": 15}[which]
    tap(llm, lambda frame: token in frame.tokens)
    output = llm.generate_async([11, 12, 13, 14, 15], SamplingParams(max_tokens=5, return_generation_logits=True))
    with pytest.raises(RequestError, match="lost") as caught:
        output.result(timeout=20)
    assert caught.value.code == StatusCode.DATA_LOSS
    assert output.outputs[0].token_ids == list(range(11, token))
    assert llm.generate([1, 2], SamplingParams(max_tokens=3)).outputs[0].token_ids == [1, 2, 1]


def test_a_lost_request_frame_is_an_error_and_never_a_hang(llm):
    running = llm.generate_async([1], SamplingParams(max_tokens=FOREVER))
    sender = datapath_of(llm)._requests
    real = sender.send

    def lose_submissions(payload, counter):
        return bool(RequestFrame.FromString(payload).submissions) or real(payload, counter)

    sender.send = lose_submissions
    lost = [llm.generate_async([2]) for _ in range(3)]
    sender.send = real
    for output in [running, *lost]:
        with pytest.raises(RequestError, match="lost"):
            output.result(timeout=20)
    assert llm.generate([3], SamplingParams(max_tokens=2)).outputs[0].token_ids == [3, 3]
    idle_stats(llm)
