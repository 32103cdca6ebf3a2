"""Gathers results in outboxes, and hands them to postprocessors once a step.

Lane 0 is the engine loop's own postprocessor, and the others are postprocess workers. A request stays
in one lane, so its frames keep their order.
"""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import zmq
from grpc import StatusCode

from tailrace_executor.postproc.custom import Toolkit
from tailrace_executor.postproc.postprocessor import Postprocessor
from tailrace_executor.worker.loader import Loaded
from tailrace_executor.worker.loop_calls import Mailbox
from tailrace_executor.worker.results.postproc_process import PoolLane
from tailrace_executor.worker.state.attachment import Attachment, Outbox
from tailrace_executor.worker.telemetry.timeline import Timeline
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.internal.v1.frames_pb2 import ResultFrame
from tailrace_rpc.internal.v1.processes_pb2 import (
    DeliveryReport,
    Order,
    PostprocessorLaunch,
    PostprocessorReport,
    ResultPipe,
    TextJob,
)
from tailrace_rpc.limits import MAX_FRAME_BYTES
from tailrace_rpc.v1.inference_pb2 import Finish


class Post:
    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        loaded: Loaded,
        mailbox: Mailbox,
        timeline: Timeline,
        progress: Callable[[], None],
        on_report: Callable[[DeliveryReport], None],
        on_lane_down: Callable[[int, str], None],
    ) -> None:
        """The callbacks are called on the engine loop, and never while a step is being sorted."""
        config, tokenizer = loaded.config, loaded.decoder.backend if loaded.decoder else None
        self._timeline = timeline
        self._on_report = on_report
        self._on_lane_down = on_lane_down
        self._clients: dict[int, Attachment] = {}
        self._pending: dict[Outbox, None] = {}
        self._turns = itertools.count()
        self.urgent = False  # Something is pending that should not wait for the next step.

        self._pool: list[PoolLane] = []
        if count := config.num_postprocess_workers:
            launch = PostprocessorLaunch(post_processors=config.post_processors, tracing=timeline.tracer.enabled)
            launch.tokenizer_json = tokenizer.to_str() if tokenizer else ""
            self._pool = [
                PoolLane(context, launch, config.stall_timeout, mailbox, self._hear, partial(self._lane_down, lane))
                for lane in range(1, count + 1)
            ]
        for failure in filter(None, (lane.started.exception() for lane in self._pool)):
            for lane in self._pool:
                lane.close()
            raise failure
        toolkit = Toolkit(None, {}) if self._pool else Toolkit(tokenizer, config.post_processors)
        own = Postprocessor(context, 0, toolkit, timeline.tracer, on_report, progress)
        self._lanes: list[Postprocessor | PoolLane] = [own, *self._pool]
        self._hand_over = [own.handle, *(timeline.tracer.wrap("send", lane.handle) for lane in self._pool)]

    @property
    def pids(self) -> list[int]:
        return [pid for lane in self._pool if (pid := lane.pid)]

    def open(self, client: Attachment) -> None:
        self._clients[client.number] = client
        client.outboxes = [Outbox(client.number, lane) for lane in range(len(self._lanes))]
        for lane in self._lanes:
            lane.handle(_open_order(client))

    def close(self, client: Attachment) -> None:
        del self._clients[client.number]
        for outbox, lane in zip(client.outboxes, self._lanes, strict=True):
            self._pending.pop(outbox, None)
            lane.handle(Order(client=client.number, close=True))

    def acknowledge(self, client: Attachment, counters: Mapping[int, int], *, probe: bool) -> None:
        for outbox, lane in zip(client.outboxes, self._lanes, strict=True):
            if lane.sender_id >= 0 and (counter := counters.get(lane.sender_id, 0)) > outbox.acknowledged:
                outbox.acknowledged = counter
                lane.handle(Order(client=client.number, acknowledged=counter))
            if probe:
                self.frame(outbox)
                outbox.order.delivery.probe = True

    def outbox_for(self, client: Attachment, text: TextJob | None) -> Outbox:
        """Where a new request's results go. One that needs no text has nothing to gain from the pool."""
        if not (text and self._pool):
            return client.outboxes[0]
        lanes = [number for number, lane in enumerate(self._pool, 1) if lane.pid] or [1]
        return client.outboxes[lanes[next(self._turns) % len(lanes)]]

    def frame(self, outbox: Outbox, bulk: int = 0) -> ResultFrame:
        """The outbox's next frame, with room for about `bulk` more bytes."""
        self._pending[outbox] = None
        if bulk and outbox.bulk and outbox.bulk + bulk > MAX_FRAME_BYTES // 4:
            outbox.seal()
        outbox.bulk += bulk
        return outbox.order.delivery.frame

    def start_text(self, outbox: Outbox, request_id: int, text: TextJob | None) -> None:
        if text:
            text.request_id = request_id
            self.frame(outbox, bulk=text.ByteSize())
            outbox.order.delivery.jobs.append(text)

    def end(self, outbox: Outbox, output_id: int, finish: Finish) -> None:
        self.frame(outbox).endings.add(output_id=output_id, finish=finish)
        self.urgent = True

    def fail(self, outbox: Outbox, request_id: int, error: BaseException, following: int = 0) -> None:
        if isinstance(error, RequestError):
            code = error.code
        else:
            code = StatusCode.RESOURCE_EXHAUSTED if isinstance(error, MemoryError) else StatusCode.INTERNAL
        message = describe(error)
        frame = self.frame(outbox, bulk=len(message))
        frame.failures.add(request_id=request_id, following=following, code=code.value[0], message=message)
        self.urgent = True

    def flush(self) -> None:
        while self._pending:
            outbox, _ = self._pending.popitem()
            for order in outbox.take():
                self._hand_over[outbox.lane](order)
        self.urgent = False

    def _hear(self, report: PostprocessorReport) -> None:
        self._timeline.add("postprocess worker", report.spans)
        for delivery in report.deliveries:
            self._on_report(delivery)

    def _lane_down(self, lane: int, reason: str) -> None:
        """What was on its way is dropped: the next process would send its tokens on without their text."""
        for client in self._clients.values():
            self._pending.pop(client.outboxes[lane], None)
            client.outboxes[lane] = Outbox(client.number, lane)
            self._lanes[lane].handle(_open_order(client))
        self._on_lane_down(lane, reason)


def _open_order(client: Attachment) -> Order:
    return Order(client=client.number, open=ResultPipe(address=client.result_address, key=client.keys.results))
