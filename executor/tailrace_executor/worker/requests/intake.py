"""The life of a request in the worker, between the clients' frames and the engine.

Invariant: a request that arrives gets one ending for each output, or one failure, in its outbox.
"""

import logging
import time
from collections import defaultdict
from functools import partial

from grpc import StatusCode

from tailrace_executor.engine import SequenceRequest, StepOutput
from tailrace_executor.memory import available_memory, format_bytes
from tailrace_executor.worker.disaggregation.kv_transfer import Handoff
from tailrace_executor.worker.loader import Loaded
from tailrace_executor.worker.requests.planning import Intake
from tailrace_executor.worker.results.delivery import Post
from tailrace_executor.worker.results.step_check import fail_unanswered
from tailrace_executor.worker.state.attachment import CLIENT_SHIFT, OUTPUT_MASK, Attachment, Outbox, Request
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import Accepted, RequestFrame, Submission
from tailrace_rpc.limits import INDEX_BITS, MAX_N, REQUEST_BITS
from tailrace_rpc.logprobs import LogprobRows
from tailrace_rpc.v1.inference_pb2 import (
    FINISH_REASON_CANCELLED,
    FINISH_REASON_LENGTH,
    FINISH_REASON_NOT_FINISHED,
    FINISH_REASON_STOP,
    Finish,
)

logger = logging.getLogger("tailrace.worker")

_CANCELLED = Finish(reason=FINISH_REASON_CANCELLED)
_LENGTH = Finish(reason=FINISH_REASON_LENGTH)
_STOP = Finish(reason=FINISH_REASON_STOP)
_MOST_WAITING_TOKENS = 256
_MAX_ABORT_LEAD = 1 << 20  # How far above the last id seen an abort is remembered.


class Dispatcher:
    def __init__(self, loaded: Loaded, intake: Intake, post: Post, stats: Stats, handoff: Handoff) -> None:
        self.clients: dict[int, Attachment] = {}
        self.running: dict[int, Request] = {}  # By sequence id: all that the engine has.
        self.refusal: RequestError | None = None  # Once set, every new request gets this.
        self._engine = loaded.engine
        self._max_queued = loaded.info.limits.max_queued_requests
        self._max_logits_bytes = loaded.info.limits.max_logits_bytes
        self._intake = intake
        self._post = post
        self._stats = stats
        self._handoff = handoff
        self._last_ids: list[int] = []
        self._shares: dict[Outbox, tuple[list[int], list[int]]] = {}  # Of those ids: output ids, and places.
        self._patient = False  # Whether all those ids are.

    def receive(self, client: Attachment, frame: RequestFrame) -> None:
        self._post.acknowledge(client, frame.acknowledged, probe=frame.probe)
        for request_id in frame.settled:
            self._settle(client, request_id, keep_regions=True)
        for request_id in frame.abandoned:
            self._settle(client, request_id, keep_regions=False)
        for offset in frame.released:
            client.release(offset)
        self._start_held(client)
        for submission in frame.submissions:
            if client.last_request_id < submission.request_id < 1 << REQUEST_BITS:
                self._report_lost(client, submission.request_id - 1)
                client.last_request_id = submission.request_id
                self._submit(client, submission)
        self._report_lost(client, frame.last_request_id)

    def abort(self, client: Attachment, request_ids: list[int]) -> None:
        for request_id in request_ids:
            if request := client.requests.get(request_id):
                self._cancel(request)
                self._handoff.leases.end(request.lease)  # A Generate call's caller may never see the ticket.
            elif 0 < request_id - client.last_request_id <= _MAX_ABORT_LEAD:
                client.early_aborts.add(request_id)
        self._start_held(client)

    def fail_all(self, client: Attachment, error: RequestError, *, forget: bool = False) -> None:
        """With `forget`, the client is not expected to settle them."""
        for request in list(client.requests.values()):
            if request.running or request.id in client.held:
                self.fail(request, error)
            if forget:
                client.forget(request, keep_regions=True)

    def fail(self, request: Request, error: BaseException) -> None:
        self._stats.finished["error"] += self._withdraw(request)
        self._post.fail(request.outbox, request.id, error)

    def fail_lane(self, lane: int, error: RequestError) -> None:
        """Its postprocess worker is gone, and may not have sent even what the engine had finished."""
        for client in self.clients.values():
            for request in client.requests.values():
                if request.outbox.lane == lane:
                    request.outbox = client.outboxes[0]
                    self.fail(request, error)

    def detach(self, client: Attachment) -> None:
        for request in list(client.requests.values()):
            self._give_up_ticket(request)
            self._stats.finished["cancelled"] += self._withdraw(request)
            client.forget(request, keep_regions=True)
        del self.clients[client.number]

    def ended(self, client_number: int, output_id: int, finish: Finish) -> None:
        """A postprocessor has sent an output's end. After a stop string or a failure, the engine still runs it."""
        self._stats.count_ending(finish.reason)
        if (sequence_id := client_number << CLIENT_SHIFT | output_id) in self.running:
            self._end(sequence_id, finish, abort=True)

    def route(self, step: StepOutput, began: float) -> None:
        """Sorts a step's results into outboxes."""
        running, post = self.running, self._post
        fail_unanswered(step, running, self._engine)
        for sequence_id in step.started:
            self._stats.count_start(began - running[sequence_id].arrived)
        for sequence_id, start in step.wanted.items():
            request = running[sequence_id]
            assert request.plan.ticket
            lacks = range(start, len(request.plan.prompt))
            self._handoff.pull(sequence_id, request.plan.ticket, lacks, partial(self.fail, request))
        for sequence_id, cached in step.prefilled.items():
            request = running[sequence_id]
            # Output 0 writes the context logits. The others may hit the cache and be done long before it.
            if not request.prefilled and not (request.plan.context_rows and sequence_id % MAX_N):
                request.prefilled = True
                self._stats.count_prefill(len(request.plan.prompt), cached, time.monotonic() - request.arrived)
                post.frame(request.outbox).prefilled.add(request_id=request.id, cached_tokens=cached)
        for prompt, scores in ((True, step.prompt_logprobs), (False, step.logprobs)):
            for sequence_id, rows in scores.items():
                self._route_logprobs(sequence_id, rows, prompt=prompt)

        self._route_tokens(step.ids, step.tokens)

        for sequence_id, end in step.finished.items():
            if (request := running[sequence_id]).plan.context_only:
                token = step.tokens[step.ids.index(sequence_id)]
                request.lease, ticket = self._handoff.issue(sequence_id, request.plan.prompt, token)
                self._end(sequence_id, Finish(reason=FINISH_REASON_NOT_FINISHED, ticket=ticket), abort=False)
            elif end in request.plan.stop_token_ids:
                self._end(sequence_id, Finish(reason=FINISH_REASON_STOP, stop_token_id=end), abort=False)
            else:
                self._end(sequence_id, _LENGTH if end is None else _STOP, abort=False)
        failed = {self._drop(sequence_id, abort=False): error for sequence_id, error in step.failed.items()}
        self._stats.finished["error"] += len(step.failed)
        for request, error in failed.items():
            self.fail(request, error)

    def _route_logprobs(self, sequence_id: int, rows: LogprobRows, *, prompt: bool) -> None:
        request = self.running[sequence_id]
        if prompt and request.prompt_logprobs:
            request.prompt_logprobs[sequence_id % MAX_N].next_rows(len(rows))[:] = rows.tobytes()
        else:
            frame = self._post.frame(request.outbox, bulk=rows.nbytes)
            frame.scores.add(output_id=sequence_id & OUTPUT_MASK, prompt=prompt, rows=rows.tobytes())

    def _route_tokens(self, ids: list[int], tokens: list[int]) -> None:
        assert len(ids) == len(tokens)
        if ids != self._last_ids:  # Most steps run the batch of the one before.
            self._last_ids, self._shares = list(ids), defaultdict(lambda: ([], []))
            self._patient = all(self.running[sequence_id].patient for sequence_id in ids)
            for place, sequence_id in enumerate(ids):
                outputs, places = self._shares[self.running[sequence_id].outbox]
                outputs.append(sequence_id & OUTPUT_MASK)
                places.append(place)
        for outbox, (outputs, places) in self._shares.items():
            # A frame wakes the client, whose threads then take a core from the model's.
            if not self._patient or len(outbox.tokens) > _MOST_WAITING_TOKENS:
                self._post.frame(outbox)
            outbox.outputs += outputs
            outbox.tokens += tokens if len(places) == len(tokens) else map(tokens.__getitem__, places)

    def _submit(self, client: Attachment, submission: Submission) -> None:
        request_id = submission.request_id
        aborted = request_id in client.early_aborts
        client.early_aborts.discard(request_id)
        try:
            if self.refusal:
                raise self.refusal.with_traceback(None)
            if len(client.requests) >= self._max_queued:
                who = "all Generate calls together have" if client.is_gateway else "this client has"
                cause = f"{who} {self._max_queued} unfinished requests, which is max_queued_requests"
                raise RequestError(cause, StatusCode.RESOURCE_EXHAUSTED)
            plan = self._intake.plan(submission.request, admin=client.is_admin)
        except Exception as error:
            if not isinstance(error, RequestError):
                logger.exception("could not take a request")
            self._stats.finished["error"] += 1
            self._post.fail(client.outboxes[0], request_id, error)
            return
        request = Request(request_id, client, self._post.outbox_for(client, plan.text), plan, time.monotonic())
        request.patient = submission.unwatched and not (plan.text and (plan.text.stop or plan.text.HasField("custom")))
        client.requests[request_id] = request
        if aborted:
            client.held[request_id] = request
            self._cancel(request)
        elif plan.logits_bytes:
            client.held[request_id] = request
            self._start_held(client)
        else:
            self._start(request)

    def _start_held(self, client: Attachment) -> None:
        """Requests for logits start in order, as the client's limit and free memory allow."""
        while client.held:
            request = next(iter(client.held.values()))
            wanted = request.plan.logits_bytes
            if client.logits_bytes + wanted > self._max_logits_bytes:
                return
            try:
                # Reserved pages are taken only when written, so what is reserved counts as spent.
                free = available_memory() - sum(other.logits_bytes for other in self.clients.values())
            except OSError as error:
                self.fail(request, MemoryError(f"the worker cannot tell how much memory is free: {error}"))
                continue
            if wanted <= free:
                self._start(client.held.pop(request.id))
            elif client.logits_bytes:
                return
            else:
                cause = f"the logits may take {format_bytes(wanted)}; free memory is {format_bytes(max(free, 0))}"
                self.fail(request, RequestError(cause, StatusCode.RESOURCE_EXHAUSTED))

    def _start(self, request: Request) -> None:
        plan, client = request.plan, request.client
        accepted = Accepted(request_id=request.id, prompt_token_ids=plan.prompt if plan.prompt_is_news else ())
        try:
            if plan.logits_bytes:
                client.reserve_logits(request, self._engine.info.vocab_size, accepted)
            self._post.frame(request.outbox, bulk=4 * len(accepted.prompt_token_ids)).accepted.append(accepted)
            self._post.start_text(request.outbox, request.id, plan.text)
            for index in range(plan.n):
                sequence = SequenceRequest(
                    id=client.number << CLIENT_SHIFT | request.id << INDEX_BITS | index,
                    prompt=plan.prompt,
                    max_tokens=plan.max_tokens,
                    index=index,
                    sampling=plan.sampling,
                    end_token_ids=plan.end_token_ids,
                    cache_salt=plan.cache_salt,
                    logprobs=plan.logprobs,
                    prompt_logprobs=plan.prompt_logprobs,
                    context_logits=None if index else request.context_logits,
                    generation_logits=request.generation_logits[index] if plan.generation_rows else None,
                    prompt_logits_start=plan.prompt_logits_start,
                    adapter=plan.adapter,
                    keep_blocks=plan.context_only,
                    first_token=plan.ticket.first_token if plan.ticket else None,
                )
                self._engine.add(sequence)
                self.running[sequence.id] = request
                request.running.add(sequence.id)
        except (RequestError, MemoryError) as error:
            self._stats.finished["error"] += plan.n - len(request.running)
            self.fail(request, error)

    def _give_up_ticket(self, request: Request) -> None:
        if request.plan.ticket and not request.prefilled and (request.running or request.id in request.client.held):
            self._handoff.give_up(request.plan.ticket)

    def _cancel(self, request: Request) -> None:
        self._give_up_ticket(request)
        if request.client.held.pop(request.id, None):
            self._post.start_text(request.outbox, request.id, request.plan.text)
            for index in range(request.plan.n):
                self._post.end(request.outbox, request.id << INDEX_BITS | index, _CANCELLED)
        for sequence_id in list(request.running):
            self._end(sequence_id, _CANCELLED, abort=True)

    def _settle(self, client: Attachment, request_id: int, *, keep_regions: bool) -> None:
        if request := client.requests.get(request_id):
            self._cancel(request)  # Where the client gave it up early.
            client.forget(request, keep_regions=keep_regions)

    def _withdraw(self, request: Request) -> int:
        """Takes a request out of the queue and the engine, and returns how many outputs that cut off."""
        count = request.plan.n if request.client.held.pop(request.id, None) else len(request.running)
        for sequence_id in list(request.running):
            self._drop(sequence_id, abort=True)
        return count

    def _end(self, sequence_id: int, finish: Finish, *, abort: bool) -> None:
        self._post.end(self._drop(sequence_id, abort=abort).outbox, sequence_id & OUTPUT_MASK, finish)

    def _drop(self, sequence_id: int, *, abort: bool) -> Request:
        if abort:
            self._engine.abort(sequence_id)
        request = self.running.pop(sequence_id)
        request.running.remove(sequence_id)
        self._handoff.forget(sequence_id)
        self._stats.completed += 1
        if not request.running:
            self._stats.request_latency.observe(time.monotonic() - request.arrived)
        return request

    def _report_lost(self, client: Attachment, last_id: int) -> None:
        """Fails the ids up to `last_id` that never arrived."""
        if (lost := last_id - client.last_request_id) > 0:
            error = RequestError("the request was lost on its way to the worker", StatusCode.DATA_LOSS)
            self._post.fail(client.outboxes[0], client.last_request_id + 1, error, following=lost - 1)
            client.last_request_id = last_id
            client.early_aborts = {request_id for request_id in client.early_aborts if request_id > last_id}
