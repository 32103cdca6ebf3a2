"""Tiny random models that take images, and prompts for them as their processors would make."""

import hashlib

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tailrace_executor.engine import PromptImage
from tests.tiny_models import HYBRIDS, TEXT_SETTINGS, VOCAB, WINDOW, save_randomized

IMAGE, VISION_START, VISION_END, VIDEO = range(VOCAB - 4, VOCAB)  # Token ids.
PATCH, MERGE, TILE = 4, 2, 16  # In pixels, patches and pixels.

_TEXT = TEXT_SETTINGS | {"num_key_value_heads": 2, "head_dim": 8}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": PATCH, "initializer_range": 0.2}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": TILE}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "spatial_merge_size": MERGE}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_QWEN = {"video_token_id": VIDEO, "vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
FAMILIES = {
    "idefics3": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT, "scale_factor": MERGE},
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VIT | {"model_type": "clip_vision_model"},
        "image_seq_length": (TILE // PATCH) ** 2,
    },
    "gemma3": {
        "text_config": _TEXT | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _VIT,
        "mm_tokens_per_image": (TILE // PATCH) ** 2,
        "boi_token_index": VISION_START,
        "eoi_token_index": VISION_END,
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VIT | {"model_type": "pixtral", "image_size": 64, "head_dim": 8},
        "spatial_merge_size": MERGE,
    },
    "qwen2_5_vl": _QWEN
    | {
        "text_config": _TEXT | _AXES,
        "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": _QWEN
    | {
        "text_config": _TEXT | _AXES | {"num_hidden_layers": 3},
        "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN | {"text_config": _TEXT | HYBRIDS["qwen3_5_text"], "vision_config": _QWEN3_TOWER},
}


def save_tiny_vision_model(family, folder, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **FAMILIES[family] | changes)
    config.image_token_id = IMAGE
    model = AutoModelForImageTextToText.from_config(config)
    if family == "gemma3":  # It starts as zeros, which would make every image the same.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return save_randomized(model, folder)


def load_vision_reference(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def _random_image(family, seed):
    """The tokens that stand for an image, and its inputs."""
    normal = np.random.default_rng(seed).standard_normal
    if family == "idefics3":
        tile = [VISION_START] + [IMAGE] * (TILE // PATCH // MERGE) ** 2
        mask = np.ones((1, 3, TILE, TILE), np.int64)
        return tile * 3, {"pixel_values": normal((1, 3, 3, TILE, TILE), np.float32), "pixel_attention_mask": mask}
    if family in ("llava", "gemma3"):
        tokens = [VISION_START] + [IMAGE] * (TILE // PATCH) ** 2 + [VISION_END]
        return tokens, {"pixel_values": normal((1, 3, TILE, TILE), np.float32)}
    rows, columns = 3, 5  # Of tokens.
    if family == "mistral3":
        size = [rows * MERGE * PATCH, columns * MERGE * PATCH]
        inputs = {"pixel_values": normal((1, 3, *size), np.float32), "image_sizes": np.array([size])}
        return ([IMAGE] * columns + [VISION_END]) * rows, inputs
    pixels = normal((rows * columns * MERGE**2, 3 * 2 * PATCH**2), np.float32)
    inputs = {"pixel_values": pixels, "image_grid_thw": np.array([[1, rows * MERGE, columns * MERGE]])}
    return [VISION_START] + [IMAGE] * (rows * columns) + [VISION_END], inputs


def image_prompt(family, *parts):
    """A prompt's tokens and images. Each part is a list of tokens, or the seed of an image."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, int):
            digest = hashlib.sha256(bytes([part])).digest()
            part, inputs = _random_image(family, part)
            positions = [len(prompt) + place for place, token in enumerate(part) if token == IMAGE]
            images.append(PromptImage(digest=digest, positions=positions, inputs=inputs))
        prompt += part
    return prompt, tuple(images)


def reference_inputs(family, prompt, images):
    """What transformers' model takes besides the token ids."""
    if not images:
        return {}
    dimension = 1 if family == "idefics3" else 0
    inputs = {
        name: torch.tensor(np.concatenate([image.inputs[name] for image in images], dimension))
        for name in images[0].inputs
    }
    is_image = (torch.tensor([prompt]) == IMAGE).long()
    if family == "gemma3":
        inputs["token_type_ids"] = is_image
    if family.startswith("qwen"):
        inputs["mm_token_type_ids"] = is_image
    return inputs
