"""The same-host transport: requests and results over zmq, logits in shared memory."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial

import zmq
from grpc import StatusCode

from tailrace._ledger import ErrorFactory, Ledger, Matrix, RequestState, row_bytes
from tailrace_rpc import methods
from tailrace_rpc.channel import CALL_SECONDS, Channel
from tailrace_rpc.errors import STATUS_BY_NUMBER, RequestError, describe
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, Failure, Region, ResultFrame
from tailrace_rpc.link import Link
from tailrace_rpc.pipes import FRAME_VERSION, AttachmentKeys, Receiver, new_context
from tailrace_rpc.v1.control_pb2 import AbortRequest, Attached, DataPathOffer
from tailrace_rpc.v1.inference_pb2 import GenerateRequest
from tailrace_shm import ArenaReader, take_descriptor

logger = logging.getLogger("tailrace.client")


class LocalTransport:
    """Made in two steps, around the Attach call: send `offer`, then `open` with the worker's answer."""

    name = "zmq"

    def __init__(self, channel: Channel, ledger: Ledger, on_broken: Callable[[str], None]) -> None:
        self._channel = channel
        self._ledger = ledger
        self._on_broken = on_broken
        self._context = new_context()
        self._results = Receiver(self._context)
        self._thread: threading.Thread | None = None
        self._aborts: set[object] = set()  # Dropping a call's future would cancel the call.
        self.offer = DataPathOffer(
            frame_version=FRAME_VERSION, result_address=self._results.address, nonce=secrets.token_bytes(16)
        )

    def open(self, attached: Attached) -> bool:
        """False where the worker is on another host."""
        keys = AttachmentKeys.derive(self._channel.key, attached.attachment_id, self.offer.nonce)
        if (descriptor := take_descriptor(attached.arena_address, keys.arena)) is None:
            return False
        self._arena = ArenaReader(descriptor)
        self._attachment_id = attached.attachment_id
        self._link = Link(self._context, self._results, attached.request_address, keys)
        self._stop = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._receive, name="tailrace-results", daemon=True)
        self._thread.start()
        return True

    def submit(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None:
        with self._ledger.lock:
            self._ledger.check_alive()
            self._link.release(self._arena.take_released())
            for state, request in requests:
                self._ledger.open(state)
                self._link.submit(state.id, request)
            self._link.flush()

    def abort(self, states: list[RequestState]) -> None:
        request = AbortRequest(attachment_id=self._attachment_id, request_ids=[state.id for state in states])
        call = self._channel.start(methods.ABORT, request, CALL_SECONDS)
        self._aborts.add(call)
        call.add_done_callback(self._aborts.discard)

    def tick(self) -> None:
        """Once a heartbeat: frees what the caller has dropped, and brings lost frames to light."""
        with self._ledger.lock:
            if self._ledger.death:
                return
            self._link.release(self._arena.take_released())
            waiting = bool(self._ledger.requests)
            sent = self._link.flush(probe=waiting) if waiting or self._link.due else True
        if not sent:
            self._on_broken("the pipe that carries requests is broken")

    def close(self) -> None:
        """With `ledger.death` set, or before `open`. Results that have arrived still reach their callers."""
        if self._thread:
            os.eventfd_write(self._stop, 1)
            self._thread.join()
            os.close(self._stop)
            self._ledger.fail_all()
            self._arena.close()
            del self._arena  # Its mapping now lasts only as long as the caller's tensors.
        self._context.destroy(linger=0)

    def _receive(self) -> None:
        poller = zmq.Poller()
        poller.register(self._results.socket, zmq.POLLIN)
        poller.register(self._stop, zmq.POLLIN)
        try:
            while self._stop not in dict(poller.poll()):
                self._take_frames(64)
            self._take_frames(10_000)
        except Exception as error:
            logger.exception("the result thread failed")
            self._on_broken(f"its results could not be read ({describe(error)})")

    def _take_frames(self, most: int) -> None:
        ledger = self._ledger
        for sender, after_gap, frame in self._link.receive(most):
            with ledger.lock:
                if after_gap:
                    self._fail_sender(sender)
                self._apply(sender, frame)
        with ledger.lock:
            # With nothing in flight, what is due can ride with the next request or heartbeat.
            if ledger.requests and self._link.due:
                self._link.flush()
        ledger.wake()

    def _apply(self, sender: int, frame: ResultFrame) -> None:
        ledger, tracks = self._ledger, self._ledger.tracks
        for accepted in frame.accepted:
            self._accept(sender, accepted)
        for prefilled in frame.prefilled:
            if state := ledger.requests.get(prefilled.request_id):
                state.cached_tokens = prefilled.cached_tokens
        for scores in frame.scores:
            if track := tracks.get(scores.output_id):
                track.add_scores(scores.rows, prompt=scores.prompt)
        # A slice turns a column into a list in one call, which beats iterating over it.
        for output_id, token in zip(frame.token_outputs[:], frame.tokens[:], strict=True):
            if track := tracks.get(output_id):
                track.tokens.append(token)
                if track.on_news:
                    ledger.announce(track.on_news)
        for output_id, text in zip(frame.text_outputs[:], frame.texts[:], strict=True):
            if track := tracks.get(output_id):
                track.texts.append(text)
        for ending in frame.endings:
            if state := ledger.end_output(ending.output_id, ending.finish):
                self._link.settle(state.id, knows_regions=state.sender is not None)
        for failure in frame.failures:
            self._fail_range(failure)

    def _accept(self, sender: int, accepted: Accepted) -> None:
        if (state := self._ledger.requests.get(accepted.request_id)) is None:
            return
        state.sender = sender
        if accepted.prompt_token_ids:
            state.prompt_token_ids = accepted.prompt_token_ids[:]
        if accepted.HasField("context_logits"):
            state.context_logits = self._matrix(accepted.context_logits)
        for track, region in zip(state.tracks, accepted.generation_logits, strict=False):
            track.logits = self._matrix(region)

    def _matrix(self, region: Region) -> Matrix:
        size = region.rows * row_bytes(region.columns, region.dtype)
        return Matrix(self._arena.lease(region.offset, size), region.columns, region.dtype)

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
        self._link.settle(state.id, knows_regions=state.sender is not None)
