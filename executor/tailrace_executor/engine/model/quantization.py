"""What becomes of a quantized checkpoint. No route computes with quantized weights.

transformers can expand two formats to ordinary weights as it loads them. All others are refused.
"""

from typing import Any

import torch
from transformers import FineGrainedFP8Config, Mxfp4Config

from tailrace_executor.engine.model.stored_tensors import StoredTensor

_EXPANDABLE = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}


def quantization_method(model_config: Any) -> str | None:
    """The method that config.json names. Raises ValueError for one that cannot be expanded."""
    configs = (model_config, model_config.get_text_config())
    settings = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)
    if not settings:
        return None
    method = str(settings.get("quant_method") or "a method with no name")
    if method not in _EXPANDABLE:
        raise ValueError(f"its quantization_config says that it is quantized with {method}, which is not supported")
    return method


def load_options(method: str | None) -> dict[str, Any]:
    """Keyword arguments for `from_pretrained`."""
    return {"quantization_config": _EXPANDABLE[method](dequantize=True)} if method else {}


def as_expanded(tensors: list[StoredTensor], method: str | None) -> list[StoredTensor]:
    """The tensors as they are after expansion: a quantized weight and its scales have become one float tensor."""
    by_name = {tensor.name: tensor for tensor in tensors}
    expanded, consumed = [], set()
    for tensor in tensors:
        name = tensor.name
        if method == "fp8" and f"{name}_scale_inv" in by_name:
            # Activations stay in floating point, so their scale is not needed.
            activations = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            consumed |= {name, f"{name}_scale_inv", f"{activations}activation_scale"}
            expanded.append(tensor._replace(dtype=torch.float32))
        elif method == "mxfp4" and name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            if f"{weight}_scales" in by_name:
                consumed |= {name, f"{weight}_scales"}
                expanded.append(tensor._replace(name=weight, dtype=torch.float32))
    return expanded + [tensor for tensor in tensors if tensor.name not in consumed]
