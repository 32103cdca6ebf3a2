"""Sorts one step's output, which is by sequence, into the outboxes of the clients that it is for."""

import time
from functools import partial
from typing import NamedTuple

from tailrace_executor.engine import StepOutput
from tailrace_executor.worker.disaggregation.kv_transfer import KvTransfer
from tailrace_executor.worker.results.delivery import ResultDelivery
from tailrace_executor.worker.results.running import RunningSequences
from tailrace_executor.worker.state.outbox import Outbox
from tailrace_executor.worker.state.sequence_ids import output_id_of
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_rpc.logprobs import LogprobRows
from tailrace_rpc.output_ids import index_of
from tailrace_rpc.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_NOT_FINISHED, FINISH_REASON_STOP, Finish

_LENGTH = Finish(reason=FINISH_REASON_LENGTH)
_STOP = Finish(reason=FINISH_REASON_STOP)
_MAX_DEFERRED_TOKENS = 256  # In one outbox. Past that they are sent, even if nobody is reading them yet.


class _Share(NamedTuple):
    """One outbox's part of a step's tokens."""

    output_ids: list[int]
    indices: list[int]  # Into `StepOutput.tokens`.


class StepSorter:
    def __init__(
        self, running: RunningSequences, delivery: ResultDelivery, kv_transfer: KvTransfer, stats: Stats
    ) -> None:
        self._running = running
        self._requests = running.requests
        self._delivery = delivery
        self._kv_transfer = kv_transfer
        self._stats = stats
        # Most steps run the same batch as the one before, so the way to divide its tokens is kept.
        self._batch: list[int] = []
        self._shares: dict[Outbox, _Share] = {}
        self._all_defer_tokens = False

    def sort(self, step: StepOutput, began: float) -> None:
        self._running.check.fail_unanswered(step)
        for sequence_id in step.started:
            request = self._requests[sequence_id]
            request.started = request.started or began
            self._stats.count_start(began - request.arrived)
        for sequence_id, start in step.wanted.items():
            self._pull_blocks(sequence_id, start)
        for sequence_id, cached_tokens in step.prefilled.items():
            self._add_prefilled(sequence_id, cached_tokens)
        for sequence_id, rows in step.prompt_logprobs.items():
            self._add_logprobs(sequence_id, rows, prompt=True)
        for sequence_id, rows in step.logprobs.items():
            self._add_logprobs(sequence_id, rows, prompt=False)
        self._add_tokens(step.ids, step.tokens, step.weight_version)
        for sequence_id, end_token in step.finished.items():
            self._running.finish(sequence_id, self._finish_for(sequence_id, end_token, step))
        if step.failed:
            self._running.fail_sequences(step.failed)

    def _pull_blocks(self, sequence_id: int, start: int) -> None:
        request = self._requests[sequence_id]
        assert request.plan.ticket
        positions = range(start, len(request.plan.prompt))
        self._kv_transfer.pull(sequence_id, request.plan.ticket, positions, partial(self._running.fail, request))

    def _add_prefilled(self, sequence_id: int, cached_tokens: int) -> None:
        request = self._requests[sequence_id]
        # This message tells the client that the prompt's logits and hidden states are whole. Output 0 writes them,
        # and the other outputs may hit the cache and get through the prompt long before it does.
        if request.prefilled or ((request.context_logits or request.context_hidden_states) and index_of(sequence_id)):
            return
        request.prefilled = True
        now = time.monotonic()
        self._stats.count_prefill(len(request.plan.prompt), cached_tokens, now - request.arrived)
        self._delivery.frame(request.outbox).prefilled.add(
            request_id=request.id,
            cached_tokens=cached_tokens,
            prefill_seconds=now - (request.started or request.arrived),
        )

    def _add_logprobs(self, sequence_id: int, rows: LogprobRows, *, prompt: bool) -> None:
        request = self._requests[sequence_id]
        if prompt and request.prompt_logprobs:
            request.prompt_logprobs[index_of(sequence_id)].next_rows(len(rows))[:] = rows.tobytes()
        else:
            frame = self._delivery.frame(request.outbox, adding=rows.nbytes)
            frame.scores.add(output_id=output_id_of(sequence_id), prompt=prompt, rows=rows.tobytes())

    def _add_tokens(self, batch: list[int], tokens: list[int], weight_version: int) -> None:
        assert len(batch) == len(tokens)
        if batch != self._batch:
            self._divide(batch)
        for outbox, (output_ids, indices) in self._shares.items():
            if outbox.weight_version != weight_version:
                outbox.switch_version(weight_version)
                self._delivery.mark_pending(outbox)
            # Tokens are deferred where possible, since a frame wakes the client, which takes a core from the model.
            if not self._all_defer_tokens or len(outbox.tokens) > _MAX_DEFERRED_TOKENS:
                self._delivery.mark_pending(outbox)
            outbox.output_ids += output_ids
            outbox.tokens += tokens if len(indices) == len(tokens) else [tokens[index] for index in indices]

    def _divide(self, batch: list[int]) -> None:
        self._batch, self._shares, self._all_defer_tokens = list(batch), {}, True
        for index, sequence_id in enumerate(batch):
            request = self._requests[sequence_id]
            self._all_defer_tokens &= request.defers_tokens
            if (share := self._shares.get(request.outbox)) is None:
                share = self._shares[request.outbox] = _Share([], [])
            share.output_ids.append(output_id_of(sequence_id))
            share.indices.append(index)

    def _finish_for(self, sequence_id: int, end_token: int | None, step: StepOutput) -> Finish:
        request = self._requests[sequence_id]
        if request.plan.context_only:
            first_token = step.tokens[step.ids.index(sequence_id)]
            request.lease_id, ticket = self._kv_transfer.issue_ticket(sequence_id, request.plan.prompt, first_token)
            return Finish(reason=FINISH_REASON_NOT_FINISHED, ticket=ticket)
        if end_token is None:
            return _LENGTH
        if end_token in request.plan.stop_token_ids:
            return Finish(reason=FINISH_REASON_STOP, stop_token_id=end_token)
        return _STOP
