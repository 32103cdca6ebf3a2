"""Gathers results in outboxes, and hands them to the postprocessors, which add text and send them to clients.

The engine loop has a postprocessor of its own, and each postprocess worker is one more. A request stays with
one postprocessor, so its frames keep their order.
"""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

import zmq
from grpc import StatusCode

from tailrace_executor.postproc.custom import Toolkit
from tailrace_executor.postproc.postprocessor import Postprocessor
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_executor.worker.results.postproc_process import PostprocProcess
from tailrace_executor.worker.state.attachment import Attachment, Request
from tailrace_executor.worker.state.outbox import INLINE, Outbox
from tailrace_executor.worker.telemetry.timeline import Timeline
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, ResultFrame
from tailrace_rpc.internal.v1.processes_pb2 import (
    DeliveryReport,
    PostprocCommand,
    PostprocessorLaunch,
    PostprocessorReport,
    ResultPipe,
    TextJob,
)
from tailrace_rpc.limits import MAX_FRAME_BYTES
from tailrace_rpc.v1.inference_pb2 import Finish


class ResultDelivery:
    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        loaded: LoadedModel,
        clients: Mapping[int, Attachment],
        loop_calls: LoopCalls,
        timeline: Timeline,
        progress: Callable[[], None],
        on_report: Callable[[DeliveryReport], None],
        on_postprocessor_lost: Callable[[int, str], None],
    ) -> None:
        """Starts the postprocess workers. Callbacks run on the engine loop, and never while a step is being sorted."""
        self.is_urgent = False  # An ending or a failure is pending, and should not wait for the next step.
        self._clients = clients
        self._timeline = timeline
        self._on_report = on_report
        self._on_postprocessor_lost = on_postprocessor_lost
        self._pending: dict[Outbox, None] = {}  # An ordered set of the outboxes that the next flush empties.
        self._round_robin = itertools.count()

        self._processes = self._start_processes(context, loaded, loop_calls)
        if self._processes:  # They do all text work, so this process need not import the users' functions.
            toolkit = Toolkit(None, {})
        else:
            tokenizer = loaded.postprocess_tokenizer
            toolkit = Toolkit(tokenizer.backend if tokenizer else None, loaded.config.post_processors)
        inline = Postprocessor(context, 0, toolkit, timeline.tracer, on_report, progress)
        self._postprocessors: list[Postprocessor | PostprocProcess] = [inline, *self._processes]
        self._send_to = [inline.handle, *(timeline.tracer.wrap("send", each.handle) for each in self._processes)]

    @property
    def pids(self) -> list[int]:
        return [pid for process in self._processes if (pid := process.pid)]

    def open(self, client: Attachment) -> None:
        client.outboxes = [Outbox(client.number, index) for index in range(len(self._postprocessors))]
        for postprocessor in self._postprocessors:
            postprocessor.handle(_open_command(client))

    def close(self, client: Attachment) -> None:
        for outbox, postprocessor in zip(client.outboxes, self._postprocessors, strict=True):
            self._pending.pop(outbox, None)
            postprocessor.handle(PostprocCommand(client=client.number, close=True))

    def acknowledge(self, client: Attachment, counters: Mapping[int, int], *, probe: bool) -> None:
        """Tells each postprocessor how far the client has read. A `probe` has each send a frame, even an empty one."""
        for outbox, postprocessor in zip(client.outboxes, self._postprocessors, strict=True):
            counter = counters.get(postprocessor.sender_id, 0) if postprocessor.sender_id is not None else 0
            if counter > outbox.acknowledged:
                outbox.acknowledged = counter
                postprocessor.handle(PostprocCommand(client=client.number, acknowledged=counter))
            if probe:
                self.mark_pending(outbox)
                outbox.command.delivery.probe = True

    def choose_outbox(self, client: Attachment, text: TextJob | None) -> Outbox:
        """Requests that need text take turns among the live postprocess workers. All others stay inline."""
        if not (text and self._processes):
            return client.outboxes[INLINE]
        live = [index for index, process in enumerate(self._processes, 1) if process.pid]
        candidates = live or [1]  # With none alive, the request waits for the first to be replaced.
        return client.outboxes[candidates[next(self._round_robin) % len(candidates)]]

    def mark_pending(self, outbox: Outbox) -> None:
        """Has the next flush send what is in the outbox."""
        self._pending[outbox] = None

    def frame(self, outbox: Outbox, adding: int = 0) -> ResultFrame:
        """The frame to add results to, with room for about `adding` more bytes. It goes out with the next flush."""
        self.mark_pending(outbox)
        if adding and outbox.approximate_bytes and outbox.approximate_bytes + adding > MAX_FRAME_BYTES // 4:
            outbox.seal()
        outbox.approximate_bytes += adding
        return outbox.command.delivery.frame

    def accept(self, request: Request, accepted: Accepted) -> None:
        self.frame(request.outbox, adding=4 * len(accepted.prompt_token_ids)).accepted.append(accepted)

    def start_text(self, request: Request) -> None:
        """Tells the postprocessor how to turn the request's tokens into text. It must precede those tokens."""
        if job := request.plan.text:
            job.request_id = request.id
            self.frame(request.outbox, adding=job.ByteSize())
            request.outbox.command.delivery.jobs.append(job)

    def end(self, outbox: Outbox, output_id: int, finish: Finish) -> None:
        self.frame(outbox).endings.add(output_id=output_id, finish=finish)
        self.is_urgent = True

    def fail(self, outbox: Outbox, request_id: int, error: BaseException, following: int = 0) -> None:
        """Fails a request, and the `following` ids after it."""
        if isinstance(error, RequestError):
            code = error.code
        else:
            code = StatusCode.RESOURCE_EXHAUSTED if isinstance(error, MemoryError) else StatusCode.INTERNAL
        message = describe(error)
        frame = self.frame(outbox, adding=len(message))
        frame.failures.add(request_id=request_id, following=following, code=code.value[0], message=message)
        self.is_urgent = True

    def refuse(self, client: Attachment, request_id: int, error: BaseException, following: int = 0) -> None:
        """Fails requests that were never accepted, and so have no outbox of their own."""
        self.fail(client.outboxes[INLINE], request_id, error, following)

    def flush(self) -> None:
        # The inline postprocessor reports as it goes, and a stop string that it finds makes its outbox pending again.
        while self._pending:
            outbox, _ = self._pending.popitem()
            for command in outbox.take():
                self._send_to[outbox.postprocessor](command)
        self.is_urgent = False

    def _start_processes(
        self, context: zmq.Context[zmq.Socket[bytes]], loaded: LoadedModel, loop_calls: LoopCalls
    ) -> list[PostprocProcess]:
        config, tokenizer = loaded.config, loaded.postprocess_tokenizer
        if not config.num_postprocess_workers:
            return []
        launch = PostprocessorLaunch(
            tokenizer_json=tokenizer.backend.to_str() if tokenizer else "",
            post_processors=config.post_processors,
            tracing=self._timeline.tracer.enabled,
        )
        processes = [
            PostprocProcess(
                context, launch, config.stall_timeout, loop_calls, self._take_report, partial(self._reset, index)
            )
            for index in range(1, config.num_postprocess_workers + 1)
        ]
        for process in processes:
            if error := process.started.exception():
                for each in processes:
                    each.close()
                raise error
        return processes

    def _take_report(self, report: PostprocessorReport) -> None:
        self._timeline.add("postprocess worker", report.spans)
        for delivery in report.deliveries:
            self._on_report(delivery)

    def _reset(self, index: int, reason: str) -> None:
        """A postprocess worker is lost. Its outboxes are discarded: its successor knows nothing of their requests."""
        for client in self._clients.values():
            self._pending.pop(client.outboxes[index], None)
            client.outboxes[index] = Outbox(client.number, index)
            self._postprocessors[index].handle(_open_command(client))
        self._on_postprocessor_lost(index, reason)


def _open_command(client: Attachment) -> PostprocCommand:
    pipe = ResultPipe(address=client.result_address, key=client.keys.results)
    return PostprocCommand(client=client.number, open=pipe)
