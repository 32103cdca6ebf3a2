"""Rows of logprobs. From the engine to the caller they are one array, of `row_type(top)`."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tailrace_rpc.v1.inference_pb2 import Logprobs

LogprobRows = NDArray[np.void]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, and its rank; 1 is the likeliest."""

    logprob: float
    rank: int


@functools.cache
def row_type(top: int) -> np.dtype[Any]:
    return np.dtype([("token_ids", "<i4", (top + 1,)), ("values", "<f4", (top + 1,)), ("rank", "<i4")])


def logprob_rows(token_ids: ArrayLike, values: ArrayLike, ranks: ArrayLike) -> LogprobRows:
    """`token_ids` and `values` are [rows, 1 + top]: the actual token, then the likeliest. `ranks` is the former's."""
    count, width = np.shape(token_ids)
    rows = np.empty(count, row_type(width - 1))
    rows["token_ids"], rows["values"], rows["rank"] = token_ids, values, ranks
    return rows


def to_message(rows: LogprobRows) -> Logprobs:
    token_ids, values, ranks = (rows[name].ravel().tolist() for name in ("token_ids", "values", "rank"))
    return Logprobs(token_ids=token_ids, values=values, ranks=ranks)


def message_bytes(message: Logprobs) -> bytes:
    if not (count := len(message.ranks)):
        return b""
    token_ids, values = (np.reshape(column[:], (count, -1)) for column in (message.token_ids, message.values))
    return logprob_rows(token_ids, values, message.ranks[:]).tobytes()


class LogprobTable:
    """The rows that have arrived of one output, or of its prompt. One thread may add while others read."""

    def __init__(self, top: int) -> None:
        self.type = row_type(top)
        self._data: Any = bytearray()
        self._dicts: list[dict[int, Logprob]] = []

    def __len__(self) -> int:
        return len(self._data) // self.type.itemsize

    def add(self, data: bytes) -> None:
        self._data += data

    def point_at(self, memory: Any) -> None:
        """All the rows are in this buffer, and none will be added."""
        self._data = memory

    def rows(self, start: int, stop: int) -> LogprobRows:
        return np.frombuffer(self._data[start * self.type.itemsize : stop * self.type.itemsize], self.type)

    def dicts(self, start: int, stop: int) -> list[dict[int, Logprob]]:
        """Built when first read: they take about twenty times the memory."""
        known = len(self._dicts)
        rows, fresh = self.rows(known, stop), []
        for ids, values, rank in zip(*(rows[name].tolist() for name in ("token_ids", "values", "rank")), strict=True):
            entry = {ids[place]: Logprob(values[place], place) for place in range(1, len(ids))}
            entry.setdefault(ids[0], Logprob(values[0], rank))
            fresh.append(entry)
        self._dicts[known : known + len(fresh)] = fresh
        return self._dicts[start:stop]
