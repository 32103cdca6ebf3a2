"""The torch engine's part in split prefill and decode: copying a computed prompt out of the cache, and into it.

The bytes that travel are the float32 logits of the prompt's last position, then the cache's contents. With those
logits the generation worker can give logprobs for the first token, and advance a seed, without a forward pass.
"""

import torch
from torch import Tensor

from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span
from tailrace_executor.engine.sampling.step_logits import HeldRow
from tailrace_executor.engine.scheduling.scheduler import Scheduler
from tailrace_executor.engine.scheduling.sequence import Chunk, Sequence


class BlockTransfers:
    def __init__(self, cache: KvCache, scheduler: Scheduler, vocab_size: int) -> None:
        self._cache = cache
        self._scheduler = scheduler
        self._logits_bytes = 4 * vocab_size
        # The logits of each prompt's last position, by sequence id.
        self._logits_to_export: dict[int, Tensor] = {}
        self._imported_logits: dict[int, Tensor] = {}

    @property
    def has_imports(self) -> bool:
        return bool(self._imported_logits)

    def size(self, tokens: int) -> int:
        return self._logits_bytes + self._cache.export_size(tokens)

    def keep_logits(self, sequence_id: int, logits: Tensor) -> None:
        """For a context-only sequence whose prompt has just been computed."""
        self._logits_to_export[sequence_id] = logits.clone()

    def export_blocks(self, sequence_id: int, start: int, data: memoryview) -> None:
        sequence = self._scheduler.kept[sequence_id]
        logits, blocks = self._split(data)
        logits.copy_(self._logits_to_export[sequence_id])
        self._cache.export(self._spans(sequence, start), blocks)

    def import_blocks(self, sequence_id: int, data: memoryview) -> None:
        sequence = self._scheduler.receiving[sequence_id]
        logits, blocks = self._split(data)
        self._cache.restore(self._spans(sequence, sequence.computed), blocks)
        self._imported_logits[sequence_id] = logits.to(self._cache.device, copy=True)

    def take_imports(self) -> dict[Chunk, HeldRow]:
        """Each prompt imported since the last step, as a chunk and the logits that running it would have given."""
        imported, self._imported_logits = self._imported_logits, {}
        return {self._scheduler.finish_receiving(each): HeldRow(logits) for each, logits in imported.items()}

    def forget(self, sequence_id: int) -> None:
        self._logits_to_export.pop(sequence_id, None)
        self._imported_logits.pop(sequence_id, None)

    def _spans(self, sequence: Sequence, start: int) -> list[Span]:
        return [Span(start, sequence.prompt_length, each) for each in self._scheduler.pool.pages(sequence.table.blocks)]

    def _split(self, data: memoryview) -> tuple[Tensor, Tensor]:
        whole = torch.frombuffer(data, dtype=torch.uint8)
        return whole[: self._logits_bytes].view(torch.float32), whole[self._logits_bytes :]
