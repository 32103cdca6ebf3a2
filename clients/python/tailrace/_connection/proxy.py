"""The SDK's side of one attachment: it carries requests, watches the worker's health, and shuts down exactly once."""

import atexit
import contextlib
import importlib
import logging
import math
import signal
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, Protocol

from grpc import StatusCode

from tailrace._connection.aborts import AbortSender
from tailrace._connection.diagnosis import detached_reason, worker_lives_on
from tailrace._connection.local import LocalTransport
from tailrace._connection.remote import RemoteTransport
from tailrace._request_parts.processors import Processors
from tailrace._result_parts.ledger import AttachmentLedger
from tailrace_rpc.capabilities import Capability
from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import CALL_SECONDS, Channel, Stream
from tailrace_rpc.control.methods import In, Method, Out
from tailrace_rpc.datapath.ledger import RequestState
from tailrace_rpc.errors import RequestError
from tailrace_rpc.host.process import Child
from tailrace_rpc.host.silence import SilenceTimer
from tailrace_rpc.limits import MAX_WAIT_SECONDS, heartbeat_period
from tailrace_rpc.v1.control_pb2 import (
    Attached,
    AttachRequest,
    AttachResponse,
    Heartbeat,
    ShutdownRequest,
    TrainingState,
)
from tailrace_rpc.v1.inference_pb2 import GenerateRequest

logger = logging.getLogger("tailrace.client")

SHUT_DOWN = "the LLM was shut down"
_EXIT_SECONDS = 2.0  # For an owned worker: after the Shutdown call, and again after SIGTERM.


class Transport(Protocol):
    name: str

    def submit(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None: ...
    def abort(self, states: list[RequestState]) -> None: ...
    def tick(self) -> None: ...
    def close(self) -> None: ...


class Proxy:
    """Owns the channel, and the worker if `child` is given. It closes them even when attaching fails.

    Any thread may call `_end`. Only the watcher thread then tears things down, so that no thread joins itself.
    """

    def __init__(self, channel: Channel, child: Child | None, transport: str, earlier_requests: int = 0) -> None:
        self.channel = channel
        self.ledger = AttachmentLedger(earlier_requests)
        self.llm_was_collected = False  # Once true, the attachment ends when its last request has finished.
        self.on_closed: list[Callable[[], object]] = []  # Called on the watcher thread, once all is torn down.
        self._child = child
        self._aborts = AbortSender(channel)
        self._name = f"the worker (pid {child.pid})" if child else f"the worker at {channel.address}"
        self._last_heartbeat = Heartbeat()
        self._heartbeat_count = 0
        self.training = TrainingState()  # The newest that the worker has reported.
        self._workers_reason: str | None = None  # Why the worker ended the attachment, if it said.
        self._silence = SilenceTimer(math.inf)  # The watcher replaces it, once the heartbeat's period is known.
        self._ending = threading.Event()
        self._orderly = False  # Whether an owned worker is asked to shut down, rather than killed.
        with contextlib.ExitStack() as undo:
            undo.callback(self._close_channel_and_worker)
            self.transport: Transport = self._attach(transport)
            undo.pop_all()
        threading.Thread(target=self._read_heartbeats, name="tailrace-heartbeats", daemon=True).start()
        self._watcher = threading.Thread(target=self._watch, name="tailrace-watcher", daemon=True)
        self._watcher.start()
        atexit.register(self.shutdown)

    def new_state(self, request: GenerateRequest, processors: Processors | None, *, streaming: bool) -> RequestState:
        state = RequestState(request, streaming)
        if request.images and Capability.IMAGES not in self.info.capabilities:  # An older worker would ignore them.
            cause = f"images need the capability {Capability.IMAGES}, which this worker's engine lacks"
            raise RequestError(cause, StatusCode.FAILED_PRECONDITION)
        if processors:
            if self.transport.name != "zmq":
                cause = "logits processors need shared memory with the worker, and this LLM's transport is grpc"
                raise RequestError(cause, StatusCode.FAILED_PRECONDITION)
            if Capability.LOGITS_EDITS not in self.info.capabilities:  # An older worker would ignore them.
                cause = f"logits processors need the capability {Capability.LOGITS_EDITS}, which this worker lacks"
                raise RequestError(cause, StatusCode.FAILED_PRECONDITION)
            importlib.import_module("torch")  # It takes seconds, which must not count against the first call.
            state.processors = processors
        return state

    def submit(self, requests: Sequence[tuple[RequestState, GenerateRequest]]) -> None:
        self.ledger.check_alive()
        for state, request in requests:
            self.ledger.vocabulary.label(state, request, self.channel)
            if state.is_chat and self.ledger.response_template_json:  # Parsing its reply needs the prompt's last words.
                self.ledger.vocabulary.fetch(self.channel)
        self.transport.submit(requests)

    def abort(self, states: list[RequestState]) -> None:
        context_only = [state for state in states if state.context_only]
        if context_only:
            self.ledger.check_process()
            with self.ledger.lock:
                for state in context_only:
                    if not state.done:  # It may still finish, and get a lease, before the abort reaches the worker.
                        state.on_done.append(partial(self._end_leases, [state]))
            self._end_leases(context_only)
        running = [state for state in states if state.id and not state.done and not state.aborted]
        if running:
            self.ledger.check_process()
            for state in running:
                state.aborted = True
            self.transport.abort(running)

    def call(self, method: Method[In, Out], request: In) -> Out:
        seconds = self.info.limits.stall_timeout + CALL_SECONDS  # The worker may have to finish a step first.
        try:
            return self.channel.call(method, request, min(seconds, MAX_WAIT_SECONDS))
        except RequestError as error:
            self.raise_call_error(error)

    def note_training_state(self, state: TrainingState) -> None:
        """A heartbeat can come after the answer to a later call, so the revision decides which is newer."""
        with self.ledger.lock:
            if state.revision > self.training.revision:
                self.training = state

    def shutdown(self) -> None:
        """In a forked child this does nothing: the worker is the parent's."""
        if not self.ledger.is_in_forked_child:
            self._end(SHUT_DOWN, orderly=True)
            # A signal handler may have interrupted this thread while it held the ledger's lock. The watcher needs
            # that lock, so joining it then would deadlock.
            if not self.ledger.is_locked_by_this_thread:
                self._watcher.join()

    def wait_until_closed(self) -> bool:
        """Blocks until the attachment has ended and is torn down. Returns False if this side chose to end it."""
        self._watcher.join()
        return not self._orderly

    def raise_call_error(self, error: RequestError) -> NoReturn:
        """Raises EngineDeadError if a call failed because the worker is gone, and otherwise raises `error`."""
        if error.code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.UNAUTHENTICATED):
            self._ending.wait(2.5)  # The heartbeat stream may be about to show that the worker is gone.
        self.ledger.check_alive()
        raise error

    def _end_leases(self, states: list[RequestState]) -> None:
        for state in states:
            if state.done and (finish := state.outputs[0].finish) and finish.ticket:
                self._aborts.abort(finish.ticket)

    def _attach(self, wanted: str) -> Transport:
        if wanted != "grpc":
            with contextlib.ExitStack() as undo:
                local = LocalTransport(self.channel, self.ledger, self._aborts, self._on_connection_lost)
                undo.callback(local.close)
                try:
                    if not local.open(self._open_stream(AttachRequest(data_path=local.offer))):
                        self._stream.cancel()
                        raise RequestError(f"{self._name} is not on this host", StatusCode.FAILED_PRECONDITION)
                    undo.pop_all()
                    return local
                except RequestError as error:  # Another host, or another version of the frames.
                    if wanted == "zmq" or error.code != StatusCode.FAILED_PRECONDITION:
                        raise
                    logger.info("using gRPC for results: %s", error)
        self._open_stream(AttachRequest())
        return RemoteTransport(
            self.channel, self.ledger, self.info.limits.max_batch_size * (self.info.routed_workers or 1)
        )

    def _open_stream(self, request: AttachRequest) -> Attached:
        self._stream: Stream[AttachResponse] = self.channel.stream(methods.ATTACH, request)
        deadline = threading.Timer(CALL_SECONDS, self._stream.cancel)
        deadline.daemon = True
        deadline.start()
        try:
            attached = next(self._stream).attached
        finally:
            deadline.cancel()
        self.info, self.pids = attached.info, list(attached.info.pids)
        self.attachment_id, self.training = attached.attachment_id, attached.info.training
        self.ledger.vocab_size = attached.info.vocab_size
        self.ledger.hidden_size = attached.info.hidden_size
        self.ledger.response_template_json = attached.info.chat_format.response_template_json
        return attached

    def _read_heartbeats(self) -> None:
        cause = "it ended the attachment"
        try:
            for response in self._stream:
                if response.HasField("closed"):
                    self._workers_reason = response.closed
                    break
                self._last_heartbeat = response.heartbeat
                self._heartbeat_count += 1
                self.pids = list(response.heartbeat.pids)
                self.note_training_state(response.heartbeat.training)
        except RequestError as error:
            cause = f"the connection was lost ({error})"
        self._on_connection_lost(cause)

    def _on_connection_lost(self, cause: str) -> None:
        """A worker's death shows first as a broken connection. Wait briefly for its exit status, which says more."""
        if self._ending.is_set():
            return
        paused = self._silence.recent_pause
        has_exited = self._child and not self._workers_reason and self._child.wait(0.5)
        if self._child and has_exited and not self._workers_reason:  # The worker's own reason may have come meanwhile.
            self._end(f"{self._name} {self._child.ending.result()}")
        elif worker_lives_on(self.channel, paused):
            self._end(detached_reason(self._name, self._workers_reason, cause, paused))
        else:
            self._end(f"{self._name} is gone: {self._workers_reason or cause}")

    def _watch(self) -> None:
        limit = self.info.limits.stall_timeout
        period = heartbeat_period(limit)
        silence = self._silence = SilenceTimer(period)
        try:
            while not self._ending.wait(period):
                if silence.tick(self._heartbeat_count) >= limit:
                    self._end(f"{self._name} has been silent for stall_timeout ({limit:g} s); is it stopped?")
                elif self._last_heartbeat.stalled_seconds >= limit:
                    self._end(f"{self._name} is stuck: its engine made no progress for stall_timeout ({limit:g} s)")
                elif self.llm_was_collected and not self.ledger.requests:
                    self._end("the LLM was garbage-collected", orderly=True)
                else:
                    self.transport.tick()
        finally:
            self._end("the thread that watches the worker failed")  # No effect if a reason is set already.
            self.transport.close()
            if self._orderly:
                self.ledger.vocabulary.finish_fetch()
            self._close_channel_and_worker()
            atexit.unregister(self.shutdown)
            for callback in self.on_closed:
                callback()

    def _end(self, reason: str, *, orderly: bool = False) -> None:
        with self.ledger.lock:
            if not self.ledger.death_reason:
                self.ledger.death_reason, self._orderly = reason, orderly
        self._ending.set()

    def _close_channel_and_worker(self) -> None:
        self._aborts.close()
        if self._child and self._orderly:
            with contextlib.suppress(RequestError):
                self.channel.call(methods.SHUTDOWN, ShutdownRequest(), _EXIT_SECONDS)
        self.channel.close()
        if self._child:
            if not self._orderly:
                self._child.signal(signal.SIGKILL)
            self._child.wait(_EXIT_SECONDS)
            self._child.stop(_EXIT_SECONDS)
