"""The sequences that are in the engine, and every way in which a request can end.

Invariant: an accepted request gets either one ending for each output, or one failure, in its outbox. The only
exception is a request whose client has detached, which gets nothing.
"""

import time
from collections.abc import Mapping

from tailrace_executor.engine import Engine, SequenceRequest
from tailrace_executor.worker.disaggregation.kv_transfer import KvTransfer
from tailrace_executor.worker.results.delivery import ResultDelivery
from tailrace_executor.worker.results.step_check import StepCheck
from tailrace_executor.worker.state.attachment import Attachment, Request
from tailrace_executor.worker.state.sequence_ids import output_id_of
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_rpc.errors import RequestError
from tailrace_rpc.output_ids import make_output_id
from tailrace_rpc.v1.inference_pb2 import FINISH_REASON_CANCELLED, Finish

_CANCELLED = Finish(reason=FINISH_REASON_CANCELLED)


class RunningSequences:
    def __init__(self, engine: Engine, delivery: ResultDelivery, kv_transfer: KvTransfer, stats: Stats) -> None:
        self.requests: dict[int, Request] = {}  # The request of each sequence in the engine, by sequence id.
        self.check = StepCheck(engine)
        self._engine = engine
        self._delivery = delivery
        self._kv_transfer = kv_transfer
        self._stats = stats

    def start(self, request: Request, sequence: SequenceRequest) -> None:
        """Hands the request's next output to the engine."""
        self._engine.add(sequence)
        self.requests[sequence.id] = request
        self.check.watch(sequence)
        request.running.add(sequence.id)
        request.unstarted -= 1
        request.account.queued_outputs -= 1
        request.account.sequences += 1
        if not request.unstarted:
            del request.account.queue[request.id]
            request.inputs = None

    def finish(self, sequence_id: int, finish: Finish) -> None:
        """Ends an output that the engine has finished with."""
        request = self._remove(sequence_id)
        self._delivery.end(request.outbox, output_id_of(sequence_id), finish)

    def stop(self, sequence_id: int, finish: Finish) -> None:
        """Ends an output that the engine is still running."""
        self._engine.abort(sequence_id)
        self.finish(sequence_id, finish)

    def cancel(self, request: Request) -> None:
        """Ends the request's unfinished outputs as cancelled."""
        self._release_unused_ticket(request)
        if request.unstarted:
            text = request.plan.text
            if not request.next_index and text and text.HasField("custom"):
                self._delivery.start_text(request)  # A custom post-processor is called for a cancelled output too.
            for index in range(request.next_index, request.load.outputs):
                self._delivery.end(request.outbox, make_output_id(request.id, index), _CANCELLED)
            self._drop_unstarted(request)
        for sequence_id in list(request.running):
            self.stop(sequence_id, _CANCELLED)

    def abort(self, request: Request) -> None:
        """Cancels the request, and ends its lease: the caller of an aborted Generate call may never get the ticket."""
        self.cancel(request)
        self._kv_transfer.leases.end(request.lease_id)

    def fail(self, request: Request, error: BaseException) -> None:
        """Fails the whole request."""
        self._stats.finished["error"] += self._withdraw(request)
        self._delivery.fail(request.outbox, request.id, error)

    def refuse(self, client: Attachment, request_id: int, error: BaseException) -> None:
        """Fails a request that is invalid, or over a limit, and that the worker therefore keeps no record of."""
        self._stats.finished["error"] += 1
        self._delivery.refuse(client, request_id, error)

    def fail_sequences(self, errors: Mapping[int, BaseException]) -> None:
        """Fails the requests of sequences that the engine has failed, and so has dropped already."""
        by_request = {self._remove(sequence_id): error for sequence_id, error in errors.items()}
        self._stats.finished["error"] += len(errors)
        for request, error in by_request.items():
            self.fail(request, error)

    def fail_all(self, client: Attachment, error: RequestError, *, forget: bool = False) -> None:
        """Fails the client's unfinished requests. With `forget`, none of its requests waits to be settled."""
        for request in list(client.requests.values()):
            if request.is_unfinished:
                self.fail(request, error)
            if forget:
                client.forget(request, keep_regions=True)

    def drop_all(self, client: Attachment) -> None:
        """For a client that has detached, and so can be told nothing."""
        for request in list(client.requests.values()):
            self._release_unused_ticket(request)
            self._stats.finished["cancelled"] += self._withdraw(request)
            client.forget(request, keep_regions=True)

    def _release_unused_ticket(self, request: Request) -> None:
        """A generation-only request that will never pull its blocks lets the context worker free them."""
        if request.plan.ticket and not request.prefilled and request.is_unfinished:
            self._kv_transfer.release_ticket(request.plan.ticket)

    def _withdraw(self, request: Request) -> int:
        """Takes a request out of the queue and the engine, and returns how many outputs that cut off."""
        count = request.unstarted + len(request.running)
        self._drop_unstarted(request)
        for sequence_id in list(request.running):
            self._engine.abort(sequence_id)
            self._remove(sequence_id)
        return count

    def _drop_unstarted(self, request: Request) -> None:
        """Takes the request's unstarted outputs from wherever they wait."""
        account, unstarted = request.account, request.unstarted
        if planning := request.planning:
            request.planning = None
            planning.cancel()
        request.unstarted, request.inputs = 0, None
        if not request.running:
            request.drop_images()
        account.unplanned.pop(request.id, None)
        account.waiting.pop(request.id, None)
        if account.queue.pop(request.id, None):
            account.queued_outputs -= unstarted
            self._count_completed(request, unstarted)

    def _remove(self, sequence_id: int) -> Request:
        request = self.requests.pop(sequence_id)
        request.running.remove(sequence_id)
        request.account.sequence_ended()
        if not request.is_unfinished:
            request.drop_images()
        self.check.forget(sequence_id)
        self._kv_transfer.cancel_pull(sequence_id)
        self._count_completed(request, 1)
        return request

    def _count_completed(self, request: Request, outputs: int) -> None:
        self._stats.completed += outputs
        if not request.is_unfinished:
            self._stats.request_latency.observe(time.monotonic() - request.arrived)
