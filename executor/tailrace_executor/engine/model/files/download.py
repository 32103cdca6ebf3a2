"""Downloads a model's weights ahead of `from_pretrained`, so that the caller can be shown the progress."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import huggingface_hub
from tqdm.auto import tqdm

from tailrace_executor.memory import format_bytes
from tailrace_rpc.v1.control_pb2 import WorkerConfig


def progress_bar(report: Callable[[str], None]) -> type[Any]:
    """A tqdm class that calls `report` and draws nothing."""

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            # tqdm displays a finished bar once more when it is garbage-collected, which would hide a later stage.
            if self.unit == "B" and self.total and 0 < self.n < self.total:
                report(f"downloading weights, {format_bytes(self.n)} of {format_bytes(self.total)}")
            return True

    return Progress


def download_weights(config: WorkerConfig, report: Callable[[str], None]) -> None:
    """Never raises: `from_pretrained` fetches whatever is still missing, and reports the errors."""
    revision = config.revision or None
    for name in ("model.safetensors", "model.safetensors.index.json"):
        if isinstance(huggingface_hub.try_to_load_from_cache(config.model, name, revision=revision), str):
            return
    report("downloading weights")
    with contextlib.suppress(Exception):
        huggingface_hub.snapshot_download(
            config.model, revision=revision, allow_patterns="model*.safetensors", tqdm_class=progress_bar(report)
        )
