"""Acts on what clients send: new requests, aborts, and confirmations of what they have read.

A new request goes through the quota, validation, planning, the gate and admission, once each and in that order: see
`_take_request`. A client can send more than fits between two steps, so its aborts and requests wait in its attachment,
and `catch_up` works through them until a deadline.
"""

import copy
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from grpc import StatusCode

from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_executor.worker.requests.gate import Gate
from tailrace_executor.worker.requests.pixel_budget import PixelBudget
from tailrace_executor.worker.requests.planning import Planner, is_quick_to_plan
from tailrace_executor.worker.requests.planning_threads import PlanningThreads
from tailrace_executor.worker.requests.quota import Quota
from tailrace_executor.worker.requests.uploads import check_uploads, read_uploads
from tailrace_executor.worker.results.delivery import ResultDelivery
from tailrace_executor.worker.results.pending_edits import PendingEdits
from tailrace_executor.worker.results.running import RunningSequences
from tailrace_executor.worker.state.accounts import Accounts, Holder
from tailrace_executor.worker.state.attachment import Attachment, Request
from tailrace_executor.worker.state.outbox import INLINE
from tailrace_executor.worker.state.plan import UNPLANNED, Plan
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import RequestFrame, Submission
from tailrace_rpc.limits import MAX_TENANT_BYTES, REQUEST_BITS
from tailrace_rpc.queue_limits import load_of

logger = logging.getLogger("tailrace.worker")

# An abort that overtakes its request is remembered if its id is at most this far above the last one to arrive.
_MAX_ABORT_LEAD = 1 << 20


class Intake:
    def __init__(
        self,
        accounts: Accounts,
        quota: Quota,
        planner: Planner,
        threads: PlanningThreads,
        pixel_budget: PixelBudget,
        gate: Gate,
        running: RunningSequences,
        delivery: ResultDelivery,
        edits: PendingEdits,
        loop_calls: LoopCalls,
    ) -> None:
        self.refusal: RequestError | None = None  # Set at shutdown. From then on, every new request fails with it.
        self.behind: dict[Attachment, None] = {}  # An ordered set of the clients that `catch_up` has work for.
        self._accounts = accounts
        self._quota = quota
        self._planner = planner
        self._threads = threads
        self._pixel_budget = pixel_budget
        self._gate = gate
        self._running = running
        self._delivery = delivery
        self._edits = edits
        self._loop_calls = loop_calls

    def receive(self, client: Attachment, frame: RequestFrame) -> None:
        """Acts at once on what the frame frees, so that its requests can use the room. They wait for `catch_up`."""
        self._delivery.acknowledge(client, frame.acknowledged, probe=frame.probe)
        for output_id in frame.edited:
            self._edits.answer(client, output_id)
        for request_id in frame.settled:
            self._settle(client, request_id, keep_regions=True)
        for request_id in frame.abandoned:
            self._settle(client, request_id, keep_regions=False)
        for offset in frame.released:
            client.release(offset)
        for submission in frame.submissions:
            self._postpone(client, partial(self._take_submission, client, submission))
        self._postpone(client, partial(self._fail_lost_requests, client, frame.last_request_id))

    def abort(self, client: Attachment, request_ids: Iterable[int]) -> None:
        client.aborts.extend(request_ids)
        self.behind[client] = None

    def catch_up(self, client: Attachment, deadline: float) -> bool:
        """Handles the client's aborts, and then its requests: at least one. Returns whether none is left."""
        while client.aborts or client.inbox:
            if client.aborts:
                self._abort(client, client.aborts.popleft())
            else:
                client.inbox.popleft()()
            if time.monotonic() > deadline and (client.aborts or client.inbox):
                return False
        self.behind.pop(client, None)
        return True

    def forget(self, client: Attachment) -> None:
        """For a client that has detached."""
        client.inbox.clear()
        self.behind.pop(client, None)

    def _postpone(self, client: Attachment, action: Callable[[], None]) -> None:
        client.inbox.append(action)
        self.behind[client] = None

    def _abort(self, client: Attachment, request_id: int) -> None:
        if request := client.requests.get(request_id):
            request.is_aborted = True
            if not (request.plan is UNPLANNED and request.needs_plan_to_end):
                self._running.abort(request)
        elif 0 < request_id - client.last_request_id <= _MAX_ABORT_LEAD:
            client.early_aborts.add(request_id)

    def _take_submission(self, client: Attachment, submission: Submission) -> None:
        request_id = submission.request_id
        if not client.last_request_id < request_id < 1 << REQUEST_BITS:
            return
        self._fail_lost_requests(client, request_id - 1)
        client.last_request_id = request_id
        was_aborted = request_id in client.early_aborts
        client.early_aborts.discard(request_id)
        try:
            if self.refusal:
                raise self.refusal.with_traceback(None)  # Otherwise the shared error's traceback would keep growing.
            self._take_request(client, submission, was_aborted)
        except RequestError as error:
            self._running.refuse(client, request_id, error)

    def _take_request(self, client: Attachment, submission: Submission, was_aborted: bool) -> None:
        message, load = submission.request, load_of(submission.request)
        if message.images:
            load = load.plus(check_uploads(submission))
        if len(message.tenant.encode()) > MAX_TENANT_BYTES:
            raise RequestError(f"tenant must have at most {MAX_TENANT_BYTES} bytes")
        holder = Holder(client.number, submission.connection if client.is_gateway else "", message.tenant)
        self._quota.check(load, self._accounts.load_of(holder), self._accounts.total)
        request = client.requests[submission.request_id] = Request(
            id=submission.request_id,
            client=client,
            account=self._accounts.charge(client, holder, load),
            load=load,
            outbox=client.outboxes[INLINE],
            arrived=time.monotonic(),
            unstarted=load.outputs,
            defers_tokens=submission.unwatched,
            is_aborted=was_aborted,
        )
        admin = submission.from_admin if client.is_gateway else client.is_admin
        plan = partial(self._planner.plan, admin=admin, edits_logits=submission.edits_logits)
        if is_quick_to_plan(message, load):
            self._admit(request, partial(plan, message))
            return
        request.needs_plan_to_end = message.HasField("postproc_params") or message.HasField("disaggregated_params")
        # The copy lets go of the frame, which may hold many other requests.
        submission = copy.deepcopy(submission)
        job = partial(plan, submission.request)
        if message.images:
            read = partial(read_uploads, client.arena.uploads, submission.uploads)
            self._pixel_budget.wait(request, partial(self._plan_images, request, lambda: job(read())))
        else:
            self._watch(request, self._threads.submit(request.account, load.tokens, job))
        if was_aborted:
            self._abort(client, request.id)

    def _plan_images(self, request: Request, job: Callable[[], Plan]) -> Future[Plan]:
        planning = self._threads.submit_images(request.account, job)
        self._watch(request, planning)
        return planning

    def _watch(self, request: Request, planning: Future[Plan]) -> None:
        request.planning = planning
        planning.add_done_callback(lambda done: self._loop_calls.call_soon(partial(self._planned, request, done)))

    def _planned(self, request: Request, planning: Future[Plan]) -> None:
        if request.planning:  # Otherwise the request has ended meanwhile.
            request.planning = None
            self._postpone(request.client, partial(self._admit, request, planning.result))

    def _admit(self, request: Request, get_plan: Callable[[], Plan]) -> None:
        if not request.is_unfinished:
            return
        try:
            plan = request.plan = get_plan()
        except BaseException as error:
            if not isinstance(error, RequestError):
                logger.exception("could not take a request")
            request.client.forget(request, keep_regions=False)
            self._running.refuse(request.client, request.id, error)
            error.__traceback__ = None  # It is in a reference cycle with the future, and holds the whole request.
            return
        request.outbox = self._delivery.choose_outbox(request.client, plan.text)
        # Stop strings and custom post-processors have to see each token as it comes, even if the caller does not.
        if plan.text is not None and (plan.text.stop or plan.text.HasField("custom")):
            request.defers_tokens = False
        if request.is_aborted:
            self._running.cancel(request)
        else:
            self._gate.admit(request)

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
