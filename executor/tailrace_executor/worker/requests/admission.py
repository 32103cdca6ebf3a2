"""Queues planned requests by client, and hands their outputs to the engine as it has room, one sequence for each.

A backlog stays here, where an output costs no memory of its own and where every engine gets the same fairness: the
next sequence is always from the client that has the fewest in the engine.
"""

import heapq
from dataclasses import replace

from tailrace_executor.engine import SequenceRequest
from tailrace_executor.steering.rules import OutputSteering
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.requests.logits_budget import LogitsBudget
from tailrace_executor.worker.results.delivery import ResultDelivery
from tailrace_executor.worker.results.running import RunningSequences
from tailrace_executor.worker.state.accounts import Account, Accounts
from tailrace_executor.worker.state.attachment import Request
from tailrace_executor.worker.state.plan import SequenceInputs
from tailrace_executor.worker.state.sequence_ids import make_sequence_id
from tailrace_rpc.errors import RequestError
from tailrace_rpc.internal.v1.frames_pb2 import Accepted
from tailrace_rpc.output_ids import make_output_id

# An engine that schedules fairly sees this many sequences beyond a full batch, to pick from while adapters load.
_LOOKAHEAD = 1024
# Starting a sequence takes time in proportion to its request's size, and reserving logits takes system calls. These
# bound that work between two steps.
_TOKENS_PER_STEP = 1 << 19
_RESERVATIONS_PER_STEP = 256


class Admission:
    """A client's requests for logits wait, in order, until the budget has room. Its other requests pass them."""

    def __init__(
        self,
        loaded: LoadedModel,
        accounts: Accounts,
        budget: LogitsBudget,
        running: RunningSequences,
        delivery: ResultDelivery,
    ) -> None:
        self._accounts = accounts
        self._budget = budget
        self._running = running
        self._delivery = delivery
        self._engine_is_fair: bool = getattr(loaded.engine.info, "schedules_fairly", False)
        self._capacity = loaded.config.max_batch_size + (_LOOKAHEAD if self._engine_is_fair else 0)
        # Ordered sets of the accounts that have `waiting` requests, and a `queue`. Emptied ones are pruned when met.
        self._with_waiting: dict[Account, None] = {}
        self._with_queue: dict[Account, None] = {}
        self._has_more_to_reserve = False

    @property
    def queued_outputs(self) -> int:
        return sum(account.queued_outputs for account in self._with_queue)

    @property
    def is_busy(self) -> bool:
        """Whether `fill_engine` would do something now."""
        return self._has_more_to_reserve or any(map(self._may_start, self._with_queue))

    def admit(self, request: Request) -> None:
        if request.plan.logits.total_bytes:
            request.account.waiting[request.id] = request
            self._with_waiting.setdefault(request.account)
        else:
            self._accept(request)

    def fill_engine(self) -> None:
        """Call this before each step."""
        self._has_more_to_reserve = all(self._reserve_next() for _ in range(_RESERVATIONS_PER_STEP))
        self._with_queue = {account: None for account in self._with_queue if account.queue}
        line = sorted((account.sequences, account.turn, account) for account in self._with_queue)
        tokens = 0
        while line and tokens < _TOKENS_PER_STEP:
            *_, account = heapq.heappop(line)
            if self._may_start(account):
                request = next(iter(account.queue.values()))
                tokens += request.load.tokens
                self._start_next_output(request)
                heapq.heappush(line, (account.sequences, account.turn, account))

    def _may_start(self, account: Account) -> bool:
        if not account.queue or account.client.aborts:  # The next request may be one of those to abort.
            return False
        if len(self._running.requests) < self._capacity:
            return True
        # A fair engine must see a client's sequences to make room for them.
        return self._engine_is_fair and account.sequences < max(self._capacity // len(self._accounts), 1)

    def _reserve_next(self) -> bool:
        """Accepts or fails the next request for logits. Returns False if none can go on yet.

        Clients take turns. One that waits for the host's memory keeps its place, so that others cannot take every
        byte that comes free.
        """
        for account in list(self._with_waiting):
            if not account.waiting:
                del self._with_waiting[account]
                continue
            request = next(iter(account.waiting.values()))
            if not self._budget.client_has_room(request):
                self._with_waiting[account] = self._with_waiting.pop(account)
                continue
            try:
                if not self._budget.host_has_room(request):
                    return False
            except (RequestError, MemoryError) as error:
                self._running.fail(request, error)
            else:
                self._accept(account.waiting.pop(request.id))
            self._with_waiting[account] = self._with_waiting.pop(account)
            return True
        return False

    def _accept(self, request: Request) -> None:
        plan, account = request.plan, request.account
        accepted = Accepted(request_id=request.id, prompt_token_ids=plan.prompt if plan.returns_prompt else ())
        try:
            if plan.logits.total_bytes:
                self._budget.reserve(request, accepted)
        except MemoryError as error:
            self._running.fail(request, error)
            return
        self._delivery.accept(request, accepted)
        account.queue[request.id] = request
        account.queued_outputs += request.unstarted
        self._with_queue[account] = None

    def _start_next_output(self, request: Request) -> None:
        if request.inputs is None:
            request.inputs = _expand(request)
            self._delivery.start_text(request)
        try:
            # The outputs of a beam search are one piece of work, so they start together.
            for _ in range(request.unstarted if request.plan.beam_search else 1):
                self._running.start(request, _sequence_for(request, request.inputs, request.next_index))
        except (RequestError, MemoryError) as error:
            self._running.fail(request, error)


def _expand(request: Request) -> SequenceInputs:
    plan = request.plan
    sampling = replace(plan.sampling, bad_token_ids=tuple(plan.bad_token_ids)) if plan.bad_token_ids else plan.sampling
    return SequenceInputs(plan.prompt.tolist(), sampling, frozenset(plan.end_token_ids))


def _sequence_for(request: Request, inputs: SequenceInputs, index: int) -> SequenceRequest:
    plan, first_id = request.plan, make_sequence_id(request.client.number, make_output_id(request.id, 0))
    return SequenceRequest(
        id=first_id + index,
        prompt=inputs.prompt,
        max_tokens=plan.max_tokens,
        index=index,
        sampling=inputs.sampling,
        end_token_ids=inputs.end_token_ids,
        cache_salt=plan.cache_salt,
        logprobs=plan.logprobs,
        prompt_logprobs=plan.prompt_logprobs,
        context_logits=request.context_logits if index == 0 else None,  # The outputs share one copy.
        generation_logits=request.generation_logits[index] if request.generation_logits else None,
        prompt_logits_start=plan.prompt_logits_start,
        adapter=plan.adapter,
        keep_blocks=plan.context_only,
        first_token=plan.ticket.first_token if plan.ticket else None,
        client=request.account.number,
        steering=OutputSteering(plan.rules, plan.prompt) if plan.rules else None,
        group=first_id if plan.n > 1 else None,
        beam_search=plan.beam_search,
        editable_logits=request.editable_logits[index] if request.editable_logits else None,
        images=plan.images,
        context_hidden_states=request.context_hidden_states if index == 0 else None,
        generation_hidden_states=request.generation_hidden_states[index] if request.generation_hidden_states else None,
    )
