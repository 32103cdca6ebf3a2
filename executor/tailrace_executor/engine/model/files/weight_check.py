"""Accounts for every tensor of a checkpoint, and for every parameter of its model.

On its own, transformers casts any dtype to the model's, drops the tensors that it has no place for, and initializes
the parameters that it finds no tensor for. Its report leaves out whatever a model's class lists as harmless.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from tailrace_executor.engine.model.files.stored_tensors import StoredTensor

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Masks, position tables and training state that older code saved, and that today's code computes or does without.
_OLD_BUFFER = re.compile(
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask|_float_tensor|_extra_state"
    r"|(attn|attention)\.bias)$"
)
_MTP_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class WeightCheck:
    """Compares a model on the meta device with its checkpoint. A check that fails raises ValueError."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._state = model.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        # The modules that run for text. A `PreTrainedModel` only holds its parts: it runs no child that its code
        # does not name, such as a vision tower or a value head.
        parts = (model.get_decoder(), model.get_output_embeddings())
        self._running = {each for part in parts for each in part.modules() if not isinstance(each, PreTrainedModel)}
        self.unused: set[str] = set()  # The tensors that are left out, none of which could change a logit.

    def check_stored(self, tensors: Iterable[StoredTensor]) -> None:
        """Before the load: each tensor must have a parameter of its own that can hold its values, or be unused."""
        sources: dict[str, StoredTensor] = {}
        needed = []
        for tensor in tensors:
            name, is_one_of_many = self.name_in_model(tensor.name)
            if name not in self._state:
                if self._is_unused(name) or _is_zero_bias(tensor):
                    self.unused.add(name)
                else:
                    needed.append(tensor.name)
                continue
            if isinstance(self._state[name], torch.nn.Parameter) and self._state[name].is_floating_point():
                _check_dtype(tensor)
            first = sources.setdefault(tensor.name if is_one_of_many else name, tensor)
            if first is not tensor and not torch.equal(*(each.read().to(torch.float64) for each in (first, tensor))):
                raise ValueError(f"it has two different tensors for {name}")
        _refuse_unplaced(needed)
        if sources:
            self._check_optional_parameters(sources)

    def check_loaded(self, report: Mapping[str, Any]) -> None:
        """After the load, with the report of `from_pretrained`."""
        _refuse_missing(report["missing_keys"])
        if mismatched := report["mismatched_keys"]:
            name, stored, wanted = min(mismatched)
            raise ValueError(f"its tensor {name} has the shape {list(stored)}, and config.json implies {list(wanted)}")
        unexpected = set(report["unexpected_keys"]) - self.unused
        _refuse_unplaced([name for name in unexpected if not self._is_unused(name)])
        self.unused |= unexpected

    def name_in_model(self, stored: str) -> tuple[str, bool]:
        """Also says whether transformers merges the tensor with others, as it does the experts of a layer."""
        name, pattern = self._rename(stored)
        return name, pattern is not None

    def place_in_expert(self, stored: str) -> int | None:
        """For a tensor that is only stacked with other experts', its place among those that make up one weight."""
        pattern = self._rename(stored)[1]
        for converter in self._converters:
            if pattern in converter.source_patterns:
                steps = [(type(each), getattr(each, "dim", None)) for each in converter.operations]
                is_stacked = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
                return converter.source_patterns.index(pattern) if is_stacked else None
        return None

    def _rename(self, stored: str) -> tuple[str, str | None]:
        """The name in the model, and the pattern of the converter that matched, if any."""
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, self._state)
        return (stored, None) if name not in self._state and stored in self._state else (name, pattern)

    def _check_optional_parameters(self, sources: Mapping[str, StoredTensor]) -> None:
        """Checks the parameters that the model's class keeps out of the report. Tied ones need one tensor in all."""
        patterns = self._model._keys_to_ignore_on_load_missing or ()
        loaded = {id(self._state[self.name_in_model(tensor.name)[0]]) for tensor in sources.values()}
        parameters = self._model.named_parameters()
        _refuse_missing([name for name, each in parameters if _matches(patterns, name) and id(each) not in loaded])

    def _is_unused(self, name: str) -> bool:
        """Whether a tensor that the model has no place for takes no part in the forward pass for text."""
        owner, child = self._owner(name)
        if owner not in self._running:
            return True
        if isinstance(owner, torch.nn.ModuleList) and self._is_mtp_layer(owner, child):
            return True
        if _OLD_BUFFER.search(name):
            return True
        # A class's patterns are loose: GPT-2's "attn.bias" also matches a linear layer's "c_attn.bias_scale".
        return not hasattr(owner, "weight") and _matches(self._model._keys_to_ignore_on_load_unexpected or (), name)

    def _owner(self, name: str) -> tuple[torch.nn.Module, str]:
        """The innermost module on a tensor's path that the model has, and the next part of the path."""
        *path, last = name.removeprefix("base_model.model.").split(".")  # `peft` saves with this prefix.
        # A checkpoint of the base model alone names its tensors from there.
        module = self._model if path and path[0] in self._model._modules else self._model.base_model
        for part in path:
            if (child := module._modules.get(part)) is None:
                return module, part
            module = child
        return module, last

    def _is_mtp_layer(self, layers: torch.nn.ModuleList, index: str) -> bool:
        """Some checkpoints number their multi-token prediction layers on from the model's own."""
        config = self._model.config.get_text_config()
        count = max(getattr(config, name, None) or 0 for name in _MTP_LAYER_COUNTS)
        is_the_stack = len(layers) == getattr(config, "num_hidden_layers", None)
        return is_the_stack and index.isdecimal() and int(index) < len(layers) + count


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _is_zero_bias(tensor: StoredTensor) -> bool:
    return tensor.name.endswith(".bias") and tensor.dtype in _PLAIN_DTYPES and not tensor.read().to(tensor.dtype).any()


def _check_dtype(tensor: StoredTensor) -> None:
    if tensor.dtype not in _PLAIN_DTYPES:
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise ValueError(f"its tensor {tensor.name} is {dtype}, and weights quantized in this way are not supported")


def _refuse_unplaced(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"the model that config.json describes would run without {len(names)} of the checkpoint's tensors, "
            f"such as {min(names)}; is the checkpoint quantized, or for another configuration?"
        )


def _refuse_missing(names: list[str] | set[str]) -> None:
    if names:
        raise ValueError(f"the checkpoint lacks {len(names)} weights, such as {min(names)}")
