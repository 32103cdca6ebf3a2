"""GGUF, llama.cpp's format: one file with a model's settings, tokenizer and weights."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gguf
import torch

from tailrace_executor.engine.model.files.stored_tensors import StoredTensor
from tailrace_executor.engine.model.formats.format import Format, quantized_tensor
from tailrace_executor.engine.model.formats.gguf import blocks
from tailrace_executor.engine.model.formats.gguf.settings import ROPE_TENSORS, model_config
from tailrace_executor.engine.model.matrices.matrix import Matrix
from tailrace_rpc.gguf.header import TensorEntry, read_header
from tailrace_rpc.gguf.tokenizer import end_token_ids

_VOCABULARY_TENSORS = ("token_embd.weight", "output.weight")
_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


class Gguf(Format):
    name = "gguf"

    def __init__(self, paths: Sequence[str]) -> None:
        """`paths` has the file, or all the parts of a split one."""
        header = read_header(paths)
        self.config = model_config(header)
        self.end_token_ids = end_token_ids(header.metadata)
        self._architecture: str = header.metadata["general.architecture"]
        self._entries = [entry for entry in header.tensors.values() if entry.name not in ROPE_TENSORS]
        for entry in self._entries:
            blocks.check_type(entry)
        matrices = [entry for entry in self._entries if len(entry.shape) == 2]
        if self.is_quantized:
            self.config.dtype = torch.bfloat16  # The file does not say what the model was trained in.
            self.body_bits = _mean_bits([each for each in matrices if each.name not in _VOCABULARY_TENSORS])
            self.vocabulary_bits = _mean_bits([each for each in matrices if each.name in _VOCABULARY_TENSORS])
        else:
            self.config.dtype = blocks.FLOAT_TYPES[header.tensors["token_embd.weight"].type]

    @property
    def is_quantized(self) -> bool:
        return any(entry.type not in blocks.FLOAT_TYPES for entry in self._entries)

    def stored_tensors(self) -> list[StoredTensor]:
        """Under llama.cpp's names."""
        return [quantized_tensor(each.name, each.shape, partial(blocks.read, each)) for each in self._entries]

    def model_tensors(self, stored: list[StoredTensor], model: Any) -> list[StoredTensor]:
        """Undoes what llama.cpp's converter does to each tensor's name and values."""
        renaming = gguf.get_tensor_name_map(_ARCHITECTURES[self._architecture], self.config.num_hidden_layers)
        names = {renaming.get_name(name, try_suffixes=(".weight", ".bias")): name for name in model.state_dict()}
        tensors = []
        for tensor in stored:
            if not (name := names.get(tensor.name)):
                raise ValueError(f"a {self._architecture} model has no place for its tensor {tensor.name}")
            read = tensor.read
            if self._architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
                read = partial(_with_halves_apart, read, self.config.head_dim)
            elif self._architecture.startswith("gemma") and name.endswith("norm.weight"):
                read = partial(_less_one, read)
            tensors.append(tensor._replace(name=name, read=read))
        return tensors


def _mean_bits(entries: list[TensorEntry]) -> float:
    weights = sum(math.prod(entry.shape) for entry in entries)
    return sum(math.prod(entry.shape) * blocks.bits_in_memory(entry.type) for entry in entries) / max(weights, 1)


def _with_halves_apart(read: Callable[[], Matrix], head_size: int) -> Matrix:
    """llama.cpp's RoPE turns neighboring outputs of a head together. transformers' pairs its two halves."""
    matrix = read()
    return matrix[torch.arange(len(matrix)).view(-1, head_size // 2, 2).transpose(1, 2).flatten()]


def _less_one(read: Callable[[], Matrix]) -> Matrix:
    """Gemma's norms multiply by one more than their weight, and the file has that sum."""
    return read().to(torch.float32) - 1
