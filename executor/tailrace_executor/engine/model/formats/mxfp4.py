"""MXFP4, in which gpt-oss stores its experts: floats of 4 bits, with a power of two as the scale of every 32.

int4 cannot hold its values, which are not evenly spaced. float8 holds each exactly.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import Mxfp4Config

from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.formats.format import Format, quantized_tensor, read_part
from tailrace_executor.engine.model.matrices.matrix import GROUP, Quantized, from_codes, row_pieces

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FLOAT8_CODES = torch.cat([_MAGNITUDES, -_MAGNITUDES]).to(torch.float8_e4m3fn).view(torch.uint8)
# For each byte, the float8 codes of its low half and of its high half.
_CODES_OF_BYTE = torch.stack([_FLOAT8_CODES.repeat(16), _FLOAT8_CODES.repeat_interleave(16)], 1).view(torch.int16)[:, 0]


class Mxfp4(Format):
    name = "mxfp4"
    body_bits = 9.0

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """No setting changes how the weights are stored."""

    def model_tensors(self, stored: list[StoredTensor], model: Any) -> list[StoredTensor]:
        by_name = {tensor.name: tensor for tensor in stored}
        for blocks in stored:
            weight = blocks.name.removesuffix("_blocks")
            if weight != blocks.name and (scales := by_name.pop(f"{weight}_scales", None)):
                by_name[blocks.name] = _merge(weight, blocks, scales)
        return list(by_name.values())

    def transformers_options(self) -> dict[str, Any]:
        return {"quantization_config": Mxfp4Config(dequantize=True)}


def _merge(name: str, blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    are_bytes = blocks.dtype == scales.dtype == torch.uint8
    if not are_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, GROUP // 2):
        raise ValueError(f"its tensors {blocks.name} and {scales.name} are not the codes and scales of mxfp4 experts")
    experts, outputs, groups = scales.shape
    tensor = quantized_tensor(name, (experts, groups * GROUP, outputs), partial(_read, blocks, scales))
    return tensor._replace(is_readable=blocks.is_readable)


def _read(blocks: StoredTensor, scales: StoredTensor) -> Quantized:
    """One expert's rows after another's."""
    packed, exponents = read_part(blocks).flatten(2).flatten(0, 1), read_part(scales).flatten(0, 1)
    codes = torch.empty(packed.shape, dtype=torch.int16)
    for rows in row_pieces(packed):
        codes[rows] = _CODES_OF_BYTE[packed[rows].int()]
    return from_codes("float8", codes.view(torch.uint8), torch.exp2(exponents.float() - 127), group=GROUP)
