"""A digest by which two ranks, or the two workers of a split request, know that they have the same model."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

# Keys of config.json that can differ between two copies of one model.
_INCIDENTAL_SETTINGS = ("_name_or_path", "transformers_version")
_PIECE_BYTES = 1 << 24


def fingerprint(module: Any) -> str:
    """Covers the settings and every byte of the weights, which must be on the CPU. The model's name plays no part."""
    settings = {name: value for name, value in module.config.to_dict().items() if name not in _INCIDENTAL_SETTINGS}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    seen: set[int] = set()
    pieces: list[Tensor] = []
    # Unlike `parameters()`, the state also has the buffers that a checkpoint sets, such as a router's bias.
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor.numel() and id(tensor) not in seen:  # Tied weights count once.
            seen.add(id(tensor))
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            rows = torch.atleast_1d(tensor.detach())
            pieces += rows.split(max(_PIECE_BYTES // rows[0].nbytes, 1))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # hashlib releases the GIL.
        digest.update(b"".join(pool.map(_hash_piece, pieces)))
    return digest.hexdigest()[:32]


def _hash_piece(piece: Tensor) -> bytes:
    return hashlib.sha256(piece.contiguous().flatten().view(torch.uint8).numpy().data).digest()
