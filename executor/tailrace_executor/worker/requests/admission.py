"""Hands planned requests to the engine, as one sequence for each output."""

from tailrace_executor.engine import SequenceRequest
from tailrace_executor.worker.requests.logits_budget import LogitsBudget
from tailrace_executor.worker.results.delivery import ResultDelivery
from tailrace_executor.worker.results.running import RunningSequences
from tailrace_executor.worker.state.attachment import Attachment, Request
from tailrace_executor.worker.state.sequence_ids import make_sequence_id
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import Accepted
from tailrace_rpc.output_ids import make_output_id


class Admission:
    """A request with no logits starts at once. A client's other requests start in order, as the budget allows."""

    def __init__(self, budget: LogitsBudget, running: RunningSequences, delivery: ResultDelivery) -> None:
        self._budget = budget
        self._running = running
        self._delivery = delivery

    def admit(self, request: Request) -> None:
        if request.plan.logits.total_bytes:
            request.client.waiting[request.id] = request
            self.admit_waiting(request.client)
        else:
            self._start(request)

    def admit_waiting(self, client: Attachment) -> None:
        """Call this whenever the client may have freed some of its budget."""
        while client.waiting:
            request = next(iter(client.waiting.values()))
            try:
                if not self._budget.has_room(request):
                    return
            except (RequestError, MemoryError) as error:
                self._running.fail(request, error)
            else:
                self._start(client.waiting.pop(request.id))

    def _start(self, request: Request) -> None:
        plan = request.plan
        accepted = Accepted(request_id=request.id, prompt_token_ids=plan.prompt if plan.returns_prompt else ())
        try:
            if plan.logits.total_bytes:
                self._budget.reserve(request, accepted)
            self._delivery.accept(request, accepted)
            for index in range(plan.n):
                self._running.start(request, _sequence_for(request, index))
        except (RequestError, MemoryError) as error:
            self._running.fail(request, error, unstarted=plan.n - len(request.running))


def _sequence_for(request: Request, index: int) -> SequenceRequest:
    plan = request.plan
    return SequenceRequest(
        id=make_sequence_id(request.client.number, make_output_id(request.id, index)),
        prompt=plan.prompt,
        max_tokens=plan.max_tokens,
        index=index,
        sampling=plan.sampling,
        end_token_ids=plan.end_token_ids,
        cache_salt=plan.cache_salt,
        logprobs=plan.logprobs,
        prompt_logprobs=plan.prompt_logprobs,
        context_logits=request.context_logits if index == 0 else None,  # The outputs share one copy.
        generation_logits=request.generation_logits[index] if request.generation_logits else None,
        prompt_logits_start=plan.prompt_logits_start,
        adapter=plan.adapter,
        keep_blocks=plan.context_only,
        first_token=plan.ticket.first_token if plan.ticket else None,
    )
