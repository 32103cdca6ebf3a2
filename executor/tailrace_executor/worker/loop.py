"""The engine loop: take requests, step, send results. It waits for nothing but work."""

import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any

import zmq
from google.protobuf.message import DecodeError
from grpc import StatusCode

from tailrace_executor.memory import format_bytes
from tailrace_executor.worker.disaggregation.kv_transfer import Handoff
from tailrace_executor.worker.health import Pulse
from tailrace_executor.worker.identity import Site
from tailrace_executor.worker.loader import Loaded
from tailrace_executor.worker.loop_calls import Mailbox
from tailrace_executor.worker.requests.intake import Dispatcher
from tailrace_executor.worker.requests.planning import Intake
from tailrace_executor.worker.results.delivery import Post
from tailrace_executor.worker.state.attachment import Attachment
from tailrace_executor.worker.telemetry.logs import KvEventLog
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_executor.worker.telemetry.timeline import Timeline
from tailrace_rpc.datapath.pipes import new_context
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import RequestFrame
from tailrace_rpc.internal.v1.processes_pb2 import DeliveryReport
from tailrace_rpc.limits import MAX_WAIT_SECONDS

logger = logging.getLogger("tailrace.worker")

_INTAKE_SECONDS = 0.05  # For one client between two steps, so that a flood of requests stalls nobody.


class Loop:
    """Other threads read `loaded`, `intake`, `stats` and `events`, and reach the rest through the mailbox."""

    def __init__(self, loaded: Loaded, site: Site, mailbox: Mailbox, pulse: Pulse, timeline: Timeline) -> None:
        self.loaded = loaded
        self.context = new_context()
        self.stats = Stats(loaded.config, loaded.info)
        self.handoff = Handoff(loaded, site, mailbox, self.stats)
        self.intake = Intake(loaded, self.handoff.tickets)
        capacity = loaded.config.kv_cache_config.event_buffer_max_size
        self.events = KvEventLog(capacity, loaded.info.num_blocks) if capacity else None
        self._mailbox = mailbox
        self._pulse = pulse
        self.timeline = timeline
        self._post = Post(self.context, loaded, mailbox, timeline, pulse.beat, self._on_report, self._on_lane_down)
        self._read = timeline.tracer.wrap("intake", self._read_requests)
        self._dispatcher = Dispatcher(loaded, self.intake, self._post, self.stats, self.handoff)
        self._max_unread_bytes = loaded.info.limits.max_unread_bytes
        self._poller = zmq.Poller()
        self._poller.register(mailbox.descriptor, zmq.POLLIN)
        self._by_socket: dict[Any, Attachment] = {}
        self._by_id: dict[str, Attachment] = {}
        self._on_dropped: dict[int, Callable[[str], object]] = {}
        self._when_idle: list[Callable[[], object]] = []
        self._blocked = False

    @property
    def pids(self) -> list[int]:
        return [os.getpid(), *self.loaded.engine.info.other_pids, *self._post.pids]

    def run(self) -> None:
        dispatcher, post, leases = self._dispatcher, self._post, self.handoff.leases
        while True:
            patience = leases.expire()
            self.handoff.sweep()
            # An abort changes the stats, so it is followed by a step even if nothing is left to run.
            self._receive(0 if (dispatcher.running and not self._blocked) or self.stats.is_stale else patience)
            if post.urgent and dispatcher.running:
                post.flush()
            if dispatcher.running or self.stats.is_stale:
                self._step()
            post.flush()
            if self.timeline.tracer.spans:
                self.timeline.flush()
            if self._when_idle and not (leases.held or any(each.requests for each in dispatcher.clients.values())):
                while self._when_idle:
                    self._when_idle.pop()()

    def attach(self, client: Attachment, on_dropped: Callable[[str], object]) -> None:
        """`on_dropped` hears why the worker gave the client up. Its owner still calls `detach`."""
        self._dispatcher.clients[client.number] = client
        self._by_socket[client.pipe.socket] = self._by_id[client.id] = client
        self._on_dropped[client.number] = on_dropped
        self._poller.register(client.pipe.socket, zmq.POLLIN)
        self._post.open(client)

    def detach(self, client: Attachment) -> None:
        if self.timeline.tracer.enabled and client.id in self._by_id:
            self._read(client)  # Its last spans.
        self._drop(client, "the client has left")
        client.close()

    def abort(self, attachment_id: str, request_ids: list[int]) -> None:
        if client := self._by_id.get(attachment_id):
            self._dispatcher.abort(client, request_ids)

    def reset_prefix_cache(self) -> None:
        if reset := getattr(self.loaded.engine, "reset_prefix_cache", None):
            reset()
            self._step()

    def refuse_requests(self, error: RequestError, *, running_too: bool) -> None:
        self._dispatcher.refusal = error
        for client in self._dispatcher.clients.values() if running_too else ():
            self._dispatcher.fail_all(client, error)
        for lease in list(self.handoff.leases.held) if running_too else ():
            self.handoff.leases.end(lease, "has ended: the context worker is shutting down")

    def when_idle(self, callback: Callable[[], object]) -> None:
        """Calls back once every client has confirmed the end of every request, and every lease has ended."""
        self._when_idle.append(callback)

    def _receive(self, seconds: float | None) -> None:
        self._pulse.idle = seconds != 0
        ready = dict(self._poller.poll(None if seconds is None else math.ceil(1000 * min(seconds, MAX_WAIT_SECONDS))))
        self._pulse.idle = False
        self._pulse.beat()
        if ready.pop(self._mailbox.descriptor, None):
            self._mailbox.run()
        for socket in ready:
            if client := self._by_socket.get(socket):
                self._read(client)

    def _read_requests(self, client: Attachment) -> None:
        deadline = time.monotonic() + _INTAKE_SECONDS
        checker = client.pipe.checker
        while time.monotonic() < deadline and (frame := client.pipe.receive()):
            try:
                message = RequestFrame.FromString(frame.payload)
            except DecodeError:
                message = RequestFrame()
                checker.dropped += 1
            if frame.after_gap:
                error = RequestError("a frame from this client to the worker was lost", StatusCode.DATA_LOSS)
                self._dispatcher.fail_all(client, error, forget=True)
            self._dispatcher.receive(client, message)
            self.timeline.add("client", message.spans)
        self.stats.logits_bytes[client.number] = client.arena.used_bytes
        self.stats.dropped_frames += checker.dropped
        checker.dropped = 0

    def _step(self) -> None:
        began = time.monotonic()
        step = self.loaded.engine.step()
        self._blocked = step.blocked
        self._dispatcher.route(step, began)
        # The logs come before the results: a caller that has its result finds the step in them.
        if step.kv_events and self.events:
            self.events.append(step.kv_events)
        self.stats.record(step, time.monotonic() - began)

    def _on_report(self, report: DeliveryReport) -> None:
        for ending in report.endings:
            self._dispatcher.ended(report.client, ending.output_id, ending.finish)
        if not (client := self._dispatcher.clients.get(report.client)):
            return
        if report.broken:
            self._mailbox.post(lambda: self._drop(client, "the pipe that carries results is broken"))
        elif report.unread_bytes > self._max_unread_bytes and not client.is_gateway:
            cause = f"the client left more than max_unread_bytes ({format_bytes(self._max_unread_bytes)}) unread"
            self._dispatcher.fail_all(client, RequestError(cause, StatusCode.RESOURCE_EXHAUSTED))
            if report.unread_bytes > self._max_unread_bytes + (256 << 20):  # It sends, and never reads.
                self._mailbox.post(lambda: self._drop(client, cause))

    def _on_lane_down(self, lane: int, reason: str) -> None:
        self._dispatcher.fail_lane(lane, RequestError(reason, StatusCode.UNAVAILABLE))

    def _drop(self, client: Attachment, reason: str) -> None:
        if self._by_id.pop(client.id, None):
            logger.info("client %d is detached: %s", client.number, reason)
            self._dispatcher.detach(client)
            self._post.close(client)
            self.stats.logits_bytes.pop(client.number, None)
            self._poller.unregister(client.pipe.socket)
            del self._by_socket[client.pipe.socket]
            self._on_dropped.pop(client.number)(reason)
