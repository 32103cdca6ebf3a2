"""TensorRT-LLM's helper that turns questions and their images into prompts."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tailrace.inputs._sources import read_source
from tailrace_rpc.auth.keys import StrPath
from tailrace_rpc.images.reading import open_file, to_rgb

_MODALITIES = ("image", "multiple_image", "mixture_text_image")


def default_multimodal_input_loader(
    *,
    tokenizer: Any,
    model_dir: StrPath,
    model_type: str,
    modality: str,
    prompts: Sequence[str],
    media: Sequence[Any] | None = None,
    image_data_format: str = "pt",
    num_frames: int = 8,
    mm_embeddings: Any = None,
    device: str = "cpu",
) -> list[dict[str, Any]]:
    """Returns a prompt for `LLM.generate` for each text, as a user's turn that has its images first.

    Args:
        tokenizer: The model's, such as `llm.tokenizer`. With None, it is loaded from `model_dir`.
        model_dir: The model's name or folder, which has its chat template.
        model_type: Not needed, since the chat template knows the model's placeholders.
        modality: "image", "multiple_image" or "mixture_text_image", which all take any number of images.
        prompts: The texts.
        media: For each text, an image, a list of images, or "" for none. A single text takes all of them.
        image_data_format: "pil" for PIL images, or "pt" for tensors on `device`, with values from 0 to 1.
        num_frames: For video, which is not supported.
        mm_embeddings: Not supported.
    """
    if modality not in _MODALITIES:
        raise ValueError(f"the modality {modality!r} is not supported; it must be one of {', '.join(_MODALITIES)}")
    if mm_embeddings is not None:
        raise ValueError("mm_embeddings is not supported; pass the images as media")
    if image_data_format not in ("pt", "pil"):
        raise ValueError(f"image_data_format must be pt or pil, not {image_data_format!r}")
    groups = [_as_list(entry) for entry in _as_list(media)]
    if len(prompts) == 1:
        groups = [[source for group in groups for source in group]]
    if len(groups) != len(prompts):
        raise ValueError(f"media has {len(groups)} entries for {len(prompts)} prompts")

    from transformers import AutoTokenizer, ProcessorMixin

    if tokenizer is None:
        tokenizer = AutoTokenizer.from_pretrained(model_dir)
    template = ProcessorMixin.get_processor_dict(os.fspath(model_dir))[0].get("chat_template")
    if isinstance(template, dict):
        template = template["default"]
    # `generate` adds these special tokens to a text, and some templates write them too.
    added = tokenizer.bos_token if tokenizer.encode("")[:1] == [tokenizer.bos_token_id] else ""
    loaded = []
    for text, sources in zip(prompts, groups, strict=True):
        turn = {"role": "user", "content": [*({"type": "image"} for _ in sources), {"type": "text", "text": text}]}
        prompt = tokenizer.apply_chat_template(
            [turn], chat_template=template, add_generation_prompt=True, tokenize=False
        )
        images = [_load(source, image_data_format, device) for source in sources]
        loaded.append(
            {"prompt": prompt.removeprefix(added)} | ({"multi_modal_data": {"image": images}} if images else {})
        )
    return loaded


def _as_list(entry: Any) -> list[Any]:
    if entry is None or (isinstance(entry, str) and not entry):
        return []
    return list(entry) if isinstance(entry, list | tuple) else [entry]


def _load(source: Any, image_data_format: str, device: str) -> Any:
    image = read_source(source)
    if isinstance(image, bytes):
        image = to_rgb(open_file(image))
    if image_data_format == "pil":
        return image
    import torch

    return torch.from_numpy(np.array(image)).permute(2, 0, 1).to(device) / 255
