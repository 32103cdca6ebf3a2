"""`generate` on a list: it keeps a bounded number of rows in flight, and one row's failure spares the rest."""

import queue
from collections.abc import Callable
from functools import partial

from tqdm.auto import tqdm

from tailrace._proxy import Proxy
from tailrace._results import RequestOutput
from tailrace_rpc.errors import RequestError
from tailrace_rpc.ledger import RequestState
from tailrace_rpc.v1.inference_pb2 import GenerateRequest


class BatchError(RequestError):
    """Some rows of a list failed. `results` has every row in order, None where `errors` has the cause."""

    def __init__(self, results: list[RequestOutput | None], errors: dict[int, RequestError]) -> None:
        self.results = results
        self.errors = dict(sorted(errors.items()))
        row, first = next(iter(self.errors.items()))
        others = f" ({len(errors) - 1} more of the {len(results)} rows failed)" if len(errors) > 1 else ""
        super().__init__(f"row {row}: {first}{others}", first.code)


def run_rows(
    proxy: Proxy, count: int, build: Callable[[int], GenerateRequest], show_progress: bool
) -> tuple[list[RequestOutput | None], dict[int, RequestError]]:
    """Leaving by any exception, Ctrl-C included, aborts the rows in flight."""
    limits = proxy.info.limits
    # Enough to keep the batch full, and well under the limit that this client's other threads share.
    window = max(min(4 * limits.max_batch_size, limits.max_queued_requests // 2), 1)
    results: list[RequestOutput | None] = [None] * count
    errors: dict[int, RequestError] = {}
    in_flight: dict[int, RequestState] = {}
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()
    next_row = 0
    bar = tqdm(total=count, desc="Processed requests", unit="req", dynamic_ncols=True) if show_progress else None
    try:
        while next_row < count or in_flight:
            fresh = []
            while next_row < count and len(in_flight) < window:
                try:
                    request = build(next_row)
                except RequestError as error:
                    errors[next_row] = error.with_traceback(None)
                else:
                    state = in_flight[next_row] = RequestState(request, streaming=False)
                    state.unwatched = True
                    state.on_done.append(partial(ended.put, next_row))
                    fresh.append((state, request))
                next_row += 1
            if fresh:
                proxy.submit(fresh)
            for _ in range(max(ended.qsize(), 1) if in_flight else 0):
                row = ended.get()
                try:
                    results[row] = RequestOutput(in_flight.pop(row), proxy.ledger, proxy.abort).result()
                except RequestError as error:
                    errors[row] = error.with_traceback(None)
            if bar is not None:
                bar.update(next_row - len(in_flight) - bar.n)
    finally:
        proxy.abort(list(in_flight.values()))
        if bar is not None:
            bar.close()
    return results, errors
