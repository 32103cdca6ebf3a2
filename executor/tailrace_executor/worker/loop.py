"""The engine loop, on the worker's main thread: take requests, step the engine, deliver the results.

It blocks only when there is nothing to run, and waits for no client, except briefly for edits of logits.
"""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import zmq
from google.protobuf.message import DecodeError
from grpc import StatusCode

from tailrace_executor.memory import format_bytes
from tailrace_executor.worker.disaggregation.kv_transfer import KvTransfer
from tailrace_executor.worker.health import LoopProgress
from tailrace_executor.worker.identity import Identity
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_executor.worker.requests.admission import Admission
from tailrace_executor.worker.requests.gate import Gate
from tailrace_executor.worker.requests.intake import Intake
from tailrace_executor.worker.requests.logits_budget import LogitsBudget
from tailrace_executor.worker.requests.pixel_budget import PixelBudget
from tailrace_executor.worker.requests.planning import Planner
from tailrace_executor.worker.requests.planning_threads import PlanningThreads
from tailrace_executor.worker.requests.prompts import Prompts
from tailrace_executor.worker.requests.quota import Quota
from tailrace_executor.worker.results.delivery import ResultDelivery
from tailrace_executor.worker.results.pending_edits import PendingEdits
from tailrace_executor.worker.results.running import RunningSequences
from tailrace_executor.worker.results.step_sorter import StepSorter
from tailrace_executor.worker.state.accounts import Accounts
from tailrace_executor.worker.state.attachment import Attachment
from tailrace_executor.worker.state.outbox import INLINE
from tailrace_executor.worker.state.sequence_ids import make_sequence_id
from tailrace_executor.worker.telemetry.logs import KvEventLog
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_executor.worker.telemetry.timeline import Timeline
from tailrace_executor.worker.training.controls import TrainingControls
from tailrace_executor.worker.training.stagings import Stagings
from tailrace_rpc.datapath.pipes import new_context
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import RequestFrame
from tailrace_rpc.internal.v1.processes_pb2 import DeliveryReport
from tailrace_rpc.limits import MAX_WAIT_SECONDS

logger = logging.getLogger("tailrace.worker")

# How long the clients' requests and aborts may take between two steps, so that a flood of them stalls no stream.
_INTAKE_SECONDS = 0.05
# A step gives up the GIL at every call into torch or the kernels, and then waits this long for a busy thread, such as
# one that renders a chat template, to give it back. Python's default of 5 ms would stretch a step to seconds.
_GIL_SWITCH_SECONDS = 0.0002
# A client that is this far past `max_unread_bytes` is not even reading its errors, and is detached.
_UNREAD_GRACE_BYTES = 256 << 20


class EngineLoop:
    """Other threads may use the public attributes and `pids`. They call the methods through `LoopCalls`."""

    def __init__(
        self, loaded: LoadedModel, identity: Identity, loop_calls: LoopCalls, progress: LoopProgress, timeline: Timeline
    ) -> None:
        engine, limits = loaded.engine, loaded.info.limits
        self.loaded = loaded
        self.context = new_context()
        self.prompts = Prompts(loaded)
        self.planning_threads = PlanningThreads()
        self.stats = Stats(loaded.config, loaded.info)
        self.kv_transfer = KvTransfer(loaded, identity, loop_calls, self.stats)
        capacity = loaded.config.kv_cache_config.event_buffer_max_size
        self.events = KvEventLog(capacity, loaded.info.num_blocks) if capacity else None
        self._loop_calls = loop_calls
        self._progress = progress
        self._timeline = timeline

        self._clients: dict[int, Attachment] = {}  # By number.
        self._by_id: dict[str, Attachment] = {}
        self._by_socket: dict[Any, Attachment] = {}
        self._on_dropped: dict[int, Callable[[str], object]] = {}

        # The way out.
        self._delivery = ResultDelivery(
            self.context,
            loaded,
            self._clients,
            loop_calls,
            timeline,
            progress.advance,
            self._on_delivery_report,
            self._on_postprocessor_lost,
        )
        self._running = RunningSequences(engine, self._delivery, self.kv_transfer, self.stats)
        self._sorter = StepSorter(self._running, self._delivery, self.kv_transfer, self.stats)
        self._edits = PendingEdits(self._running, self._delivery, loaded.config.stall_timeout)
        # The way in.
        accounts = Accounts()
        budget = LogitsBudget(self._clients, limits.max_logits_bytes, loaded.info)
        self._admission = Admission(loaded, accounts, budget, self._running, self._delivery)
        self._pixel_budget = PixelBudget(accounts, limits.max_pixel_bytes, loop_calls)
        gate = Gate(self._clients, self._admission, self._running, self.kv_transfer.tickets)
        self.stagings = Stagings(self._by_id, self.kv_transfer.inbox)
        self.training = TrainingControls(loaded, gate, self._running, self.kv_transfer, self.stagings, self.stats)
        self._intake = Intake(
            accounts,
            Quota(limits),
            Planner(loaded, self.prompts, self.kv_transfer.tickets),
            self.planning_threads,
            self._pixel_budget,
            gate,
            self._running,
            self._delivery,
            self._edits,
            loop_calls,
        )

        self._read = timeline.tracer.wrap("intake", self._catch_up)
        self._max_unread_bytes = limits.max_unread_bytes
        self._poller = zmq.Poller()
        self._poller.register(loop_calls.descriptor, zmq.POLLIN)
        self._idle_callbacks: list[Callable[[], object]] = []
        self._conditions: dict[Future[None], Callable[[], bool]] = {}
        self._engine_is_blocked = False

    @property
    def pids(self) -> list[int]:
        return [os.getpid(), *self.loaded.engine.info.other_pids, *self._delivery.pids]

    @property
    def num_requests(self) -> int:
        """The requests whose clients have yet to see them end. Any thread may read it."""
        return sum(len(client.requests) for client in list(self._clients.values()))

    def run(self) -> None:
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        running, delivery, stats = self._running.requests, self._delivery, self.stats
        while True:
            self._pixel_budget.start_next()
            next_expiry = self.kv_transfer.clean_up()
            # An abort changes the stats, so it is followed by a step even if nothing is left to run.
            can_step = (running and not self._engine_is_blocked) or stats.is_stale
            is_busy = can_step or self._intake.behind or self._admission.is_busy
            self._receive(self._edits.seconds_to_wait if is_busy else min(next_expiry, self._edits.seconds_to_deadline))
            while seconds := self._edits.seconds_to_wait:
                self._receive(seconds)
            self._edits.fail_overdue()
            self._pixel_budget.start_next()  # So that new images are processed during the step.
            self._admission.fill_engine()
            if delivery.is_urgent and running:
                delivery.flush()
            if running or stats.is_stale:
                self._step()
            delivery.flush()
            if self._timeline.tracer.spans:
                self._timeline.flush()
            if self._conditions:
                self._check_conditions()
            while self._idle_callbacks and self._is_idle():
                self._idle_callbacks.pop()()

    def attach(self, client: Attachment, on_dropped: Callable[[str], object]) -> None:
        """If the loop drops the client, it calls `on_dropped` with the reason. The caller must still `detach`."""
        self._clients[client.number] = self._by_id[client.id] = self._by_socket[client.pipe.socket] = client
        self._on_dropped[client.number] = on_dropped
        self._poller.register(client.pipe.socket, zmq.POLLIN)
        self._delivery.open(client)

    def detach(self, client: Attachment) -> None:
        if self._timeline.tracer.enabled and client.id in self._by_id:
            self._read(
                client, time.monotonic() + _INTAKE_SECONDS
            )  # Its last frames carry its last spans for the timeline.
        self._drop(client, "the client has left")
        client.close()

    def abort(self, attachment_id: str, request_ids: Iterable[int]) -> None:
        if client := self._by_id.get(attachment_id):
            self._intake.abort(client, request_ids)

    def reset_prefix_cache(self) -> None:
        if reset := getattr(self.loaded.engine, "reset_prefix_cache", None):
            reset()
            self._step()  # The engine reports the reset as a KV event of its next step.

    def refuse_new_requests(self, error: RequestError) -> None:
        self._intake.refusal = error
        self.training.drain(error)

    def fail_everything(self, error: RequestError) -> None:
        """Ends every unfinished request and every lease, when a drain's time is up."""
        for client in self._clients.values():
            self._running.fail_all(client, error)
        self.kv_transfer.leases.end_all("has ended: the context worker is shutting down")

    def when_idle(self, callback: Callable[[], object]) -> None:
        """Calls back once every client has settled every request, and every lease has ended."""
        self._idle_callbacks.append(callback)

    def when(self, condition: Callable[[], bool], future: Future[None]) -> None:
        """Resolves the future once the condition holds, after a step's results are sent. It may be cancelled."""
        self._conditions[future] = condition

    def has_received(self, attachment_id: str, request_id: int) -> bool:
        """Whether that request has arrived, or never will."""
        client = self._by_id.get(attachment_id)
        return client is None or client.last_request_id >= request_id

    def _check_conditions(self) -> None:
        for future, condition in list(self._conditions.items()):
            if future.cancelled() or condition():
                del self._conditions[future]
                if future.set_running_or_notify_cancel():
                    future.set_result(None)

    def _is_idle(self) -> bool:
        return not (self.kv_transfer.leases.active or any(client.requests for client in self._clients.values()))

    def _receive(self, timeout: float) -> None:
        """Waits for other threads' calls and clients' frames, for at most `timeout` seconds, and handles them."""
        self._progress.is_idle = timeout != 0
        milliseconds = None if timeout == math.inf else math.ceil(1000 * min(timeout, MAX_WAIT_SECONDS))
        ready = dict(self._poller.poll(milliseconds))
        self._progress.is_idle = False
        self._progress.advance()
        if ready.pop(self._loop_calls.descriptor, None):
            self._loop_calls.run_pending()
        clients = self._intake.behind | dict.fromkeys(filter(None, map(self._by_socket.get, ready)))
        for client in clients:
            self._read(client, time.monotonic() + _INTAKE_SECONDS / len(clients))

    def _catch_up(self, client: Attachment, deadline: float) -> None:
        """Acts on what the client has sent, until the deadline. A frame is read only once the last is dealt with."""
        checker = client.pipe.checker
        while self._intake.catch_up(client, deadline) and (frame := client.pipe.receive()):
            try:
                message = RequestFrame.FromString(frame.payload)
            except DecodeError:
                message = RequestFrame()
                checker.dropped += 1
            if frame.after_gap:
                # The lost frame may have settled any of the client's requests, so none can wait for that.
                error = RequestError("a frame from this client to the worker was lost", StatusCode.DATA_LOSS)
                self._running.fail_all(client, error, forget=True)
            self._intake.receive(client, message)
            self._timeline.add("client", message.spans)
            if time.monotonic() > deadline:
                break
        self.stats.logits_bytes[client.number] = client.arena.used_bytes
        self.stats.dropped_frames += checker.dropped
        checker.dropped = 0

    def _step(self) -> None:
        began = time.monotonic()
        step = self.loaded.engine.step()
        self._engine_is_blocked = step.blocked
        self._sorter.sort(step, began)
        if step.to_edit:
            self._edits.ask(step.to_edit, began)
        # The logs are written before the results are flushed, so a caller with a result finds its step in them.
        if step.kv_events and self.events:
            self.events.append(step.kv_events)
        self.stats.record(step, time.monotonic() - began, self._admission.queued_outputs)

    def _on_delivery_report(self, report: DeliveryReport) -> None:
        for ending in report.endings[:]:
            self.stats.count_ending(ending.finish.reason)
            # The engine does not know of a stop string or a failed post-processor, and still runs that output.
            if (sequence_id := make_sequence_id(report.client, ending.output_id)) in self._running.requests:
                self._running.stop(sequence_id, ending.finish)
        if not (client := self._clients.get(report.client)):
            return
        # A report can arrive in the middle of a flush, so dropping the client is left for later.
        if report.broken:
            self._loop_calls.call_soon(lambda: self._drop(client, "the pipe that carries results is broken"))
        elif report.unread_bytes > self._max_unread_bytes and not client.is_gateway:
            cause = f"the client left more than max_unread_bytes ({format_bytes(self._max_unread_bytes)}) unread"
            self._running.fail_all(client, RequestError(cause, StatusCode.RESOURCE_EXHAUSTED))
            if report.unread_bytes > self._max_unread_bytes + _UNREAD_GRACE_BYTES:
                self._loop_calls.call_soon(lambda: self._drop(client, cause))

    def _on_postprocessor_lost(self, postprocessor: int, reason: str) -> None:
        """Fails its requests, even those that the engine has finished: their last frames may never have been sent."""
        error = RequestError(reason, StatusCode.UNAVAILABLE)
        for client in self._clients.values():
            for request in client.requests.values():
                if request.outbox.postprocessor == postprocessor:
                    request.outbox = client.outboxes[INLINE]
                    self._running.fail(request, error)

    def _drop(self, client: Attachment, reason: str) -> None:
        if self._by_id.pop(client.id, None):
            logger.info("client %d is detached: %s", client.number, reason)
            self._running.drop_all(client)
            self._intake.forget(client)
            del self._clients[client.number], self._by_socket[client.pipe.socket]
            self._delivery.close(client)
            self.stats.logits_bytes.pop(client.number, None)
            self._poller.unregister(client.pipe.socket)
            self._on_dropped.pop(client.number)(reason)
