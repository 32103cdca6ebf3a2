"""Many rows: a bounded number are in flight, and one row's failure spares the rest."""

import queue
from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from tqdm.auto import tqdm

from tailrace._connection.proxy import Proxy
from tailrace._inputs import Options, build_request
from tailrace._results import RequestOutput
from tailrace_rpc.datapath.ledger import RequestState
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import ITEM_BYTES
from tailrace_rpc.v1.inference_pb2 import GenerateRequest


class BatchError(RequestError):
    """Some rows of a list failed. `results` has every row in order, None where `errors` has the cause."""

    def __init__(self, results: list[RequestOutput | None], errors: dict[int, RequestError]) -> None:
        self.results = results
        self.errors = dict(sorted(errors.items()))
        row, first = next(iter(self.errors.items()))
        others = f" ({len(errors) - 1} more of the {len(results)} rows failed)" if len(errors) > 1 else ""
        super().__init__(f"row {row}: {first}{others}", first.code)


Outcome = RequestOutput | RequestError
_Row = tuple[Any, Options]


class _Window:
    """The rows that have been read and not yet handed to the caller."""

    def __init__(self, proxy: Proxy, most_rows: int | None, ordered: bool) -> None:
        limits = proxy.info.limits
        self._proxy = proxy
        # By default enough to keep the batch full. Always well under the limit that this client's threads share.
        self._most_rows = max(min(most_rows or 4 * limits.max_batch_size, limits.max_queued_requests // 2), 1)
        self._ordered = ordered
        self._read = self._logits_bytes = 0
        # With the logits that each may take.
        self.rows: OrderedDict[int, tuple[RequestState | RequestError, int]] = OrderedDict()
        self._unsent: list[tuple[RequestState, GenerateRequest]] = []
        self._arrivals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._ended: set[int] = set()

    def has_room(self, *, count_logits: bool) -> bool:
        full = count_logits and self._logits_bytes >= self._proxy.info.limits.max_logits_bytes
        return len(self.rows) < self._most_rows and not full

    def add(self, prompt: Any, options: Options) -> None:
        row, self._read = self._read, self._read + 1
        try:
            request = build_request(prompt, options, streaming=False)
        except RequestError as error:
            self.rows[row] = error.with_traceback(None), 0
            self._arrivals.put(row)
            return
        state, size = RequestState(request, streaming=False), self._most_logits_bytes(request)
        state.unwatched = True
        state.on_done.append(partial(self._arrivals.put, row))
        self.rows[row] = state, size
        self._logits_bytes += size
        self._unsent.append((state, request))

    def send(self) -> None:
        if self._unsent:
            unsent, self._unsent = self._unsent, []
            self._proxy.submit(unsent)

    def take(self, *, wait: bool) -> Iterator[Outcome]:
        """Those that are due. With `wait`, once one more row has ended."""
        for _ in range(max(self._arrivals.qsize(), wait)):
            self._ended.add(self._arrivals.get())
            while self._ended and (row := next(iter(self.rows if self._ordered else self._ended))) in self._ended:
                yield self._conclude(row)

    def abort(self) -> None:
        self._proxy.abort([each for each, _ in self.rows.values() if isinstance(each, RequestState)])

    def _conclude(self, row: int) -> Outcome:
        self._ended.remove(row)
        state, size = self.rows.pop(row)
        self._logits_bytes -= size
        outcome: Outcome
        try:
            ledger, abort = self._proxy.ledger, self._proxy.abort
            outcome = state if isinstance(state, RequestError) else RequestOutput(state, ledger, abort).result()
        except RequestError as error:
            outcome = error.with_traceback(None)
        outcome.row = row
        return outcome

    def _most_logits_bytes(self, request: GenerateRequest) -> int:
        params, info = request.sampling_params, self._proxy.info
        longest, rows = info.limits.max_seq_len, 0
        if params.return_context_logits:  # A token takes at least a byte of text.
            start, length = params.prompt_logits_start, len(request.prompt_token_ids.ids) or request.ByteSize()
            rows += -start if start < 0 else max(min(length, longest) - start, 0)
        if params.return_generation_logits:
            rows += max(params.n, 1) * max(min(params.max_tokens or 32, longest), 0)
        return rows * info.vocab_size * ITEM_BYTES.get(params.logits_dtype, 4)


def stream_rows(
    proxy: Proxy, rows: Iterator[_Row], *, ordered: bool = False, most_rows: int | None = None, lazy: bool = False
) -> Generator[Outcome, None, None]:
    """Leaving early, by Ctrl-C too, aborts the rows in flight.

    `lazy` rows may be slow to come and are not all kept, so each is sent as it is read, and its logits count.
    """
    window, exhausted, failure = _Window(proxy, most_rows, ordered), False, None
    try:
        while not exhausted or window.rows:
            while not exhausted and window.has_room(count_logits=lazy):
                try:
                    window.add(*next(rows))
                except Exception as error:  # The rows before it still finish.
                    exhausted, failure = True, None if isinstance(error, StopIteration) else error
                if lazy:
                    break
            window.send()
            yield from window.take(wait=bool(window.rows) and (exhausted or not window.has_room(count_logits=lazy)))
    finally:
        window.abort()
    if failure:
        raise failure


def run_rows(
    proxy: Proxy, count: int, rows: Iterator[_Row], show_progress: bool
) -> tuple[list[RequestOutput | None], dict[int, RequestError]]:
    results: list[RequestOutput | None] = [None] * count
    errors: dict[int, RequestError] = {}

    def end_leases() -> None:  # Nobody would see the tickets.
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
