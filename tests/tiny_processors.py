"""The real processor of each family that takes images, with a tiny tokenizer and tiny sizes."""

import io
import json
import string

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tailrace_executor.images.loading import processor_class
from tests.tiny_models import VOCAB

PATCH, MERGE, TILE = 4, 2, 16
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_SIZES = {"patch_size": PATCH, "merge_size": MERGE, "size": {"shortest_edge": 64, "longest_edge": 1024}}
_SQUARE = {"height": TILE, "width": TILE}
# The image processor's name, the vocabulary's last four tokens, and the arguments of the two processors.
FAMILIES = {
    "idefics3": (
        "Idefics3",
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
        {"image_seq_len": (TILE // PATCH // MERGE) ** 2},
        {"size": {"longest_edge": 2 * TILE}, "max_image_size": {"longest_edge": TILE}},
    ),
    "llava": (
        "CLIP",
        ["<image>", "<a>", "<b>", "<c>"],
        {"patch_size": PATCH, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        {"size": {"shortest_edge": TILE}, "crop_size": _SQUARE},
    ),
    "gemma3": (
        "Gemma3",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<c>"],
        {"image_seq_length": (TILE // PATCH) ** 2},
        {"size": _SQUARE},
    ),
    "mistral3": (
        "Pixtral",
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]", "<c>"],
        {"patch_size": PATCH, "spatial_merge_size": MERGE},
        {"size": {"longest_edge": 2 * TILE}, "patch_size": PATCH},
    ),
    "qwen2_5_vl": ("Qwen2VL", _QWEN_TOKENS, {}, _QWEN_SIZES),
    "qwen3_vl": ("Qwen2VL", _QWEN_TOKENS, {}, _QWEN_SIZES),
    "qwen3_5": ("Qwen2VL", _QWEN_TOKENS, {}, _QWEN_SIZES),
}
# Like LLaVA's, it would drop content that is a string.
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] }}:{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}PLACE{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}"
    "{% endfor %};{% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
)


def save_tiny_processor(family, folder):
    """Adds a configuration if the folder has none. The chat template is only in chat_template.json."""
    image_name, tokens, arguments, image_arguments = FAMILIES[family]
    roles = dict(zip(("image_token", "boi_token", "eoi_token"), tokens, strict=False)) if family == "gemma3" else {}
    image_processor = getattr(transformers, f"{image_name}ImageProcessorPil")(**image_arguments)
    config = transformers.AutoConfig.for_model(family)
    processor = processor_class(config)(
        image_processor=image_processor, tokenizer=_tokenizer(tokens, roles), **arguments
    )
    processor.save_pretrained(folder)
    place = "".join(tokens[index] for index in (1, 0, 2)) if tokens is _QWEN_TOKENS else processor.image_token
    processor.chat_template = _TEMPLATE.replace("PLACE", place)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": processor.chat_template}))
    if not (folder / "config.json").exists():
        config.save_pretrained(folder)
    return processor


def _tokenizer(last_tokens, roles):
    letters = string.ascii_lowercase + string.digits + "ĠĊ:;?<>_H"  # Ġ and Ċ are a space and a newline.
    names = ["<unk>", "<s>", *letters]
    names += [f"<unused{number}>" for number in range(len(names), VOCAB - len(last_tokens))] + last_tokens
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(last_tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", unk_token="<unk>", extra_special_tokens=roles
    )


def picture(seed=0, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
