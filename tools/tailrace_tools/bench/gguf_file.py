"""A GGUF file as the benchmarks see it: its type, and the weights that it rounds a model's to."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailrace_rpc.gguf.location import find_files

if TYPE_CHECKING:
    import torch

# What the `gguf` package raises for a file that is damaged, of another format, or newer than itself.
READ_ERRORS = (ValueError, KeyError, IndexError, OverflowError, NotImplementedError)
# Rounding to 2 bits leaves a relative error of about 0.3. Unrelated weights are off by about 1.4.
_MAX_ROUNDING_ERROR = 0.6


def label_files(paths: tuple[str, ...]) -> dict[str, str]:
    """Names each distinct file by its type, such as "Q4_0". Files of one type also get a number."""
    labels: dict[str, str] = {}
    types: list[str] = []
    for path in dict.fromkeys(str(Path(each).resolve()) for each in paths):
        types.append(kind := _file_type(path))
        labels[path] = kind if types.count(kind) == 1 else f"{kind} #{types.count(kind)}"
    return labels


def _file_type(path: str) -> str:
    import gguf

    from tailrace_rpc.gguf.header import read_header

    try:
        header = read_header(find_files(path))
        if (number := header.metadata.get("general.file_type")) is not None:
            return str(gguf.LlamaFileType(number).name.removeprefix("MOSTLY_").removeprefix("ALL_"))
        return str(max(header.tensors.values(), key=lambda tensor: math.prod(tensor.shape)).type.name)
    except READ_ERRORS:  # A peer may still know the file.
        return "unknown type"


def load_rounded_weights(model: Any, path: str) -> None:
    """Replaces the matrices of a transformers model with the file's, dequantized.

    Raises one of READ_ERRORS unless every matrix in the file is a rounding of one of the model's.
    """
    import gguf
    import torch

    from tailrace_rpc.gguf.header import read_header

    parts = find_files(path)
    header = read_header(parts)
    architectures = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    config = model.config.get_text_config()
    names = gguf.get_tensor_name_map(architectures[header.metadata["general.architecture"]], config.num_hidden_layers)
    modules = {names.get_name(name): module for name, module in model.named_modules()}
    matrices = [tensor for part in parts for tensor in gguf.GGUFReader(part).tensors if len(tensor.shape) > 1]
    if not matrices:
        raise ValueError("it has no weights")
    # The head goes last. If it is tied to the embedding and the file has both, it gets weights of its own.
    for tensor in sorted(matrices, key=lambda tensor: tensor.name == "output.weight"):
        module = modules.get(tensor.name.removesuffix(".weight"))
        if module is None:
            raise ValueError(f"the model has nothing that matches its {tensor.name}")
        stored = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        original = module.weight.data
        errors = {
            layout: float((layout - original).norm() / original.norm())
            for layout in _layouts(stored, config)
            if layout.shape == original.shape
        }
        if not errors or not min(errors.values()) < _MAX_ROUNDING_ERROR:
            raise ValueError(f"its {tensor.name} is not a rounding of the model's")
        rounded = min(errors, key=errors.__getitem__)
        if tensor.name == "output.weight":
            module.weight = torch.nn.Parameter(rounded, requires_grad=False)
        else:
            original.copy_(rounded)


def _layouts(stored: "torch.Tensor", config: Any) -> Iterator["torch.Tensor"]:
    """The matrix as stored, and with each rearrangement that llama.cpp's converter may have made undone."""
    yield stored
    if stored.dim() != 2:
        return
    yield stored.T  # GPT-2's Conv1D.
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_size % 2 == 0 and len(stored) % head_size == 0:  # Llama's queries and keys, interleaved for RoPE.
        yield stored.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).reshape(stored.shape)
