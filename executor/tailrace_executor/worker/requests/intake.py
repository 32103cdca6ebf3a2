"""Acts on what clients send: new requests, aborts, and confirmations of what they have read.

A new request goes through validation, planning and admission, once each and in that order: see `_take_request`.
"""

import logging
import time

from grpc import StatusCode

from tailrace_executor.worker.requests.admission import Admission
from tailrace_executor.worker.requests.planning import Planner
from tailrace_executor.worker.requests.validation import Validator
from tailrace_executor.worker.results.delivery import ResultDelivery
from tailrace_executor.worker.results.running import RunningSequences
from tailrace_executor.worker.state.attachment import Attachment, Request
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import RequestFrame, Submission
from tailrace_rpc.limits import REQUEST_BITS

logger = logging.getLogger("tailrace.worker")

# An abort that overtakes its request is remembered if its id is at most this far above the last one to arrive.
_MAX_ABORT_LEAD = 1 << 20


class Intake:
    def __init__(
        self,
        validator: Validator,
        planner: Planner,
        admission: Admission,
        running: RunningSequences,
        delivery: ResultDelivery,
        stats: Stats,
        max_queued_requests: int,
    ) -> None:
        self.refusal: RequestError | None = None  # Set at shutdown. From then on, every new request fails with it.
        self._validator = validator
        self._planner = planner
        self._admission = admission
        self._running = running
        self._delivery = delivery
        self._stats = stats
        self._max_queued_requests = max_queued_requests

    def receive(self, client: Attachment, frame: RequestFrame) -> None:
        # What the frame frees comes first, so that its new requests can use the room.
        self._delivery.acknowledge(client, frame.acknowledged, probe=frame.probe)
        for request_id in frame.settled:
            self._settle(client, request_id, keep_regions=True)
        for request_id in frame.abandoned:
            self._settle(client, request_id, keep_regions=False)
        for offset in frame.released:
            client.release(offset)
        self._admission.admit_waiting(client)

        for submission in frame.submissions:
            if client.last_request_id < submission.request_id < 1 << REQUEST_BITS:
                self._fail_lost_requests(client, submission.request_id - 1)
                client.last_request_id = submission.request_id
                self._take_request(client, submission)
        self._fail_lost_requests(client, frame.last_request_id)

    def abort(self, client: Attachment, request_ids: list[int]) -> None:
        for request_id in request_ids:
            if request := client.requests.get(request_id):
                self._running.abort(request)
            elif 0 < request_id - client.last_request_id <= _MAX_ABORT_LEAD:
                client.early_aborts.add(request_id)
        self._admission.admit_waiting(client)

    def _take_request(self, client: Attachment, submission: Submission) -> None:
        request_id = submission.request_id
        was_aborted = request_id in client.early_aborts
        client.early_aborts.discard(request_id)
        admin = submission.from_admin if client.is_gateway else client.is_admin
        try:
            self._check_accepting(client)
            options = self._validator.validate(submission.request)
            plan = self._planner.plan(submission.request, options, admin=admin)
        except Exception as error:
            if not isinstance(error, RequestError):
                logger.exception("could not take a request")
            self._stats.finished["error"] += 1
            self._delivery.refuse(client, request_id, error)
            return
        # Stop strings and custom post-processors have to see each token as it comes, even if the caller does not.
        text_needs_tokens = plan.text is not None and (bool(plan.text.stop) or plan.text.HasField("custom"))
        request = client.requests[request_id] = Request(
            id=request_id,
            client=client,
            outbox=self._delivery.choose_outbox(client, plan.text),
            plan=plan,
            arrived=time.monotonic(),
            defers_tokens=submission.unwatched and not text_needs_tokens,
        )
        if was_aborted:
            client.waiting[request_id] = request  # It ends like any request that is aborted before it starts.
            self._running.cancel(request)
        else:
            self._admission.admit(request)

    def _check_accepting(self, client: Attachment) -> None:
        if self.refusal:
            raise self.refusal.with_traceback(None)  # Otherwise the shared error's traceback would keep growing.
        if len(client.requests) >= self._max_queued_requests:
            who = "all Generate calls together have" if client.is_gateway else "this client has"
            cause = f"{who} {self._max_queued_requests} unfinished requests, which is max_queued_requests"
            raise RequestError(cause, StatusCode.RESOURCE_EXHAUSTED)

    def _settle(self, client: Attachment, request_id: int, *, keep_regions: bool) -> None:
        if request := client.requests.get(request_id):
            self._running.cancel(request)  # It may still run, if the client failed it on its own side.
            client.forget(request, keep_regions=keep_regions)

    def _fail_lost_requests(self, client: Attachment, last_id: int) -> None:
        """Request ids rise by one, so any id up to `last_id` that has not arrived was lost with its frame."""
        if (lost := last_id - client.last_request_id) > 0:
            error = RequestError("the request was lost on its way to the worker", StatusCode.DATA_LOSS)
            self._delivery.refuse(client, client.last_request_id + 1, error, following=lost - 1)
            client.last_request_id = last_id
            client.early_aborts = {request_id for request_id in client.early_aborts if request_id > last_id}
