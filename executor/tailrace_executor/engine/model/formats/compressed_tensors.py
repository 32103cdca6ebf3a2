"""compressed-tensors, as LLM Compressor writes it.

A layer has `weight_scale`, and either `weight` in int8 or e4m3, or `weight_packed` in int32 with its `weight_shape`.
Every scheme in the settings is checked first. Each layer's own tensors then tell which of them it has.
"""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.formats.codes import (
    INTEGER_KINDS,
    block_size,
    for_each_row,
    unpack_words,
    with_zero_points,
)
from tailrace_executor.engine.model.formats.format import (
    Format,
    Parts,
    check_part,
    merge_parts,
    quantized_tensor,
    read_part,
)
from tailrace_executor.engine.model.formats.fp8 import float8_tensor
from tailrace_executor.engine.model.matrices.matrix import Quantized

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_OPTIONAL_PARTS = ("weight_zero_point", "weight_g_idx")
# The kernels round activations by group as they run, and the KV cache holds floats, so these are not needed.
_ACTIVATION_PART = re.compile(r"\.(input|output|q|k|v)_(scale|zero_point)$")


class CompressedTensors(Format):
    name = "compressed-tensors"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        self.require("sparsity_config.format", sparsity, ("dense",))
        for setting in ("transform_config", "moe_sparsity_config"):
            if settings.get(setting):
                raise ValueError(f"it is quantized with {self.name} and a {setting}, which is not supported")
        groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        for group in groups:
            self.require("format", group.get("format") or settings.get("format"), _LAYOUTS)
            self._check_scheme(group["weights"])
        schemes = [group["weights"] for group in groups]
        blocks = [scheme.get("block_structure") or (1, scheme.get("group_size") or -1) for scheme in schemes]
        self._rows, self._columns = {int(rows) for rows, _ in blocks}, {int(columns) for _, columns in blocks}
        self._bits = {scheme.get("num_bits", 8) for scheme in schemes}
        if schemes:
            self.body_bits = min(self._bits) + 0.5
            targets = " ".join(target for group in groups for target in group.get("targets", ()))
            self.vocabulary_bits = self.body_bits if re.search("[Ee]mbed|lm_head", targets) else None

    def _check_scheme(self, scheme: Mapping[str, Any]) -> None:
        self.require("type", kind := scheme.get("type", "int"), ("int", "float"))
        self.require("num_bits", scheme.get("num_bits", 8), INTEGER_KINDS if kind == "int" else (8,))
        self.require("strategy", scheme.get("strategy") or "tensor", ("tensor", "channel", "group", "block"))
        self.require("sub_block_structure", scheme.get("sub_block_structure"), (None,))
        if kind == "float":
            self.require("symmetric", scheme.get("symmetric", True), (True,))

    def model_tensors(self, stored: list[StoredTensor], model: Any) -> list[StoredTensor]:
        stored = [tensor for tensor in stored if not _ACTIVATION_PART.search(tensor.name)]
        stored = merge_parts(stored, ("weight", "weight_scale"), _OPTIONAL_PARTS, self._merge_plain)
        return merge_parts(
            stored, ("weight_packed", "weight_shape", "weight_scale"), _OPTIONAL_PARTS, self._merge_packed
        )

    def _merge_plain(self, name: str, parts: Parts) -> StoredTensor:
        weight = parts["weight"]
        if not weight.dtype.is_floating_point:
            check_part(weight, torch.int8)
            return quantized_tensor(name, weight.shape, partial(self._read_plain, parts))
        if _group_of_input(parts) is not None:
            raise ValueError(f"its tensor {name} is in FP8 with act-order, which is not supported")
        return float8_tensor(weight, parts["weight_scale"], self._rows, self._columns)

    def _merge_packed(self, name: str, parts: Parts) -> StoredTensor:
        check_part(packed := parts["weight_packed"], torch.int32)
        shape = tuple(read_part(parts["weight_shape"]).flatten().tolist())
        for bits in self._bits:
            if len(shape) == 2 and packed.shape == (shape[0], math.ceil(shape[1] * bits / 32)):
                return quantized_tensor(name, shape, partial(self._read_packed, parts, bits, shape[1]))
        raise ValueError(f"its tensor {packed.name} of {list(packed.shape)} does not hold weights of {list(shape)}")

    def _read_plain(self, parts: Parts) -> Quantized:
        values = read_part(parts["weight"])
        bits = 4 if 4 in self._bits and values.min() >= -8 and values.max() <= 7 else 8
        return self._scaled(parts, bits, values.view(torch.uint8).add_(2 ** (bits - 1)))

    def _read_packed(self, parts: Parts, bits: int, inputs: int) -> Quantized:
        return self._scaled(parts, bits, unpack_words(read_part(parts["weight_packed"]), bits)[:, :inputs])

    def _scaled(self, parts: Parts, bits: int, codes: Tensor) -> Quantized:
        outputs, inputs = codes.shape
        scales = for_each_row(read_part(parts["weight_scale"]), outputs, self._rows)
        zeros = None
        if "weight_zero_point" in parts:
            zeros = read_part(parts["weight_zero_point"])
            if zeros.dtype == torch.int32:  # Packed along the outputs, and unsigned like the codes.
                zeros = unpack_words(zeros.T, bits).T[:outputs]
            else:
                zeros = for_each_row(zeros.float() + 2 ** (bits - 1), outputs, self._rows)
        group = block_size(inputs, scales.shape[1], self._columns)
        return with_zero_points(bits, codes, scales, zeros, group, _group_of_input(parts))


def _group_of_input(parts: Parts) -> Tensor | None:
    """A layer that was never reordered may store -1 for every input."""
    groups = read_part(parts["weight_g_idx"]) if "weight_g_idx" in parts else None
    return None if groups is None or (groups == -1).all() else groups
