"""Lists the tensors in a checkpoint's files, from their headers."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from tailrace_executor.engine.model.matrices.matrix import Matrix
from tailrace_rpc.v1.control_pb2 import WorkerConfig

# In the order in which `from_pretrained` looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class StoredTensor(NamedTuple):
    name: str
    dtype: torch.dtype  # float32 if `read` gives a `Quantized`.
    shape: tuple[int, ...]
    read: Callable[[], Matrix]  # The result has memory of its own, and does not map the file.
    # False if it is better left to transformers: a pickle is read whole, and only transformers expands some formats.
    is_readable: bool = True


def find_file(config: WorkerConfig, name: str) -> str | None:
    """The path of one of the model's files, which is downloaded if need be. None if the model has no such file."""
    path: str | None = cached_file(
        config.model, name, revision=config.revision or None, _raise_exceptions_for_missing_entries=False
    )
    return path


def list_tensors(config: WorkerConfig, weight_file: str | None) -> list[StoredTensor]:
    """`weight_file` is the name that config.json gives, if any. With no file to read, the list is empty."""
    return [
        StoredTensor(name, tensor.dtype, tuple(tensor.shape), partial(_read, path, name), path.endswith(".safetensors"))
        for path in _weight_paths(config, weight_file)
        for name, tensor in load_state_dict(path, map_location="meta").items()
    ]


def _read(path: str, name: str) -> Tensor:
    if path.endswith(".safetensors"):
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
    else:
        tensor = load_state_dict(path)[name]
    return tensor.clone()


def _weight_paths(config: WorkerConfig, weight_file: str | None) -> list[str]:
    for name in (weight_file,) if weight_file else _WEIGHT_FILES:
        if not (path := find_file(config, name)):
            continue
        if not name.endswith(".index.json"):
            return [path]
        paths = []
        for shard in sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values())):
            if not (shard_path := find_file(config, shard)):
                raise ValueError(f"{name} lists {shard}, which is missing")
            paths.append(shard_path)
        return paths
    return []
