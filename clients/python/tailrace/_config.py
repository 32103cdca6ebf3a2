"""The worker's options, and their message. Ranges are the worker's to check, for every language alike."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tailrace._params import adapter_path, write_fields
from tailrace_rpc.auth.keys import StrPath
from tailrace_rpc.v1.control_pb2 import WorkerConfig


@dataclass(kw_only=True, slots=True)
class KvCacheConfig:
    """The paged KV cache. With `max_tokens=None` its size follows the model and free memory."""

    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = 0.9
    tokens_per_block: int = 32
    event_buffer_max_size: int | None = None


@dataclass(kw_only=True, slots=True)
class LoraConfig:
    """`lora_dir` has the adapters that any client may pick. In a list, each is named after its path's last part."""

    lora_dir: Mapping[str, StrPath] | Sequence[StrPath] = ()
    max_lora_rank: int | None = None
    max_loras: int | None = None
    max_cpu_loras: int | None = None


def worker_config(options: Mapping[str, Any]) -> WorkerConfig:
    """The message for those of `LLM`'s arguments that the worker takes."""
    values = {name: options.get(name) for name in WorkerConfig.DESCRIPTOR.fields_by_name}
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in values.items()}
    for name in ("dtype", "device"):  # These may be torch's own objects.
        values[name] = values[name] and str(values[name]).removeprefix("torch.")
    cache = _as_fields("kv_cache_config", values.pop("kv_cache_config"), KvCacheConfig)
    lora = _as_fields("lora_config", values.pop("lora_config"), LoraConfig)
    functions = values.pop("post_processors") or {}
    config = WorkerConfig(post_processors={name: _function_reference(name, each) for name, each in functions.items()})
    write_fields(config, values)
    write_fields(config.kv_cache_config, cache)
    config.lora_config.lora_dir.update(adapters_by_name(lora.pop("lora_dir")))
    write_fields(config.lora_config, lora)
    return config


def adapters_by_name(lora_dir: Mapping[str, StrPath] | Sequence[StrPath] | None) -> dict[str, str]:
    if isinstance(lora_dir, Mapping):
        return {name: adapter_path(path) for name, path in lora_dir.items()}
    paths = list(map(adapter_path, [lora_dir] if isinstance(lora_dir, str | os.PathLike) else lora_dir or ()))
    named = {os.path.basename(path): path for path in paths}
    if len(named) < len(set(paths)):
        raise ValueError("two paths in lora_dir end alike; give it as a dict of names and paths")
    return named


def _function_reference(name: str, function: str | Callable[..., Any]) -> str:
    """The "module:function" by which the worker imports a post-processor. No code is sent to it."""
    module, path = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    reference = function if isinstance(function, str) else f"{module}:{path}"
    found: Any = functools.reduce(
        lambda parent, part: getattr(parent, part, None), path.split("."), sys.modules.get(module or "")
    )
    if reference.startswith("__main__:") or not (isinstance(function, str) or found == function):
        raise ValueError(
            f"post_processors[{name!r}] is {reference}, which the worker cannot import: define it with `def` at the "
            "top level of a module other than the script that you run, and pass its settings in PostprocParams.args"
        )
    return reference


def _as_fields(name: str, value: Any, kind: Any) -> dict[str, Any]:
    if not isinstance(value := value or {}, kind | Mapping):
        raise TypeError(f"{name} must be a tailrace.{kind.__name__} or a dict, not {type(value).__name__}")
    return asdict(value if isinstance(value, kind) else kind(**value))
