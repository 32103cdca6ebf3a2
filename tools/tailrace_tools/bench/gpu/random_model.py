"""Writes a checkpoint with random weights. A model's speed does not depend on what it has learned."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM


def write_random_llama(folder: Path, sizes: dict[str, int], dtype: torch.dtype, device: torch.device) -> None:
    write_random_model(folder, AutoConfig.for_model("llama", dtype=dtype, **sizes), device)


def write_random_model(folder: Path, config: Any, device: torch.device, embedding_std: float | None = None) -> None:
    """Each tensor is made on the device and has a file of its own, so the model is never in memory."""
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).state_dict()
    for name, parameter in parameters.items():
        weight = torch.empty(parameter.shape, dtype=config.dtype, device=device)
        # A norm's weights are 1, and a matrix leaves its input's scale as it is.
        std = embedding_std if embedding_std and "embed_tokens" in name else weight.shape[-1] ** -0.5
        weight = weight.fill_(1) if weight.dim() == 1 else weight.normal_(std=std)
        save_file({name: weight.cpu()}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in parameters}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
