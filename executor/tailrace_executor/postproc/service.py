"""A postprocess worker's loop: commands in from the engine loop, results out to clients, reports back."""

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

# How much is merged into one delivery. The count is limited too, since small commands can yield large results.
_MERGE_BYTES = PAGE_BYTES // 16
_MERGE_COMMANDS = 32


class _Reporter:
    """Sends reports and heartbeats. No thread does this in the background, so silence means that the loop hangs."""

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
    commands = Receiver(context).expect(launch.command_key)
    reporter = _Reporter(Sender(context, launch.report_address, launch.report_key), tracer, launch.heartbeat_seconds)
    postprocessor = Postprocessor(context, launch.sender_id, toolkit, tracer, reporter.send, reporter.beat)
    parent.answer(pb.PostprocessorStarted(command_address=commands.address).SerializeToString())
    while True:
        commands.socket.poll(int(1000 * launch.heartbeat_seconds) + 1)
        for command in _read_commands(commands):
            postprocessor.handle(command)
        reporter.beat()


def _read_commands(commands: Receiver) -> Iterator[pb.PostprocCommand]:
    """The commands that have arrived. Deliveries that have piled up for one client are merged into one."""
    deliveries: dict[int, pb.PostprocCommand] = {}
    size = 0
    for _ in range(_MERGE_COMMANDS):
        if size >= _MERGE_BYTES or not (frame := commands.receive()):
            break
        if frame.after_gap:
            raise SystemExit("a frame from the engine loop was lost")  # The worker then fails our requests.
        size += len(frame.payload)
        command = pb.PostprocCommand.FromString(frame.payload)
        if not command.HasField("delivery"):
            yield command
        elif (earlier := deliveries.get(command.client)) and _can_merge(earlier.delivery, command.delivery):
            earlier.MergeFrom(command)
        else:
            if earlier:
                yield earlier
            deliveries[command.client] = command
    yield from deliveries.values()


def _can_merge(first: pb.Delivery, second: pb.Delivery) -> bool:
    """A frame has one weight version for all its tokens."""
    return first.frame.weight_version == second.frame.weight_version or not (first.frame.tokens and second.frame.tokens)
