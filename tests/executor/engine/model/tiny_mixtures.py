"""Tiny random mixtures of experts."""

import torch

from tailrace_executor.engine.model.matrices.rounding import quantize
from tests.tiny_models import PRECISIONS, editing_weights, load_rounded, save_tiny_model

_COMMON = {"num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": 2}
FUSED = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 40, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 6},
    "gpt_oss": {"num_local_experts": 6, "swiglu_limit": 1.5},
}
STOCK = {
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 24},
    "granitemoe": {"num_local_experts": 6},  # Its checkpoint stacks the experts.
    "phimoe": {"num_local_experts": 6},
}


def save_mixture(family, folder, **changes):
    folder = save_tiny_model(family, folder, **_COMMON | (FUSED | STOCK).get(family, {}) | changes)
    with editing_weights(folder) as weights:  # The biases of experts start at 0.
        weights |= {name: 0.2 * torch.randn_like(each) for name, each in weights.items() if name.endswith("proj_bias")}
    return folder


def load_rounded_mixture(folder, precision):
    """`load_rounded`, with any experts quantized too."""
    model = load_rounded(folder, precision)
    for module in model.modules():
        if "quantization" in PRECISIONS[precision] and hasattr(module, "gate_up_proj") and hasattr(module, "has_gate"):
            for stack in (module.gate_up_proj.data, module.down_proj.data):
                for weight in stack.mT if module.is_transposed else stack:
                    weight.copy_(quantize(weight, precision).to(torch.float32))
    return model
