"""Adapters made by the `peft` library, and its answers with them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.tiny_models import load_reference


def save_adapter(model, folder, seed=0, scale=0.1, **options):
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    adapted = get_peft_model(load_reference(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:  # It starts at zero, where leaving it out would go unnoticed.
            torch.nn.init.normal_(parameter, std=scale)
    adapted.save_pretrained(folder)
    return str(folder)


def load_adapted(model, folder):
    return PeftModel.from_pretrained(load_reference(model), folder).eval() if folder else load_reference(model)
