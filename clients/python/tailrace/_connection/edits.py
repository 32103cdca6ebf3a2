"""The SDK's part in logits processors: it calls them on the rows that the worker lends, and reports back."""

import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from grpc import StatusCode

from tailrace._connection.call_queue import CallQueue
from tailrace._request_parts.processors import Processors
from tailrace._result_parts.ledger import AttachmentLedger
from tailrace._result_parts.tensors import logits_tensor
from tailrace_rpc.datapath.client import DataPathClient
from tailrace_rpc.datapath.ledger import LogitsBuffer, RequestState
from tailrace_rpc.errors import RequestError
from tailrace_rpc.output_ids import make_output_id

if TYPE_CHECKING:
    import torch


class _Row(NamedTuple):
    """An output that waits for its edit."""

    state: RequestState
    output_index: int
    buffer: LogitsBuffer
    tokens: list[int]


class LogitsEditor:
    def __init__(self, ledger: AttachmentLedger, datapath: DataPathClient) -> None:
        self._ledger = ledger
        self._datapath = datapath
        self._queue = CallQueue(self._send_edited)
        self._edited: deque[int] = deque()  # Output ids. They go in one frame, so that one step takes them all.
        datapath.on_edits_wanted = self._edit_soon

    def close(self) -> None:
        self._queue.close()

    def _edit_soon(self, outputs: list[tuple[RequestState, int]]) -> None:
        """Called with the ledger's lock held."""
        calls: list[Callable[[], None]] = []
        batch: list[_Row] = []  # An LLM has only one batched processor.
        for state, index in outputs:
            output, processors = state.candidates[index], cast(Processors, state.processors)
            assert output.editable_logits
            row = _Row(state, index, output.editable_logits, output.tokens)
            if not processors.are_batched:
                calls.append(partial(self._edit, processors, [row]))
            elif not batch:
                calls.append(partial(self._edit, processors, batch := [row]))
            else:
                batch.append(row)
        self._queue.put(calls)

    def _edit(self, processors: Processors, rows: list[_Row]) -> None:
        if not (rows := [row for row in rows if not row.state.done]):
            return
        try:
            for function in processors.functions:
                ids, logits, tokens, request_ids = map(list, zip(*map(self._arguments, rows), strict=True))
                if not processors.are_batched:
                    _take_result(function(ids[0], logits[0], tokens[0], None, request_ids[0]), logits[0])
                elif function(ids, logits, tokens, None, request_ids) is not None:
                    raise TypeError("a batched logits processor must edit in place, and return None")
        except BaseException as error:
            cause = f"the logits processor failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
            self._datapath.fail([row.state for row in rows], partial(RequestError, cause, StatusCode.INTERNAL))
        else:
            self._edited += [make_output_id(row.state.id, row.output_index) for row in rows]

    def _arguments(self, row: _Row) -> tuple[int, "torch.Tensor", list[list[int]], int]:
        request_id = self._ledger.earlier_requests + row.state.id
        tokens = row.state.prompt_token_ids.tolist() + row.tokens
        return make_output_id(request_id, row.output_index), logits_tensor(row.buffer, 1)[None], [tokens], request_id

    def _send_edited(self) -> None:
        with self._ledger.lock:
            if output_ids := [self._edited.popleft() for _ in range(len(self._edited))]:
                self._datapath.send_edits(output_ids)


def _take_result(result: Any, logits: "torch.Tensor") -> None:
    if result is not None and result is not logits:
        if not isinstance(result, type(logits)) or result.numel() != logits.numel():
            raise TypeError(f"it must return None or a tensor of {logits.numel()} logits, not {result!r:.60}")
        logits.copy_(result.detach().reshape(logits.shape))
