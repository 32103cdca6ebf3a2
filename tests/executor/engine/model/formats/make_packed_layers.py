"""Writes packed_layers.safetensors: one layer in each scheme of GPTQ and AWQ, packed and expanded by their libraries.

Those libraries are too heavy for the test suite, and do not import whole with today's transformers. To run this:

    uv pip install --no-deps --target LIBRARIES auto-gptq==0.7.1 autoawq==0.2.7.post3
    python make_packed_layers.py LIBRARIES
"""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file

SIZE = 64
GPTQ = {  # Bits, group size, symmetry and act-order.
    "gptq-4": (4, 32, True, False),
    "gptq-4-asymmetric-act-order": (4, 16, False, True),
    "gptq-4-short-last-group": (4, 48, False, True),
    "gptq-8-asymmetric-by-row": (8, -1, False, False),
}


def import_alone(folder, name):
    """Imports a module without running its packages' `__init__.py`."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(".".join(parts[:depth])))
        package.__path__ = [str(Path(folder, *parts[:depth]))]
    return import_module(name)


def round_layer(bits, group_of_input, symmetric):
    """A random layer on a grid of codes, with its scales and zero points as [outputs, groups]."""
    shape, middle = (SIZE, int(group_of_input.max()) + 1), 2 ** (bits - 1)
    scales = ((0.2 + 0.1 * torch.rand(shape)) / middle).half().float()
    zeros = torch.full(shape, middle) + (0 if symmetric else torch.randint(-3, 4, shape))
    linear = torch.nn.Linear(SIZE, SIZE, bias=False)
    linear.weight.data = (torch.randint(2**bits, (SIZE, SIZE)) - zeros[:, group_of_input]) * scales[:, group_of_input]
    return linear, scales, zeros.float()


def main(folder):
    torch.manual_seed(0)
    tensors = {}
    gptq = import_alone(folder, "auto_gptq.nn_modules.qlinear.qlinear_cuda")
    for name, (bits, group, symmetric, act_order) in GPTQ.items():
        layer = gptq.QuantLinear(bits, group, SIZE, SIZE, bias=False)
        groups = layer.g_idx[torch.randperm(SIZE)] if act_order else layer.g_idx
        layer.pack(*round_layer(bits, groups, symmetric), groups)
        parts = layer.state_dict() | {"scales": layer.scales.half(), "expected": layer(torch.eye(SIZE)).T.half()}
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}

    awq = import_alone(folder, "awq.modules.linear.gemm")
    linear, scales, zeros = round_layer(4, torch.arange(SIZE) // 32, symmetric=False)
    layer = awq.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    parts = layer.state_dict() | {"expected": awq.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32).T}
    tensors |= {f"awq.{part}": tensor for part, tensor in parts.items()}
    path = Path(__file__).with_name("packed_layers.safetensors")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


if __name__ == "__main__":
    main(sys.argv[1])
