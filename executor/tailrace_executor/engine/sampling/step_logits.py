"""Where a step's logits are: in the tensor that the route returns, or straight in the memory that a caller reads."""

from itertools import accumulate

import torch
from torch import Tensor

from tailrace_executor.engine.api import LogitsRows
from tailrace_executor.engine.scheduling.sequence import Chunk


class StepLogits:
    """The rows that the chunks want, one chunk's after another's."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.computed = torch.empty(0)  # Set it to the route's result.
        self._chunks = chunks
        self._starts = [0, *accumulate(chunk.logit_count for chunk in chunks)]
        self._shared: dict[int, Tensor] = {}  # By the chunk's index.
        self._served: set[LogitsRows] = set()

    def reserve_outputs(self) -> list[tuple[int, Tensor]]:
        """For `StepInput.logit_outputs`: the shared memory of each chunk whose logits are all wanted in float32."""
        for index, chunk in enumerate(self._chunks):
            request = chunk.sequence.request
            destination = None if chunk.sequence.generated else request.context_logits
            if destination is None and chunk.samples and chunk.logit_count == 1:
                destination = request.generation_logits
            if chunk.logit_count and destination is not None and destination.dtype == "float32":
                self._shared[index] = _next_rows(destination, chunk.logit_count)
                self._served.add(destination)
        return [(self._starts[index], rows) for index, rows in self._shared.items()]

    def of_chunk(self, index: int) -> Tensor:
        if index in self._shared:
            return self._shared[index]
        return self.computed[self._starts[index] : self._starts[index + 1]]

    def last_rows(self) -> Tensor:
        """One row for each chunk that samples."""
        sampling = [index for index, chunk in enumerate(self._chunks) if chunk.samples]
        if len(sampling) == len(self.computed) and not self._shared:
            return self.computed
        rows = [self.of_chunk(index)[-1:] for index in sampling]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def deliver(self, destination: LogitsRows | None, rows: Tensor) -> None:
        """Copies rows to a caller that wants them, unless the route has written them there."""
        if destination is not None and destination not in self._served:
            _next_rows(destination, len(rows)).copy_(rows)


def _next_rows(destination: LogitsRows, count: int) -> Tensor:
    return torch.frombuffer(destination.next_rows(count), dtype=getattr(torch, destination.dtype)).view(count, -1)
