"""A client's end of the same-host data path. The SDK has one, and so has the worker's Generate service."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import zmq
from grpc import StatusCode

from tailrace_rpc.datapath.ledger import ErrorFactory, Ledger, LogitsBuffer, Memory, RequestState
from tailrace_rpc.datapath.pipes import AttachmentKeys, Receiver, Sender
from tailrace_rpc.errors import STATUS_BY_NUMBER, RequestError, describe
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, Failure, Region, RequestFrame, ResultFrame
from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.trace import Tracer
from tailrace_rpc.v1.inference_pb2 import GenerateRequest

logger = logging.getLogger("tailrace.client")

_ACKNOWLEDGE_BYTES = 1 << 16


class Arena(Protocol):
    def open_region(self, offset: int, size: int) -> Memory: ...
    def take_released(self) -> list[int]: ...
    def close(self) -> None: ...


class DataPathClient:
    """Sends a ledger's requests, and applies their results to it from a thread of its own.

    The ledger's lock also guards the request pipe and the frame that is gathering for it.
    """

    def __init__(
        self,
        ledger: Ledger,
        results: Receiver,
        request_address: str,
        keys: AttachmentKeys,
        arena: Arena,
        on_broken: Callable[[str], None],
        tracer: Tracer,
    ) -> None:
        self._tracer = tracer
        self._take = tracer.wrap("receive", self._take_frames)
        self.results = results.expect(keys.results)
        self._ledger = ledger
        self._requests = Sender(results.socket.context, request_address, keys.requests)
        self._arena = arena
        self._on_broken = on_broken
        self._next = RequestFrame()
        self._counter = 0
        self._unsent: list[tuple[int, bytes]] = []
        self._unacknowledged_bytes = 0
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._receive, name="tailrace-results", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None:
        with self._ledger.lock:
            self._ledger.check_alive()
            size = 0
            for state, request in requests:
                if size > PAGE_BYTES:
                    self._flush()
                    size = 0
                self._ledger.open(state)
                self._next.submissions.add(
                    request_id=state.id, request=request, unwatched=state.unwatched, from_admin=state.from_admin
                )
                size += request.ByteSize()
            self._flush()

    def tick(self) -> None:
        """Once a heartbeat: frees what the caller has dropped, and brings lost frames to light."""
        with self._ledger.lock:
            if self._ledger.death:
                return
            self._next.released.extend(self._arena.take_released())
            waiting = bool(self._ledger.requests)
            sent = self._flush(probe=waiting) if waiting or self._due else True
        if not sent:
            self._on_broken("the pipe that carries requests is broken")

    def close(self) -> None:
        """With `ledger.death` set. Results that have arrived still reach their callers; the rest fail."""
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        self._ledger.fail_all()
        self._tracer.close()
        with self._ledger.lock:
            last_words = bool(self._tracer.spans) and self._flush()
        self._requests.close(linger_ms=200 if last_words else 0)
        self.results.close()
        self._arena.close()
        del self._arena  # Its mapping now lasts only as long as the caller's tensors.

    @property
    def _due(self) -> bool:
        """Whether the worker is waiting for something that the next frame would tell it."""
        frame = self._next
        freed = frame.settled or frame.abandoned or frame.released or self._tracer.spans
        return bool(freed or self._unsent or frame.submissions) or self._unacknowledged_bytes > _ACKNOWLEDGE_BYTES

    def _flush(self, *, probe: bool = False) -> bool:
        frame = self._next
        frame.released.extend(self._arena.take_released())
        frame.spans.extend(self._tracer.take())
        frame.last_request_id, frame.probe = self._ledger.last_id, probe
        frame.acknowledged.update(self.results.checker.counters.copy())
        # Ctrl-C can land anywhere here but inside this one assignment. A frame that it keeps from going out
        # goes with the next, and one that it makes go out twice is dropped by its counter.
        unsent = [*self._unsent, (self._counter + 1, frame.SerializeToString())]
        self._next, self._unsent, self._counter = RequestFrame(), unsent, self._counter + 1
        self._unacknowledged_bytes = 0
        sent = all(self._requests.send(payload, counter) for counter, payload in unsent)
        self._unsent = []
        return sent

    def _settle(self, state: RequestState) -> None:
        (self._next.abandoned if state.sender is None else self._next.settled).append(state.id)

    def _receive(self) -> None:
        poller = zmq.Poller()
        poller.register(self.results.socket, zmq.POLLIN)
        poller.register(self._stop, zmq.POLLIN)
        try:
            while self._stop not in dict(poller.poll()):
                self._take(64)
            self._take_frames(10_000)
        except Exception as error:
            logger.exception("the result thread failed")
            self._on_broken(f"its results could not be read ({describe(error)})")

    def _take_frames(self, most: int) -> None:
        ledger = self._ledger
        while most and (frame := self.results.receive()):
            most -= 1
            message = ResultFrame.FromString(frame.payload)
            with ledger.lock:
                self._unacknowledged_bytes += len(frame.payload)
                if frame.after_gap:
                    self._fail_sender(frame.sender)
                self._apply(frame.sender, message)
                # With nothing in flight, what is due can ride with the next request or heartbeat.
                if ledger.requests and self._due:
                    self._flush()
        ledger.wake()

    def _apply(self, sender: int, frame: ResultFrame) -> None:
        ledger, outputs = self._ledger, self._ledger.outputs
        for accepted in frame.accepted:
            self._accept(sender, accepted)
        for prefilled in frame.prefilled:
            if state := ledger.requests.get(prefilled.request_id):
                state.cached_tokens = prefilled.cached_tokens
        for scores in frame.scores:
            if output := outputs.get(scores.output_id):
                output.add_scores(scores.rows, prompt=scores.prompt)
        # A slice turns a column into a list in one call, which beats iterating over it.
        for output, token in zip(map(outputs.get, frame.token_outputs[:]), frame.tokens[:], strict=True):
            if output:
                output.tokens.append(token)
                if output.on_news:
                    ledger.announce(output.on_news)
        for output_id, text in zip(frame.text_outputs[:], frame.texts[:], strict=True):
            if output := outputs.get(output_id):
                output.texts.append(text)
        for custom in frame.results:
            if output := outputs.get(custom.output_id):
                output.add_result(custom.result)
        for failure in frame.failures:
            self._fail_range(failure)
        for ending in frame.endings:
            if state := ledger.end_output(ending.output_id, ending.finish):
                self._settle(state)

    def _accept(self, sender: int, accepted: Accepted) -> None:
        if (state := self._ledger.requests.get(accepted.request_id)) is None:
            return
        state.sender = sender
        if accepted.prompt_token_ids:
            state.prompt_token_ids = accepted.prompt_token_ids[:]
        if accepted.HasField("context_logits"):
            state.context_logits = self._matrix(accepted.context_logits)
        for output, region in zip(state.outputs, accepted.generation_logits, strict=False):
            output.logits = self._matrix(region)
        for output, region in zip(state.outputs, accepted.prompt_logprobs, strict=False):
            assert output.prompt_logprobs is not None
            size = region.rows * output.prompt_logprobs.type.itemsize
            output.prompt_logprobs.point_at(self._arena.open_region(region.offset, size).view(size))

    def _matrix(self, region: Region) -> LogitsBuffer:
        return LogitsBuffer(partial(self._arena.open_region, region.offset), region.rows, region.columns, region.dtype)

    def _fail_range(self, failure: Failure) -> None:
        error = partial(RequestError, failure.message, STATUS_BY_NUMBER[failure.code])
        ids = range(failure.request_id, failure.request_id + failure.following + 1)
        for request_id in [known for known in self._ledger.requests if known in ids] if failure.following else ids:
            if state := self._ledger.requests.get(request_id):
                self._fail(state, error)

    def _fail_sender(self, sender: int) -> None:
        """The lost frame may have been the first to mention a request, so those with no sender fail too."""
        error = partial(RequestError, "a frame of results was lost on its way from the worker", StatusCode.DATA_LOSS)
        for state in [state for state in self._ledger.requests.values() if state.sender in (sender, None)]:
            self._fail(state, error)

    def _fail(self, state: RequestState, error: ErrorFactory) -> None:
        self._ledger.close(state, error)
        self._settle(state)
