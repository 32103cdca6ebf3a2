"""A postprocess worker's loop: orders in from the engine loop, results out to clients, reports back."""

import gc
import time
from collections.abc import Iterator

from tokenizers import Tokenizer

from tailrace_executor.postproc.custom import Toolkit
from tailrace_executor.postproc.postprocessor import Postprocessor
from tailrace_rpc.datapath.pipes import Receiver, Sender, new_context
from tailrace_rpc.errors import describe
from tailrace_rpc.host.process import Parent
from tailrace_rpc.internal.v1 import processes_pb2 as pb
from tailrace_rpc.limits import PAGE_BYTES
from tailrace_rpc.trace import Tracer

_FUSED_BYTES = PAGE_BYTES // 16
_FUSED_ORDERS = 32  # Small orders can still make large custom results.


class _Reporter:
    """Only a loop that is getting somewhere sends heartbeats, so silence means a hang."""

    def __init__(self, sender: Sender, tracer: Tracer, period: float) -> None:
        self._sender = sender
        self._tracer = tracer
        self._period = period
        self._last = 0.0

    def send(self, *deliveries: pb.DeliveryReport) -> None:
        self._last = time.monotonic()
        self._sender.send(pb.PostprocessorReport(deliveries=deliveries, spans=self._tracer.take()).SerializeToString())

    def beat(self) -> None:
        if self._tracer.spans or time.monotonic() - self._last >= self._period:
            self.send()


def serve(parent: Parent) -> None:
    launch = pb.PostprocessorLaunch.FromString(parent.message)
    try:
        tokenizer = Tokenizer.from_str(launch.tokenizer_json) if launch.tokenizer_json else None
        toolkit = Toolkit(tokenizer, launch.post_processors)
    except Exception as error:
        parent.answer(pb.PostprocessorStarted(error=describe(error)).SerializeToString())
        return
    gc.freeze()
    context, tracer = new_context(), Tracer(launch.tracing)
    orders = Receiver(context).expect(launch.order_key)
    reporter = _Reporter(Sender(context, launch.report_address, launch.report_key), tracer, launch.heartbeat_seconds)
    postprocessor = Postprocessor(context, launch.sender_id, toolkit, tracer, reporter.send, reporter.beat)
    parent.answer(pb.PostprocessorStarted(order_address=orders.address).SerializeToString())
    while True:
        orders.socket.poll(int(1000 * launch.heartbeat_seconds) + 1)
        for order in _fused_orders(orders):
            postprocessor.handle(order)
        reporter.beat()


def _fused_orders(orders: Receiver) -> Iterator[pb.Order]:
    """Deliveries that have piled up for one client become one."""
    deliveries: dict[int, pb.Order] = {}
    size = 0
    for _ in range(_FUSED_ORDERS):
        if size >= _FUSED_BYTES or not (frame := orders.receive()):
            break
        if frame.after_gap:
            raise SystemExit("a frame from the engine loop was lost")  # Its requests fail, as they must.
        size += len(frame.payload)
        order = pb.Order.FromString(frame.payload)
        if not order.HasField("delivery"):
            yield order
        elif order.client in deliveries:
            deliveries[order.client].MergeFrom(order)
        else:
            deliveries[order.client] = order
    yield from deliveries.values()
