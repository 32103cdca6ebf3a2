"""A client's end of the same-host data path. The SDK has one, and so has the worker's Inference service."""

import logging
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

import zmq
from grpc import StatusCode

from tailrace_rpc.datapath.best_of import expect_candidates
from tailrace_rpc.datapath.ledger import ErrorFactory, Ledger, LogitsBuffer, Memory, RequestState
from tailrace_rpc.datapath.pipes import AttachmentKeys, Receiver, Sender
from tailrace_rpc.datapath.uploads import UploadSpace, upload_images
from tailrace_rpc.errors import STATUS_BY_NUMBER, RequestError, describe
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, Failure, Region, RequestFrame, ResultFrame, Upload
from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.output_ids import index_of, request_id_of
from tailrace_rpc.trace import Tracer
from tailrace_rpc.v1.inference_pb2 import GenerateRequest

logger = logging.getLogger("tailrace.client")

_ACKNOWLEDGE_BYTES = 1 << 16  # After reading this many bytes of results, tell the worker, which limits unread bytes.


class Arena(Protocol):
    """The part of `tailrace_shm.ArenaReader` that is used here. This package does not import that one."""

    def open_region(self, offset: int, size: int) -> Memory: ...
    def take_released(self) -> list[int]: ...
    def close(self) -> None: ...


class DataPathClient:
    """Sends requests to the worker, and applies their results to the ledger from a thread of its own.

    The ledger's lock also guards the request pipe and `_next_frame`, which collects what is to be sent next.
    """

    def __init__(
        self,
        ledger: Ledger,
        results: Receiver,
        request_address: str,
        keys: AttachmentKeys,
        arena: Arena,
        upload_space: UploadSpace,
        on_broken: Callable[[str], None],
        tracer: Tracer,
    ) -> None:
        # It gets the outputs that wait for `send_edits`, each as a request and an index. It must not block.
        self.on_edits_wanted: Callable[[list[tuple[RequestState, int]]], None] = lambda outputs: None
        self._tracer = tracer
        self._traced_read_frames = tracer.wrap("receive", self._read_frames)
        self.results = results.expect(keys.results)
        self._ledger = ledger
        self._requests = Sender(results.socket.context, request_address, keys.requests)
        self._arena = arena
        self._upload_space = upload_space
        self._on_broken = on_broken
        self._next_frame = RequestFrame()
        self._counter = 0
        self._unsent: list[tuple[int, bytes]] = []  # Counter and payload of frames whose send was interrupted.
        self._unacknowledged_bytes = 0
        self._has_seen_update = False  # Some token came from other weights than version 0.
        self._stop_event = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run_result_thread, name="tailrace-results", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None:
        with self._ledger.lock:
            self._ledger.check_alive()
            size = 0
            for state, request in requests:
                if size > PAGE_BYTES:
                    self._flush()
                    size = 0
                uploads: Sequence[Upload] = ()
                if request.images:
                    request, uploads = upload_images(self._upload_space, state, request)
                expect_candidates(state, request.sampling_params)
                self._ledger.open(state)
                self._next_frame.submissions.add(
                    request_id=state.id,
                    request=request,
                    unwatched=state.unwatched,
                    from_admin=state.from_admin,
                    connection=state.connection,
                    edits_logits=state.processors is not None,
                    uploads=uploads,
                )
                size += request.ByteSize()
            self._flush()

    def send_edits(self, output_ids: Iterable[int]) -> None:
        """Lets the worker sample from these outputs' `editable_logits`."""
        with self._ledger.lock:
            if not self._ledger.death_reason:
                self._next_frame.edited.extend(output_ids)
                self._flush()

    def fail(self, states: Iterable[RequestState], error: ErrorFactory) -> None:
        """Fails requests for a cause on this side, and has the worker drop them."""
        with self._ledger.lock:
            if not self._ledger.death_reason:
                for state in states:
                    if not state.done:
                        self._fail(state, error)
                self._flush()
        self._ledger.wake()

    def tick(self) -> None:
        """Call once a heartbeat. Releases regions that the caller has dropped, and probes for lost frames."""
        with self._ledger.lock:
            if self._ledger.death_reason:
                return
            self._next_frame.released.extend(self._arena.take_released())
            has_requests = bool(self._ledger.requests)
            if not (has_requests or self._needs_flush):
                return
            sent = self._flush(probe=has_requests)
        if not sent:
            self._on_broken("the pipe that carries requests is broken")

    def close(self) -> None:
        """Set `ledger.death_reason` first. Results that have arrived still reach their callers; other requests fail."""
        os.eventfd_write(self._stop_event, 1)
        self._thread.join()
        os.close(self._stop_event)
        self._ledger.fail_all()
        self._tracer.close()
        with self._ledger.lock:
            sent_final_spans = bool(self._tracer.spans) and self._flush()
        self._requests.close(linger_ms=200 if sent_final_spans else 0)
        self.results.close()
        self._arena.close()
        del self._arena, self._upload_space  # The mapping now lasts only as long as the caller's tensors.

    @property
    def _needs_flush(self) -> bool:
        """Whether the worker is waiting for something that the next frame would tell it."""
        frame = self._next_frame
        frees_memory = frame.settled or frame.abandoned or frame.released
        has_content = frees_memory or frame.submissions or self._tracer.spans or self._unsent
        return bool(has_content) or self._unacknowledged_bytes > _ACKNOWLEDGE_BYTES

    def _flush(self, *, probe: bool = False) -> bool:
        """Sends `_next_frame`. Returns False if the worker's end of the pipe has gone."""
        frame = self._next_frame
        frame.released.extend(self._arena.take_released())
        frame.spans.extend(self._tracer.take())
        frame.last_request_id = self._ledger.last_id
        frame.probe = probe
        frame.acknowledged.update(self.results.checker.counters.copy())
        unsent = [*self._unsent, (self._counter + 1, frame.SerializeToString())]
        # Keep this as one assignment: KeyboardInterrupt can be raised anywhere else here, but not inside it. An
        # interrupted frame stays in `_unsent` for the next flush. If it had gone out already, the worker drops
        # the second copy by its counter.
        self._next_frame, self._unsent, self._counter = RequestFrame(), unsent, self._counter + 1
        self._unacknowledged_bytes = 0
        sent = all(self._requests.send(payload, counter) for counter, payload in unsent)
        self._unsent = []
        return sent

    def _settle(self, state: RequestState) -> None:
        if state.sender is None:  # No `Accepted` came, so we do not know its regions, and the worker must free them.
            self._next_frame.abandoned.append(state.id)
        else:
            self._next_frame.settled.append(state.id)

    def _run_result_thread(self) -> None:
        poller = zmq.Poller()
        poller.register(self.results.socket, zmq.POLLIN)
        poller.register(self._stop_event, zmq.POLLIN)
        try:
            while self._stop_event not in dict(poller.poll()):
                self._traced_read_frames(64)
            self._read_frames(10_000)  # Drain what arrived before `close`.
        except Exception as error:
            logger.exception("the result thread failed")
            self._on_broken(f"its results could not be read ({describe(error)})")

    def _read_frames(self, max_frames: int) -> None:
        ledger = self._ledger
        while max_frames and (frame := self.results.receive()):
            max_frames -= 1
            message = ResultFrame.FromString(frame.payload)
            with ledger.lock:
                self._unacknowledged_bytes += len(frame.payload)
                if frame.after_gap:
                    self._fail_sender(frame.sender)
                self._apply(frame.sender, message)
                # With no request in flight, the flush can wait for the next request or heartbeat.
                if ledger.requests and self._needs_flush:
                    self._flush()
        ledger.wake()

    def _apply(self, sender: int, frame: ResultFrame) -> None:
        ledger, outputs = self._ledger, self._ledger.outputs
        # A slice turns a repeated field into a list in one call. Iterating is slower, even over an empty field.
        for accepted in frame.accepted[:]:
            self._accept(sender, accepted)
        for prefilled in frame.prefilled[:]:
            if state := ledger.requests.get(prefilled.request_id):
                state.mark_prefilled(prefilled.cached_tokens, prefilled.prefill_seconds)
        for scores in frame.scores[:]:
            if output := outputs.get(scores.output_id):
                output.add_scores(scores.rows, prompt=scores.prompt)
        if (version := frame.weight_version) or self._has_seen_update:
            self._has_seen_update = True
            for output in filter(None, map(outputs.get, set(frame.token_outputs[:]))):
                output.expect_version(version)
        for output, token in zip(map(outputs.get, frame.token_outputs[:]), frame.tokens[:], strict=True):
            if output:
                output.tokens.append(token)
                if output.on_update:
                    ledger.queue_wakeups(output.on_update)
        for output_id, text in zip(frame.text_outputs[:], frame.texts[:], strict=True):
            if output := outputs.get(output_id):
                output.texts.append(text)
        for custom in frame.results[:]:
            if output := outputs.get(custom.output_id):
                output.add_result(custom.result)
        for failure in frame.failures[:]:
            self._fail_range(failure)
        for ending in frame.endings[:]:
            if state := ledger.end_output(ending.output_id, ending.finish):
                self._settle(state)
        if wanted := [each for each in frame.edits_wanted[:] if each in outputs]:
            self.on_edits_wanted([(ledger.requests[request_id_of(each)], index_of(each)) for each in wanted])

    def _accept(self, sender: int, accepted: Accepted) -> None:
        if (state := self._ledger.requests.get(accepted.request_id)) is None:
            return
        state.sender = sender
        if accepted.prompt_token_ids:
            state.prompt_token_ids = array("i", accepted.prompt_token_ids[:])
        if accepted.HasField("context_logits"):
            state.context_logits = self._logits_buffer(accepted.context_logits)
        for output, region in zip(state.candidates, accepted.generation_logits[:], strict=False):
            output.logits = self._logits_buffer(region)
        if accepted.HasField("context_hidden_states"):
            state.context_hidden_states = self._logits_buffer(accepted.context_hidden_states)
        for output, region in zip(state.candidates, accepted.generation_hidden_states[:], strict=False):
            output.hidden_states = self._logits_buffer(region)
        for output, region in zip(state.candidates, accepted.editable_logits[:], strict=False):
            output.editable_logits = self._logits_buffer(region)
        for output, region in zip(state.candidates, accepted.prompt_logprobs[:], strict=False):
            assert output.prompt_logprobs is not None
            size = region.rows * output.prompt_logprobs.type.itemsize
            output.prompt_logprobs.use_buffer(self._arena.open_region(region.offset, size).view(size))

    def _logits_buffer(self, region: Region) -> LogitsBuffer:
        return LogitsBuffer(partial(self._arena.open_region, region.offset), region.rows, region.columns, region.dtype)

    def _fail_range(self, failure: Failure) -> None:
        error = partial(RequestError, failure.message, STATUS_BY_NUMBER[failure.code])
        ids = range(failure.request_id, failure.request_id + failure.following + 1)
        # A range of lost requests can be far longer than the ledger, so search the ledger instead.
        failed = [known for known in self._ledger.requests if known in ids] if failure.following else ids
        for request_id in failed:
            if state := self._ledger.requests.get(request_id):
                self._fail(state, error)

    def _fail_sender(self, sender: int) -> None:
        """Fails the requests of a sender, one of whose frames was lost.

        That frame may have been the first to mention a request, so requests with no known sender fail too.
        """
        error = partial(RequestError, "a frame of results was lost on its way from the worker", StatusCode.DATA_LOSS)
        for state in list(self._ledger.requests.values()):
            if state.sender in (sender, None):
                self._fail(state, error)

    def _fail(self, state: RequestState, error: ErrorFactory) -> None:
        self._ledger.close(state, error)
        self._settle(state)
