"""MXFP4, in which gpt-oss stores its experts. transformers expands them to floats as it loads them."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import Mxfp4Config

from tailrace_executor.engine.model.formats.format import Format
from tailrace_executor.engine.model.stored_tensors import StoredTensor


class Mxfp4(Format):
    name = "mxfp4"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """No setting changes how the weights are stored."""

    def model_tensors(self, stored: list[StoredTensor], model: Any) -> list[StoredTensor]:
        by_name = {tensor.name: tensor for tensor in stored}
        for blocks in stored:
            weight = blocks.name.removesuffix("_blocks")
            if weight != blocks.name and f"{weight}_scales" in by_name:
                del by_name[f"{weight}_scales"]
                by_name[blocks.name] = blocks._replace(name=weight, dtype=torch.float32, is_readable=False)
        return list(by_name.values())

    def transformers_options(self) -> dict[str, Any]:
        return {"quantization_config": Mxfp4Config(dequantize=True)}
