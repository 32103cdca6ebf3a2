"""The engine's part in logits processors: it lends a row to the caller, and takes it back edited.

Rows are copied with numpy, since torch would wake its threads for each.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tailrace_executor.engine.api import EditableLogits, SequenceRequest, StepOutput
from tailrace_executor.engine.devices import upload
from tailrace_executor.engine.sampling.sampler import SamplerState
from tailrace_executor.engine.sampling.step_logits import StepLogits, stack_hidden
from tailrace_executor.engine.scheduling.sequence import Chunk, Sequence

_LARGEST_LOGIT = 1e30  # Stands in for +inf, with which a caller may force a token.


class _Lent(NamedTuple):
    sequence: Sequence
    editable: EditableLogits
    shared: NDArray[np.float32]  # A view of `editable.memory`.
    raw: NDArray[np.float32] | None  # The row as it was, if the request gets logprobs or logits from it.
    hidden: torch.Tensor | None


class LogitsEdits:
    def __init__(self, samplers: Mapping[int, SamplerState], device: torch.device) -> None:
        self._samplers = samplers
        self._device = device
        self._lent: dict[int, _Lent] = {}  # By sequence id.

    @property
    def has_lent(self) -> bool:
        return bool(self._lent)

    @property
    def can_go_on(self) -> bool:
        return any(lent.editable.is_edited for lent in self._lent.values())

    def hold(self, chunks: list[Chunk], logits: StepLogits, output: StepOutput) -> None:
        for chunk in chunks:
            sequence, request = chunk.sequence, chunk.sequence.request
            if (editable := request.editable_logits) and chunk.is_last and not sequence.samples_at_once:
                row, shared = logits.of_chunk(chunk).numpy(force=True)[-1], np.frombuffer(editable.memory, np.float32)
                shared[:], editable.is_edited = row, False
                raw = row.copy() if _reports(request) else None
                self._lent[request.id] = _Lent(sequence, editable, shared, raw, logits.last_hidden(chunk))
                output.to_edit.append(request.id)

    def take_edited(self) -> StepLogits | None:
        """The rows to sample now. Where one is the model's own, its sampler has been given the edited one."""
        if not (edited := [lent for lent in self._lent.values() if lent.editable.is_edited]):
            return None
        rows = np.empty((len(edited), len(edited[0].shared)), np.float32)
        for row, (sequence, _, shared, raw, _) in zip(rows, edited, strict=True):
            np.minimum(shared, _LARGEST_LOGIT, out=row)  # A copy, since the caller can still write to its own.
            if raw is not None:
                self._samplers[sequence.request.id].edited = upload(row.copy(), self._device, np.float32)
                row[:] = raw
            sequence.edited_at = len(sequence.tokens)
            self.forget(sequence.request.id)
        chunks = [Chunk.computed_before(lent.sequence) for lent in edited]
        return StepLogits(
            chunks, upload(rows, self._device, np.float32), stack_hidden([each.hidden for each in edited])
        )

    def forget(self, sequence_id: int) -> None:
        self._lent.pop(sequence_id, None)


def _reports(request: SequenceRequest) -> bool:
    return request.logprobs is not None or request.prompt_logprobs is not None or request.generation_logits is not None
