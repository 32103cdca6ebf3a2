"""The last stage of a result: text is added, and the frame goes to its client."""

from collections import deque
from collections.abc import Callable

import zmq

from tailrace_executor.postproc.detokenizer import Vocabulary
from tailrace_executor.postproc.text import TextStage
from tailrace_rpc.internal.v1.processes_pb2 import Delivery, DeliveryReport
from tailrace_rpc.pipes import Sender


class _Client:
    def __init__(self, sender: Sender, text: TextStage) -> None:
        self.sender = sender
        self.text = text
        self.unread: deque[tuple[int, int]] = deque()  # Counter and size of each unacknowledged frame.
        self.unread_bytes = 0


class Postprocessor:
    """One sender of result frames. It never waits for a client."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        sender_id: int,
        vocabulary: Vocabulary | None,
        report: Callable[[DeliveryReport], None],
    ) -> None:
        self._context = context
        self._sender_id = sender_id
        self._vocabulary = vocabulary
        self._report = report
        self._clients: dict[int, _Client] = {}

    def open(self, client: int, address: str, key: bytes) -> None:
        sender = Sender(self._context, address, key, self._sender_id)
        self._clients[client] = _Client(sender, TextStage(self._vocabulary))

    def close(self, client: int) -> None:
        self._clients.pop(client).sender.close()

    def acknowledge(self, client: int, counter: int) -> None:
        state = self._clients[client]
        while state.unread and state.unread[0][0] <= counter:
            state.unread_bytes -= state.unread.popleft()[1]

    def deliver(self, delivery: Delivery) -> None:
        state, frame = self._clients[delivery.client], delivery.frame
        for job in delivery.jobs:
            state.text.start(job)
        state.text.apply(frame)
        payload = frame.SerializeToString()
        if not payload and not delivery.probe:
            return
        state.unread_bytes += len(payload)
        # The report goes first, so that the totals count an output by the time that its client has it.
        self._report(DeliveryReport(client=delivery.client, endings=frame.endings, unread_bytes=state.unread_bytes))
        if not state.sender.send(payload):
            self._report(DeliveryReport(client=delivery.client, broken=True))
        state.unread.append((state.sender.counter, len(payload)))
