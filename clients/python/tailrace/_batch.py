"""Runs many inputs, called rows, with a bounded number in flight. One row's failure does not stop the others."""

import heapq
import queue
import sys
from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from tailrace._connection.proxy import Proxy
from tailrace._inputs import Options, build_request
from tailrace._request_parts.processors import Processors
from tailrace._results import RequestOutput
from tailrace_rpc.datapath.ledger import RequestState
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import ITEM_BYTES
from tailrace_rpc.queue_limits import Load, client_limit, is_queue_full, load_of, total_limit
from tailrace_rpc.sampling_options import RULES, sequence_count
from tailrace_rpc.v1.control_pb2 import Limits
from tailrace_rpc.v1.inference_pb2 import GenerateRequest


class BatchError(RequestError):
    """Some of the inputs in a list failed, and the others finished.

    `errors` maps the index of each failed input to its `RequestError`. `results` has an entry for every input, in
    order, with None for the failed ones. `code` is that of the first failed input.
    """

    def __init__(self, results: list[RequestOutput | None], errors: dict[int, RequestError]) -> None:
        self.results = results
        self.errors = dict(sorted(errors.items()))
        row, first = next(iter(self.errors.items()))
        others = f" ({len(errors) - 1} more of the {len(results)} rows failed)" if len(errors) > 1 else ""
        super().__init__(f"row {row}: {first}{others}", first.code)


Outcome = RequestOutput | RequestError
_Row = tuple[Any, Options]


@dataclass(slots=True)
class _PendingRow:
    state: RequestState | RequestError  # An error, if no request could be built from the row.
    request: GenerateRequest | None = None
    processors: Processors | None = None
    load: Load = field(default_factory=Load)
    logits_bytes: int = 0  # An upper bound.


def _half_of_limits(limits: Limits) -> Load:
    """The most that one list may queue. The other half is left for the client's other threads.

    An older worker gives 0 for a limit that it lacks.
    """
    both = zip(client_limit(limits), total_limit(limits), strict=True)
    return Load(*(min(own or sys.maxsize, total or sys.maxsize) // 2 for own, total in both))


class _Window:
    """The rows that have been read and not yet handed to the caller.

    Other clients can fill the worker's queue, however few rows these are. A row that is refused for that reason is
    sent again as others end, and fails only if it is refused while no other row is in flight.
    """

    def __init__(self, proxy: Proxy, max_rows: int | None, ordered: bool) -> None:
        limits = proxy.info.limits
        self._proxy = proxy
        self._max_rows = max_rows or 4 * limits.max_batch_size  # By default, enough to keep the engine's batch full.
        self._max_load = _half_of_limits(limits)
        self._ordered = ordered
        self._next_row = 0
        self._load = Load()
        self._logits_bytes = 0
        self._in_flight = 0
        self._lone_row: int | None = None  # The row that was sent last, if no other was in flight then.
        self.rows: OrderedDict[int, _PendingRow] = OrderedDict()
        self._unsent: list[int] = []
        self._refused: list[int] = []  # A heap of the rows that wait to be sent again.
        self._newly_ended: queue.SimpleQueue[int] = queue.SimpleQueue()  # Any thread may add to it.
        self._ended: set[int] = set()  # Taken from `_newly_ended`, and not yet yielded.

    def has_room(self, *, count_logits: bool) -> bool:
        if self._refused or (count_logits and self._logits_bytes >= self._proxy.info.limits.max_logits_bytes):
            return False
        return not self.rows or (
            len(self.rows) < self._max_rows and self._load.plus(Load(1, 1, 1)).fits(self._max_load)
        )

    def add(self, prompt: Any, options: Options) -> None:
        row = self._next_row
        self._next_row += 1
        try:
            request = build_request(prompt, options, streaming=False)
            state = self._new_state(row, request, processors := options.processors)
        except RequestError as error:
            self.rows[row] = _PendingRow(error.with_traceback(None))
            self._newly_ended.put(row)
            return
        logits_bytes = self._max_logits_bytes(request)
        pending = self.rows[row] = _PendingRow(state, request, processors, load_of(request), logits_bytes)
        self._load = self._load.plus(pending.load)
        self._logits_bytes += pending.logits_bytes
        self._unsent.append(row)

    def send(self) -> None:
        if self._refused and not (self._in_flight or self._unsent):
            self._retry(1)
        submissions = []
        for row in self._unsent:
            pending = self.rows[row]
            assert isinstance(pending.state, RequestState) and pending.request
            self._lone_row = None if self._in_flight else row
            self._in_flight += 1
            submissions.append((pending.state, pending.request))
        self._unsent = []
        if submissions:
            self._proxy.submit(submissions)

    def take(self, *, wait: bool) -> Iterator[Outcome]:
        """Yields the rows that have ended, in input order if that was asked for.

        With `wait`, it first blocks until one more row has ended.
        """
        for _ in range(max(self._newly_ended.qsize(), 1 if wait else 0)):
            self._note_end(self._newly_ended.get())
            while self._ended:
                row = next(iter(self.rows if self._ordered else self._ended))
                if row not in self._ended:  # The oldest row is still running.
                    break
                yield self._pop_outcome(row)

    def abort(self) -> None:
        self._proxy.abort([each.state for each in self.rows.values() if isinstance(each.state, RequestState)])

    def _new_state(self, row: int, request: GenerateRequest, processors: Processors | None) -> RequestState:
        state = self._proxy.new_state(request, processors, streaming=False)
        state.unwatched = True
        state.on_done.append(partial(self._newly_ended.put, row))
        return state

    def _note_end(self, row: int) -> None:
        pending = self.rows[row]
        if isinstance(pending.state, RequestState):
            self._in_flight -= 1
            if pending.state.error and row != self._lone_row and is_queue_full(pending.state.error()):
                heapq.heappush(self._refused, row)
                return
            self._retry(2)  # Two for each row that ends, so that the list speeds up again once there is room.
        self._ended.add(row)

    def _retry(self, count: int) -> None:
        for _ in range(min(count, len(self._refused))):
            pending = self.rows[row := heapq.heappop(self._refused)]
            assert isinstance(pending.state, RequestState) and pending.request
            submitted_at = pending.state.submitted_at
            pending.state = self._new_state(row, pending.request, pending.processors)
            pending.state.submitted_at = submitted_at
            self._unsent.append(row)

    def _pop_outcome(self, row: int) -> Outcome:
        self._ended.remove(row)
        pending = self.rows.pop(row)
        state = pending.state
        self._load = self._load.minus(pending.load)
        self._logits_bytes -= pending.logits_bytes
        outcome: Outcome
        if isinstance(state, RequestError):
            outcome = state
        else:
            try:
                outcome = RequestOutput(state, self._proxy.ledger, self._proxy.abort).result()
            except RequestError as error:
                outcome = error.with_traceback(None)
        outcome.row = row
        return outcome

    def _max_logits_bytes(self, request: GenerateRequest) -> int:
        """An upper bound on the size of the request's logits and hidden states, worked out without a tokenizer."""
        params, info = request.sampling_params, self._proxy.info
        longest = info.limits.max_seq_len
        hidden = params.additional_model_outputs[:]
        # The elements that each position of the prompt takes, and each generated token.
        context_width = info.vocab_size if params.return_context_logits else 0
        generation_width = info.vocab_size if params.return_generation_logits else 0
        if hidden:
            context_width += info.hidden_size if any(each.gather_context for each in hidden) else 0
            generation_width += info.hidden_size
        elements = 0
        if context_width:
            start = params.prompt_logits_start
            length = len(request.prompt_token_ids.ids) or request.ByteSize()  # A token is at least a byte of text.
            length = longest if request.images else length  # But a small file can be an image of many tokens.
            elements += context_width * (-start if start < 0 else max(min(length, longest) - start, 0))
        if generation_width:
            max_tokens = params.max_tokens or RULES["max_tokens"].default
            elements += generation_width * sequence_count(params) * max(min(max_tokens, longest), 0)
        return elements * ITEM_BYTES.get(params.logits_dtype, 4)


def stream_rows(
    proxy: Proxy, rows: Iterator[_Row], *, ordered: bool = False, max_rows: int | None = None, lazy: bool = False
) -> Generator[Outcome, None, None]:
    """Runs the rows, and yields each one's result or error. Leaving early, even by Ctrl-C, aborts those in flight.

    `lazy` is for `generate_iter`. Its input may be slow, so each row is sent as soon as it is read. Its caller need
    not keep the results, so the size of their logits also limits how many rows are read ahead.
    """
    window = _Window(proxy, max_rows, ordered)
    exhausted = False
    failure: Exception | None = None
    try:
        while not exhausted or window.rows:
            while not exhausted and window.has_room(count_logits=lazy):
                try:
                    window.add(*next(rows))
                except StopIteration:
                    exhausted = True
                except Exception as error:  # Raised below, once the rows before it have finished.
                    exhausted = True
                    failure = error
                if lazy:
                    break
            window.send()
            can_read_more = not exhausted and window.has_room(count_logits=lazy)
            yield from window.take(wait=bool(window.rows) and not can_read_more)
    finally:
        window.abort()
    if failure:
        raise failure


def run_row(proxy: Proxy, prompt: Any, options: Options) -> RequestOutput:
    """Runs a prompt that is not in a list, and so needs no window. Ctrl-C aborts it."""
    states = []
    try:
        request = build_request(prompt, options, streaming=False)
        states.append(state := proxy.new_state(request, options.processors, streaming=False))
        state.unwatched = True
        proxy.submit([(state, request)])
        output = RequestOutput(state, proxy.ledger, proxy.abort)
        output.row = 0
        return output.result()
    except BaseException as error:
        proxy.abort(states)
        if isinstance(error, RequestError):
            error.row = 0
        raise


def run_rows(
    proxy: Proxy, count: int, rows: Iterator[_Row], show_progress: bool
) -> tuple[list[RequestOutput | None], dict[int, RequestError]]:
    """Runs all `count` rows. Returns their results, with None for a failed row, and the errors by row."""
    results: list[RequestOutput | None] = [None] * count
    errors: dict[int, RequestError] = {}

    def end_leases() -> None:
        """After an exception the caller never gets the tickets of context-only requests, so free their blocks."""
        proxy.abort([each._state for each in results if each])

    with closing(stream_rows(proxy, rows)) as stream, ExitStack() as undo:
        undo.callback(end_leases)
        outcomes: Iterable[Outcome] = stream
        if show_progress:
            outcomes = tqdm(stream, total=count, desc="Processed requests", unit="req", dynamic_ncols=True)
        for outcome in outcomes:
            assert outcome.row is not None
            if isinstance(outcome, RequestError):
                errors[outcome.row] = outcome
            else:
                results[outcome.row] = outcome
        undo.pop_all()
    return results, errors
