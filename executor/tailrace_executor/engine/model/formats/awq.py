"""AWQ in its GEMM layout, as AutoAWQ writes it.

`qweight` is [inputs, outputs] and `qzeros` is [groups, outputs], both packed into int32 along the outputs. `scales` is
[groups, outputs]. AWQ's scaling of the activations is already folded into the weights and norms.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.formats.codes import block_size, unpack_words, with_zero_points
from tailrace_executor.engine.model.formats.format import (
    Format,
    Parts,
    check_part,
    merge_parts,
    quantized_tensor,
    read_part,
)
from tailrace_executor.engine.model.matrices.matrix import Quantized
from tailrace_executor.engine.model.stock_model import is_transposed


class Awq(Format):
    name = "awq"
    body_bits = 5.0

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.require("bits", settings.get("bits", 4), (4,))
        self.require("version", str(settings.get("version") or settings.get("format") or "gemm").lower(), ("gemm",))
        self.require("zero_point", settings.get("zero_point", True), (True,))
        if settings.get("backend") == "llm-awq":  # It has a layout of its own, whatever `version` says.
            self.require("backend", "llm-awq", ("autoawq",))
        self._group = int(settings.get("group_size", 128))

    def model_tensors(self, stored: list[StoredTensor], model: Any) -> list[StoredTensor]:
        if any(map(is_transposed, model.modules())):
            raise ValueError("awq is not supported for a model with Conv1D layers")
        return merge_parts(stored, ("qweight", "qzeros", "scales"), (), self._merge)

    def _merge(self, name: str, parts: Parts) -> StoredTensor:
        check_part(parts["qweight"], torch.int32)
        check_part(parts["qzeros"], torch.int32)
        inputs, words = parts["qweight"].shape
        return quantized_tensor(name, (words * 8, inputs), partial(self._read, parts))

    def _read(self, parts: Parts) -> Quantized:
        codes, zeros = (_by_output(read_part(parts[name])) for name in ("qweight", "qzeros"))
        scales = read_part(parts["scales"])
        return with_zero_points(4, codes, scales.T, zeros, block_size(codes.shape[1], len(scales), [self._group]))


def _by_output(words: Tensor) -> Tensor:
    """Unpacks and transposes. A word holds the four even outputs of its eight, then the four odd ones."""
    return unpack_words(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)
