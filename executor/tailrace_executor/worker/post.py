"""Gathers results in outboxes, and hands them to the postprocessor once a step."""

from collections.abc import Callable, Mapping

import zmq
from grpc import StatusCode

from tailrace_executor.postproc.detokenizer import Vocabulary
from tailrace_executor.postproc.postprocessor import Postprocessor
from tailrace_executor.worker.attachment import Attachment, Outbox
from tailrace_executor.worker.loader import Loaded
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, ResultFrame
from tailrace_rpc.internal.v1.processes_pb2 import DeliveryReport, TextJob
from tailrace_rpc.limits import MAX_FRAME_BYTES
from tailrace_rpc.v1.inference_pb2 import Finish


class Post:
    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        loaded: Loaded,
        report: Callable[[DeliveryReport], None],
    ) -> None:
        """`report` is called only from within `flush`."""
        vocabulary = Vocabulary(loaded.tokenizer.backend) if loaded.tokenizer else None
        self._postprocessor = Postprocessor(context, 0, vocabulary, report)
        self._pending: dict[Outbox, None] = {}
        self.urgent = False  # Something is pending that should not wait for the next step.

    def open(self, client: Attachment) -> None:
        self._postprocessor.open(client.number, client.result_address, client.keys.results)

    def close(self, client: Attachment) -> None:
        self._pending.pop(client.outbox, None)
        self._postprocessor.close(client.number)

    def acknowledge(self, client: Attachment, counters: Mapping[int, int], *, probe: bool) -> None:
        self._postprocessor.acknowledge(client.number, counters.get(0, 0))
        if probe:
            self.frame(client.outbox)
            client.outbox.delivery.probe = True

    def frame(self, outbox: Outbox, bulk: int = 0) -> ResultFrame:
        """The outbox's next frame, with room for about `bulk` more bytes."""
        self._pending[outbox] = None
        if outbox.bulk and outbox.bulk + bulk > MAX_FRAME_BYTES // 4:
            outbox.seal()
        outbox.bulk += bulk
        return outbox.delivery.frame

    def accept(self, outbox: Outbox, accepted: Accepted, text: TextJob | None) -> None:
        self.frame(outbox, bulk=4 * len(accepted.prompt_token_ids)).accepted.append(accepted)
        if text:
            text.request_id = accepted.request_id
            outbox.delivery.jobs.append(text)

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
            for delivery in outbox.take():
                self._postprocessor.deliver(delivery)
        self.urgent = False
