"""Prompts with images. The public name is the one that scripts import from `tensorrt_llm.inputs`."""

from tailrace.inputs._loader import default_multimodal_input_loader

__all__ = ["default_multimodal_input_loader"]
