"""A digest by which two ranks, or the two workers of a split request, know that they have the same model."""

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model.experts import state_by_expert
from tailrace_executor.engine.model.matrices.compact import CompactModule
from tailrace_executor.engine.model.matrices.matrix import Matrix, Quantized
from tailrace_executor.engine.model.stock_model import is_linear, weights_of

# Keys of config.json that can differ between two copies of one model, or between two ways to load it.
_INCIDENTAL_SETTINGS = ("_name_or_path", "transformers_version", "dtype")
_PIECE_BYTES = 1 << 22


def fingerprint(module: Any, dtype: torch.dtype) -> str:
    """Covers the settings and every weight, which must be on the CPU. The model's name plays no part.

    Floats are hashed in `dtype`, so it does not matter whether a route keeps them narrower or wider.
    """
    settings = _without_incidentals(module.config.to_dict())
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # hashlib releases the GIL.
        for name, weight in _weights(module):
            is_quantized = isinstance(weight, Quantized)
            for tensor in _tensors_of(weight):
                rows = torch.atleast_1d(tensor.detach())
                hashed = dtype if tensor.is_floating_point() and not is_quantized else tensor.dtype
                pieces = rows.split(max(_PIECE_BYTES // (rows[0].numel() * hashed.itemsize), 1))
                digest.update(f"{name} {list(tensor.shape)}".encode())
                digest.update(b"".join(pool.map(partial(_hash_piece, hashed), pieces)))
    return digest.hexdigest()[:32]


def _without_incidentals(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if name not in _INCIDENTAL_SETTINGS}
    return {name: _without_incidentals(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _weights(model: Any) -> Iterator[tuple[str, Matrix]]:
    """In the order of their names, and one at a time, since some may have to be read from a file."""
    # Unlike `parameters()`, the state also has the buffers that a checkpoint sets, such as a router's bias.
    state = state_by_expert(model)
    weights: dict[str, Any] = {name: each for name, each in state.items() if torch.is_tensor(each) and each.numel()}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, CompactModule):
            weights[f"{name}.weight"] = module
        elif is_linear(module):
            weights[f"{name}.weight"] = weights_of(module).weight
    for name, each in sorted(weights.items()):
        yield name, each.matrix if isinstance(each, CompactModule) else each


def _tensors_of(weight: Matrix) -> Iterator[Tensor]:
    if isinstance(weight, Quantized):
        yield from (each for each in (weight.codes, weight.scales, weight.offsets, weight.order) if each is not None)
    else:
        yield weight


def _hash_piece(dtype: torch.dtype, piece: Tensor) -> bytes:
    return hashlib.sha256(piece.to(dtype).contiguous().flatten().view(torch.uint8).numpy().data).digest()
