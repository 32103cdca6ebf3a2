"""Splits a vision tower's large operations by rows, so that its encoder can pause within them.

A tower that takes an image whole has tens of thousands of rows for a photo. On a CPU, one layer's attention would then
keep the engine from stepping for a minute.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "tailrace_tower"

_PRODUCTS_PER_THREAD = 4_000_000_000  # The multiply-adds of one piece: about a tenth of a second.


def split_operations(modules: Iterable[Any], pause: Callable[[], None]) -> None:
    """`pause` is called between pieces. Attention is split only where its implementation is `ATTENTION`."""
    for module in modules:
        module.pause_between_pieces = pause
        if type(module) in (nn.Linear, nn.Conv3d):  # Qwen's patch embedding is a Conv3d, with a row for each patch.
            module.forward = partial(_multiply, module)


def _multiply(module: Any, x: Tensor) -> Tensor:
    is_linear = isinstance(module, nn.Linear)
    rows = x.reshape(-1, x.shape[-1]) if is_linear else x
    y = _in_pieces(module, lambda part: type(module).forward(module, rows[part]), len(rows), module.weight.numel(), 0)
    return y.view(*x.shape[:-1], -1) if is_linear else y


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Each piece of the queries attends to all the keys. That is right since no tower is causal."""

    def attend(part: slice) -> Tensor:
        mask = None if attention_mask is None else attention_mask[..., part, :]
        result: Tensor = sdpa_attention_forward(module, query[:, :, part], key, value, mask, **options)[0]
        return result

    return _in_pieces(module, attend, query.shape[2], key.numel() + value.numel(), 1), None


def _in_pieces(module: Any, run: Callable[[slice], Tensor], rows: int, products_per_row: int, dimension: int) -> Tensor:
    size = max(_PRODUCTS_PER_THREAD * torch.get_num_threads() // products_per_row, 1)
    if rows <= size:
        return run(slice(None))
    pieces = []
    for first in range(0, rows, size):
        pieces.append(run(slice(first, first + size)))
        module.pause_between_pieces()
    return torch.cat(pieces, dimension)


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
