"""The convolutions and scans of recurrent layers, over the paged cache, in plain torch.

Each block of the cache has a slot for the state after the last token that was written to it. So a sequence's state is
in its last block, and each earlier block keeps the state from which a prefix hit could go on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_executor.engine.devices import upload
from tailrace_executor.engine.model.layers import ScanInput
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import Span

_PIECE_TOKENS = 64  # A scan takes this many tokens at once, with matrices of as many rows and columns.
_DECODES_AT_ONCE = 16  # Each needs a few copies of its state.


class _Piece(NamedTuple):
    """Consecutive tokens of one sequence, within one block."""

    row: int
    length: int
    source: int  # The block that has the state before them, or -1 at the start of the sequence.
    target: int  # Their own block.


class TorchStates:
    """Where one step's sequences have their state. A sequence must have only one span."""

    def __init__(self, cache: KvCache, spans: Sequence[Span]) -> None:
        self.cache = cache
        self.spans = spans
        self._taps: dict[int, _Taps] = {}  # By the length of a convolution's history.

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        saved = self.cache.histories[layer]
        if (length := saved.shape[1]) not in self._taps:
            self._taps[length] = _find_taps(self.spans, length, self.cache.tokens_per_block, x.device)
        taps = self._taps[length]
        histories = _load(saved, taps.sources)
        inputs, weights = torch.cat([histories.flatten(0, 1), x.float()]), weight[:, 0].T.float().contiguous()
        y = inputs[length * len(self.spans) :] * weights[length]
        for tap in range(length):
            y += inputs[taps.earlier[tap]] * weights[tap]
        saved[taps.targets] = inputs[taps.to_save]
        return (y if bias is None else y + bias).to(x.dtype)

    def scan(self, layer: int, inputs: ScanInput) -> Tensor:
        saved, device = self.cache.matrices[layer], inputs.value.device
        repeats = inputs.value.shape[1] // inputs.key.shape[1]
        query, key = (each.repeat_interleave(repeats, 1) for each in (inputs.query, inputs.key))
        parts, output = (query, key, inputs.value, inputs.log_decay, inputs.gain), torch.empty_like(inputs.value)
        for pieces in _group_pieces(self.spans, self.cache.tokens_per_block):
            rows = upload([range(each.row, each.row + each.length) for each in pieces], device)
            state = _load(saved, upload([each.source for each in pieces], device))
            scanned, state = _scan_pieces(state, inputs.subtracts, *(part[rows].transpose(1, 2) for part in parts))
            output[rows] = scanned.transpose(1, 2)
            saved[upload([each.target for each in pieces], device)] = state
        return output


class LayerRecurrence(NamedTuple):
    """The `Recurrence` of one layer in one step."""

    states: TorchStates
    layer: int  # Among the recurrent ones.

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.states.convolve(self.layer, x, weight, bias)

    def scan(self, inputs: ScanInput) -> Tensor:
        return self.states.scan(self.layer, inputs)


class _Taps(NamedTuple):
    """Indexes for a convolution, whose inputs are each span's history, and then the step's rows."""

    sources: Tensor  # [span], the block that has its history, or -1.
    earlier: Tensor  # [tap, row], the inputs before each row, oldest first.
    targets: Tensor  # The blocks that the step writes to.
    to_save: Tensor  # [target, tap], the inputs that make up the new history of each.


def _find_taps(spans: Sequence[Span], length: int, block_size: int, device: torch.device) -> _Taps:
    earlier: list[list[int]] = [[] for _ in range(length)]
    targets, to_save, first_row = [], [], length * len(spans)
    for number, span in enumerate(spans):
        count = span.stop - span.start
        inputs = [*range(number * length, (number + 1) * length), *range(first_row, first_row + count)]
        for tap, row_inputs in enumerate(earlier):
            row_inputs += inputs[tap : tap + count]
        for piece in _cut(span, 0, block_size, block_size):
            targets.append(piece.target)
            to_save.append(inputs[piece.row + piece.length :][:length])
        first_row += count
    sources = [_block_before(span, span.start, block_size) for span in spans]
    return _Taps(*(upload(each, device) for each in (sources, earlier, targets, to_save)))


def _block_before(span: Span, position: int, block_size: int) -> int:
    return span.blocks[(position - 1) // block_size] if position else -1


def _cut(span: Span, row: int, block_size: int, most: int) -> list[_Piece]:
    pieces, start = [], span.start
    while start < span.stop:
        length = min(span.stop - start, block_size - start % block_size, most)
        source, target = _block_before(span, start, block_size), span.blocks[start // block_size]
        pieces.append(_Piece(row + start - span.start, length, source, target))
        start += length
    return pieces


def _group_pieces(spans: Sequence[Span], block_size: int) -> list[list[_Piece]]:
    """A group has pieces of one length that can run together. The groups must run in order."""
    prefills, decodes, row = [], [], 0
    for span in spans:
        pieces = _cut(span, row, block_size, _PIECE_TOKENS)
        if span.stop - span.start == 1:
            decodes += pieces
        else:
            prefills += [[piece] for piece in pieces]
        row += span.stop - span.start
    return prefills + [decodes[first : first + _DECODES_AT_ONCE] for first in range(0, len(decodes), _DECODES_AT_ONCE)]


def _load(saved: Tensor, blocks: Tensor) -> Tensor:
    """Zeros for block -1."""
    return saved[blocks.clamp(min=0)].masked_fill_((blocks < 0).view(-1, *[1] * (saved.dim() - 1)), 0)


def _scan_pieces(
    state: Tensor, subtracts: bool, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, for tensors of [piece, head, token, ...]. See `ScanInput`.

    Each token adds outer(key, update) to the state. With the delta rule an update depends linearly on those before it,
    so all of them are the solution of one triangular system.
    """
    total = log_decay.cumsum(-1)
    since_start = total.exp()[..., None]
    # [i, j] is how much of token j's update is left at token i.
    left = (total[..., :, None] - total[..., None, :]).tril().exp().tril()
    if subtracts:
        updates = gain[..., None] * (value - since_start * (key @ state))
        overlaps = gain[..., None] * left * (key @ key.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False, unitriangular=True)
    else:
        updates = gain[..., None] * value
    output = since_start * (query @ state) + (left * (query @ key.mT)) @ updates
    return output, since_start[..., -1:, :] * state + (key * left[..., -1, :, None]).mT @ updates
