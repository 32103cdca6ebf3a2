"""FP8: e4m3 weights, with a scale for the tensor, for each output, or for each block.

The scales are named `weight_scale` or `weight_scale_inv`. Both multiply the weights.
"""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from transformers import FineGrainedFP8Config

from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.formats.codes import block_size, for_each_row, grid_shape
from tailrace_executor.engine.model.formats.format import Format, check_part, quantized_tensor, read_part
from tailrace_executor.engine.model.matrices.matrix import Quantized, from_codes

# Activations and the KV cache are not kept in FP8, so their scales are not needed.
_ACTIVATION_SCALE = re.compile(r"([._]activation|\.(input|output|q|k|v|kv|prob))_scale$")


class Fp8(Format):
    name = "fp8"
    body_bits = 9.0

    def __init__(self, settings: Mapping[str, Any]) -> None:
        rows, columns = settings.get("weight_block_size") or (128, 128)
        self._rows, self._columns = [int(rows)], [int(columns)]

    def model_tensors(self, stored: list[StoredTensor], model: Any) -> list[StoredTensor]:
        by_name = {tensor.name: tensor for tensor in stored if not _ACTIVATION_SCALE.search(tensor.name)}
        for weight in stored:
            if scales := by_name.pop(f"{weight.name}_scale_inv", None):
                if self._fits(weight, scales):
                    by_name[weight.name] = self._merge(weight, scales)
                else:
                    by_name[weight.name] = weight._replace(dtype=torch.float32, is_readable=False)
            elif weight.dtype.itemsize == 1 and (scales := by_name.pop(f"{weight.name}_scale", None)):
                by_name[weight.name] = self._merge(weight, scales)
        return list(by_name.values())

    def transformers_options(self) -> dict[str, Any]:
        return {"quantization_config": FineGrainedFP8Config(dequantize=True)}

    def _merge(self, weight: StoredTensor, scales: StoredTensor) -> StoredTensor:
        return float8_tensor(weight, scales, self._rows, self._columns)

    def _fits(self, weight: StoredTensor, scales: StoredTensor) -> bool:
        """Whether `Quantized` can hold it. transformers also expands stacked experts, FP4 and exponents as scales."""
        if weight.dtype != torch.float8_e4m3fn or len(weight.shape) != 2 or not scales.dtype.is_floating_point:
            return False
        blocks = grid_shape(scales.shape)[-1]
        return blocks == 1 or block_size(weight.shape[1], blocks, self._columns) % 16 == 0


def float8_tensor(
    weight: StoredTensor, scales: StoredTensor, rows: Collection[int], columns: Collection[int]
) -> StoredTensor:
    """`rows` and `columns` are the sizes of blocks that the settings state."""
    check_part(weight, torch.float8_e4m3fn)
    if not scales.dtype.is_floating_point:
        raise ValueError(f"its tensor {scales.name} holds integers, and such scales are not supported")
    return quantized_tensor(weight.name, weight.shape, partial(_read, weight, scales, rows, columns))


def _read(weight: StoredTensor, scales: StoredTensor, rows: Collection[int], columns: Collection[int]) -> Quantized:
    outputs, inputs = weight.shape
    grid = for_each_row(read_part(scales).float(), outputs, rows)
    group = block_size(inputs, grid.shape[1], columns)
    return from_codes("float8", read_part(weight).view(torch.uint8), grid, group=group)
