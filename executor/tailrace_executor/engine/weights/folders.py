"""Reads the tensors of a weight update from a folder that a trainer has saved."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tailrace_executor.memory import available_memory, format_bytes
from tailrace_rpc.errors import RequestError

_SINGLE_FILE = "model.safetensors"
_SHARD = re.compile(r"model-(\d{1,6})-of-(\d{1,6})\.safetensors")


def read_folder(folder: str, progress: Callable[[], None]) -> list[tuple[str, Tensor]]:
    """Copies of the tensors, so that a trainer which overwrites the files cannot change them once they are checked."""
    named = []
    for path in _weight_files(Path(folder)):
        try:
            if (size := path.stat().st_size) > available_memory():
                raise RequestError(f"the worker has too little memory to read {path} ({format_bytes(size)})")
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    named.append((name, file.get_tensor(name).clone()))
                    progress()
        except (OSError, SafetensorError) as error:
            raise RequestError(f"cannot read {path}: {error}") from None
    return named


def _weight_files(folder: Path) -> list[Path]:
    """Those that `save_pretrained` wrote, or else all. Its index is no guide, since it comes last and can be stale."""
    paths = sorted(folder.glob("*.safetensors")) if os.path.isdir(folder) else []
    if not paths:
        advice = "; pass the folder that holds it" if os.path.isfile(folder) else ""
        raise RequestError(f"{str(folder)!r} is not a folder with .safetensors files on the worker's host{advice}")
    single = [path for path in paths if path.name == _SINGLE_FILE]
    shards = {path: match for path in paths if (match := _SHARD.fullmatch(path.name))}
    if not shards:
        return single or paths
    first_of_set = {int(match[2]): path for path, match in reversed(shards.items())}
    if len(saves := [*single, *first_of_set.values()]) > 1:
        raise RequestError(f"{folder} has files of two checkpoints, {saves[0].name} and {saves[1].name}; remove one")
    (count,) = first_of_set
    if missing := set(range(1, count + 1)) - {int(match[1]) for match in shards.values()}:
        raise RequestError(f"{folder} lacks shard {min(missing)} of {count}; the checkpoint is not fully written")
    return list(shards)
