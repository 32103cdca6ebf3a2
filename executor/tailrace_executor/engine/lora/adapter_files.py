"""Reads a PEFT LoRA adapter, and refuses one whose results here would differ from the `peft` library's."""

import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from tailrace_executor.memory import available_memory, format_bytes
from tailrace_rpc.errors import describe
from tailrace_rpc.limits import HUB_NAME

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<layer>.+)\.lora_(?P<side>[AB])\.weight")
_HUB_NAME = re.compile(HUB_NAME)
# Keys of adapter_config.json that we apply, or that matter only in training. Any other key must be false or empty.
_KNOWN_OPTIONS = {
    "peft_type",
    "base_model_name_or_path",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "task_type",
    "auto_mapping",
    "peft_version",
    "revision",
    "inference_mode",
    "lora_dropout",
    "eva_config",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "ensure_weight_tying",
}
# Keys that are allowed with these values only. Other initializations, such as PiSSA and LoftQ, also change the
# base model's weights.
_ALLOWED_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class BaseModel(NamedTuple):
    """The model that an adapter must fit."""

    name: str
    linears: dict[str, tuple[int, int]]  # Outputs and inputs, by module name.
    max_rank: int


class Factors(NamedTuple):
    """One layer's lora_A and lora_B: x @ down.T @ up.T is added to its output. `up` includes the adapter's scale."""

    down: Tensor
    up: Tensor


def file_version(path: str) -> object:
    """A value that changes whenever the files of a local adapter do. None for one on the Hub, or a missing one."""
    try:
        stats = [os.stat(Path(path, name)) for name in (_CONFIG, _WEIGHTS)]
    except (OSError, ValueError):
        return None
    return tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)


def read_adapter(path: str, base: BaseModel) -> tuple[str, dict[str, Factors]]:
    """Returns a digest of the adapter's files, and its factors by module name. Raises ValueError or OSError."""
    config_bytes = _read(path, _CONFIG)
    try:
        config = json.loads(config_bytes)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{_CONFIG} is not JSON: {error}") from None
    _check_options(config, base)
    weight_bytes = _read(path, _WEIGHTS)
    try:
        tensors = safetensors.torch.load(weight_bytes)
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError(f"{_WEIGHTS} is broken: {error}") from None
    sides: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(tensors.items()):
        if not (found := _TENSOR.fullmatch(name)):
            raise ValueError(f"it has the tensor {name}; only lora_A and lora_B of linear layers are supported")
        if sides.setdefault(found["layer"], {}).setdefault(found["side"], tensor) is not tensor:
            raise ValueError(f"it has two tensors for lora_{found['side']} of {found['layer']}")
        if tensor.is_floating_point() and tensor.element_size() < 2:
            raise ValueError(f"its tensor {name} is {tensor.dtype}; quantized adapters are not supported")
    if not sides:
        raise ValueError(f"{_WEIGHTS} has no tensors")
    digest = hashlib.sha256(config_bytes)
    digest.update(weight_bytes)
    factors = {layer: _factors(layer, pair, config, base) for layer, pair in sides.items()}
    _check_targets(config, set(factors), base)
    return digest.hexdigest(), factors


def _read(path: str, name: str) -> bytes:
    file = Path(path, name)
    if not os.path.isdir(path):
        if not _HUB_NAME.fullmatch(path) or os.path.exists(path):
            raise ValueError("there is no such folder on the worker's host")
        try:
            file = Path(huggingface_hub.hf_hub_download(path, name))
        except Exception as error:
            cause = describe(error).splitlines()[0]
            raise ValueError(f"it is no folder, and the Hugging Face Hub did not supply {name} ({cause})") from None
    if not file.is_file():
        pickled = name == _WEIGHTS and Path(path, "adapter_model.bin").exists()
        raise ValueError(f"the folder has no {name}" + (", and adapter_model.bin is a pickle" if pickled else ""))
    # Loading holds several copies at once: the file's bytes, its tensors, and those tensors in float32.
    if (size := file.stat().st_size) > available_memory() // 6:
        raise ValueError(f"{name} has {format_bytes(size)}, too much for the free memory")
    return file.read_bytes()


def _check_options(config: Any, base: BaseModel) -> None:
    if not isinstance(config, dict):
        raise ValueError(f"{_CONFIG} must hold a JSON object")
    if config.get("peft_type") != "LORA":
        raise ValueError(f"peft_type is {config.get('peft_type')!r}; only LORA is supported")
    for name, value in config.items():
        if value and name not in _KNOWN_OPTIONS and value not in _ALLOWED_VALUES.get(name, ()):
            raise ValueError(f"the PEFT option {name}={json.dumps(value):.60} is not supported")
    # Shapes cannot tell two fine-tunes of one model apart, but names can. Only Hub names are compared, since
    # folders get copied and renamed, and only their last parts, since a mirror has another owner.
    names = [str(config.get("base_model_name_or_path") or ""), base.name]
    on_hub = all(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not os.path.exists(name) for name in names)
    if on_hub and len({name.split("/")[-1].lower() for name in names}) > 1:
        raise ValueError(
            f"it was made for the base model {names[0]!r}, not {names[1]!r}; "
            f"to use it all the same, set base_model_name_or_path to null in {_CONFIG}"
        )


def _check_targets(config: dict[str, Any], adapted: set[str], base: BaseModel) -> None:
    """`peft` adapts the layers that the options name, and we adapt those that have tensors, so the two must agree."""
    targets, only = config.get("target_modules"), config.get("layers_to_transform")
    if not targets or targets == "all-linear":
        return

    def is_among(layer: str, names: str | list[str] | None) -> bool:
        if isinstance(names, str):
            return bool(re.fullmatch(names, layer))
        return any(f".{layer}".endswith(f".{name}") for name in names or ())

    def is_in_blocks(layer: str) -> bool:
        if only in (None, []) or isinstance(targets, str) or layer in targets:
            return True
        found = re.search(r"\.([0-9]+)\.", layer)
        return bool(found and int(found[1]) in ([only] if isinstance(only, int) else only))

    try:
        chosen = (each for each in base.linears if is_among(each, targets) and is_in_blocks(each))
        wanted = {each for each in chosen if not is_among(each, config.get("exclude_modules"))}
    except (TypeError, re.error) as error:
        raise ValueError(f"target_modules, exclude_modules or layers_to_transform is not valid: {error}") from None
    if missing := wanted - adapted:
        raise ValueError(f"it targets {min(missing)} and has no weights for it; is it for another base model?")
    if extra := adapted - wanted:
        raise ValueError(f"it has weights for {min(extra)}, which its options do not target")


def _factors(layer: str, pair: dict[str, Tensor], config: dict[str, Any], base: BaseModel) -> Factors:
    if len(pair) < 2:
        raise ValueError(f"{layer} has only lora_{''.join(pair)}")
    if layer not in base.linears:
        raise ValueError(f"{layer} is no linear layer in a block of {base.name!r}; is it for another base model?")
    rank = _setting(config, "r", "rank_pattern", layer)
    alpha = _setting(config, "lora_alpha", "alpha_pattern", layer)
    if not 1 <= rank <= base.max_rank:
        raise ValueError(f"its rank is {rank}; it must be from 1 to max_lora_rank ({base.max_rank})")
    outputs, inputs = base.linears[layer]
    shapes, wanted = [list(pair["A"].shape), list(pair["B"].shape)], [[rank, inputs], [outputs, rank]]
    if shapes != wanted:
        raise ValueError(
            f"{layer} has factors of {shapes}, not {wanted}; is it for another base model than {base.name!r}?"
        )
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    factors = Factors(pair["A"].float(), pair["B"].float() * scale)
    are_floats = all(tensor.is_floating_point() for tensor in pair.values())
    if not (are_floats and all(torch.isfinite(factor).all() for factor in factors)):
        raise ValueError(f"the weights of {layer} are not all finite floating-point numbers")
    return factors


def _setting(config: dict[str, Any], name: str, by_layer: str, layer: str) -> float:
    """The option `name`, unless a pattern in the option `by_layer` overrides it for this layer."""
    try:
        own = (value for key, value in (config.get(by_layer) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", layer))
        value = next(own, config.get(name, 8))  # In `peft`, both r and lora_alpha default to 8.
    except (AttributeError, re.error) as error:
        raise ValueError(f"{by_layer} must map patterns to numbers: {error}") from None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{name} must be a number, not {json.dumps(value):.40}")
    return value
