"""GPTQ, as AutoGPTQ and GPTQModel write it.

`qweight` is [inputs, outputs], packed into int32 along the inputs. `qzeros` is [groups, outputs], packed along the
outputs. `scales` is [groups, outputs], and `g_idx` gives each input's group.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.formats.codes import INTEGER_KINDS, block_size, unpack_words, with_zero_points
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


class Gptq(Format):
    name = "gptq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        self.require("checkpoint_format", "marlin" if settings.get("is_marlin_format") else layout, ("gptq", "gptq_v2"))
        self.require("pack_dtype", settings.get("pack_dtype") or "int32", ("int32",))
        self.require("rotation", settings.get("rotation"), (None,))
        # `dynamic` gives some layers settings of their own. Each layer's shapes tell which it has.
        schemes = [settings, *({**settings, **each} for each in (settings.get("dynamic") or {}).values() if each)]
        for scheme in schemes:
            self.require("bits", scheme.get("bits"), INTEGER_KINDS)
        self.body_bits = min(scheme["bits"] for scheme in schemes) + 0.5
        self.vocabulary_bits = self.body_bits if settings.get("lm_head") else None
        self._groups = {int(scheme.get("group_size", 128)) for scheme in schemes}
        self._zeros_are_one_less = layout == "gptq"

    def model_tensors(self, stored: list[StoredTensor], model: Any) -> list[StoredTensor]:
        transposed = {f"{name}.weight" for name, module in model.base_model.named_modules() if is_transposed(module)}

        def merge(name: str, parts: Parts) -> StoredTensor:
            tensor = self._merge(name, parts)
            if name.removeprefix(f"{model.base_model_prefix}.") in transposed:  # GPT-2's weights are [inputs, outputs].
                return quantized_tensor(name, tensor.shape[::-1], lambda: tensor.read().to(torch.float32).T)
            return tensor

        return merge_parts(stored, ("qweight", "qzeros", "scales"), ("g_idx",), merge)

    def _merge(self, name: str, parts: Parts) -> StoredTensor:
        check_part(parts["qweight"], torch.int32)
        check_part(parts["qzeros"], torch.int32)
        words, outputs = parts["qweight"].shape
        bits = 32 * parts["qzeros"].shape[1] // outputs
        self.require("bits", bits, INTEGER_KINDS)
        return quantized_tensor(name, (outputs, words * 32 // bits), partial(self._read, parts, bits))

    def _read(self, parts: Parts, bits: int) -> Quantized:
        codes = unpack_words(read_part(parts["qweight"]).T, bits)
        scales, zeros = read_part(parts["scales"]), unpack_words(read_part(parts["qzeros"]), bits)
        if self._zeros_are_one_less:  # A zero point of 0 is then stored as the highest code.
            zeros = (zeros + 1) & (2**bits - 1)
        group = block_size(codes.shape[1], len(scales), self._groups)
        group_of_input = read_part(parts["g_idx"]) if "g_idx" in parts else None
        return with_zero_points(bits, codes, scales.T, zeros.T, group, group_of_input)
