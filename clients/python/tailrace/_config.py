"""Turns `LLM`'s options into a WorkerConfig. The worker checks their ranges, so every client gets the same checks."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tailrace._params import adapter_path, write_fields
from tailrace._request_parts.arguments import FOR_KV_CACHE, FOR_LORA, explain_unknown_fields
from tailrace._speculation import write_speculative_config
from tailrace_rpc.auth.keys import StrPath
from tailrace_rpc.limits import MAX_BEAM_WIDTH
from tailrace_rpc.v1.control_pb2 import WorkerConfig


@explain_unknown_fields(FOR_KV_CACHE)
@dataclass(kw_only=True, slots=True)
class KvCacheConfig:
    """Options of the paged KV cache, for `LLM(kv_cache_config=...)`.

    Attributes:
        enable_block_reuse: Prefix caching: reuse the blocks of prompts that begin alike.
        max_tokens: The cache's capacity. With None, it follows the model and free memory.
        free_gpu_memory_fraction: On CUDA, the largest share of free device memory to take.
        tokens_per_block: The block size.
        event_buffer_max_size: How many KV events the worker retains. 0 turns them off.
        dtype: The type of keys and values: float32, bfloat16 or float16. "auto" follows the model's precision.
    """

    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = 0.9
    tokens_per_block: int = 32
    event_buffer_max_size: int | None = None
    dtype: Any = "auto"


@explain_unknown_fields(FOR_LORA)
@dataclass(kw_only=True, slots=True)
class LoraConfig:
    """Options for LoRA adapters, for `LLM(lora_config=...)`. None takes the worker's default.

    Attributes:
        lora_dir: The adapters that any client may pick by name: a dict of names and paths, or a list of paths,
            each of which is named after its last part.
        max_lora_rank: The highest rank that an adapter may have.
        max_loras: The most adapters in use at once. Requests for others wait.
        max_cpu_loras: The most adapters kept loaded, including those in use.
    """

    lora_dir: Mapping[str, StrPath] | Sequence[StrPath] = ()
    max_lora_rank: int | None = None
    max_loras: int | None = None
    max_cpu_loras: int | None = None


def check_unsupported(options: Mapping[str, Any]) -> None:
    """`LLM` takes some options only so that ported scripts run. Each must ask for what Tailrace does anyway."""
    if options["backend"] != "pytorch":
        raise ValueError(f"backend={options['backend']!r} is not supported; it can only be 'pytorch'")
    if (grammars := options["guided_decoding_backend"]) not in (None, "llguidance"):
        raise ValueError(f"guided_decoding_backend={grammars!r} is not supported; leave it out, for llguidance")
    if (stages := options["pipeline_parallel_size"]) not in (1, None):
        raise ValueError(
            f"pipeline_parallel_size={stages!r} is not supported; Tailrace has no pipeline parallelism, so it must be 1"
        )
    if (width := options["max_beam_width"]) not in (None, *range(1, MAX_BEAM_WIDTH + 1)):
        raise ValueError(
            f"max_beam_width={width!r} is not supported; any request may have up to {MAX_BEAM_WIDTH} beams"
        )


def worker_config(options: Mapping[str, Any]) -> WorkerConfig:
    """Builds the message from `LLM`'s arguments. Arguments that are not fields of WorkerConfig are ignored."""
    values = {name: options.get(name) for name in WorkerConfig.DESCRIPTOR.fields_by_name}
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in values.items()}
    cache = _as_fields("kv_cache_config", values.pop("kv_cache_config"), KvCacheConfig)
    for fields, name in ((values, "dtype"), (values, "device"), (cache, "dtype")):  # These may be torch's own objects.
        if fields[name]:
            fields[name] = str(fields[name]).removeprefix("torch.")
    if cache["dtype"] == "auto":
        del cache["dtype"]  # An older worker refuses a field that it does not know.
    lora = _as_fields("lora_config", values.pop("lora_config"), LoraConfig)
    speculation = values.pop("speculative_config")
    functions = values.pop("post_processors") or {}
    config = WorkerConfig(post_processors={name: _function_reference(name, each) for name, each in functions.items()})
    write_fields(config, values)
    write_fields(config.kv_cache_config, cache)
    config.lora_config.lora_dir.update(adapters_by_name(lora.pop("lora_dir")))
    write_fields(config.lora_config, lora)
    if speculation is not None:
        write_speculative_config(speculation, config.speculative_config)
    return config


def adapters_by_name(lora_dir: Mapping[str, StrPath] | Sequence[StrPath] | None) -> dict[str, str]:
    if isinstance(lora_dir, Mapping):
        return {name: adapter_path(path) for name, path in lora_dir.items()}
    if isinstance(lora_dir, str | os.PathLike):
        lora_dir = [lora_dir]
    paths = [adapter_path(path) for path in lora_dir or ()]
    named = {os.path.basename(path): path for path in paths}
    if len(named) < len(set(paths)):
        raise ValueError("two paths in lora_dir end alike; give it as a dict of names and paths")
    return named


def _function_reference(name: str, function: str | Callable[..., Any]) -> str:
    """The "module:function" by which the worker imports a custom post-processor. No code is sent to the worker."""
    if isinstance(function, str):
        reference, importable = function, True
    else:
        module, qualname = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
        reference = f"{module}:{qualname}"
        found: Any = sys.modules.get(module or "")
        for part in qualname.split("."):
            found = getattr(found, part, None)
        importable = found == function  # False for a lambda, a closure or a partial.
    if reference.startswith("__main__:") or not importable:
        raise ValueError(
            f"post_processors[{name!r}] is {reference}, which the worker cannot import: define it with `def` at the "
            "top level of a module other than the script that you run, and pass its settings in PostprocParams.args"
        )
    return reference


def _as_fields(name: str, value: Any, kind: Any) -> dict[str, Any]:
    """The fields of the dataclass `kind`, from an instance of it, a dict or None."""
    value = value or {}
    if not isinstance(value, kind | Mapping):
        raise TypeError(f"{name} must be a tailrace.{kind.__name__} or a dict, not {type(value).__name__}")
    return asdict(value if isinstance(value, kind) else kind(**value))
