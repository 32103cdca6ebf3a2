"""Writes a model as a GGUF file, in the way that llama.cpp's converter does."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from transformers import AutoTokenizer

from tests.helpers import SMOL
from tests.tiny_models import VOCAB, load_reference

# Where a K-quant's block has its float16 units, and a size for them that gives weights of about 0.1.
_UNITS = {
    Type.Q2_K: {80: 6e-3, 82: 9e-3},
    Type.Q3_K: {108: 2e-3},
    Type.Q4_K: {0: 3e-4, 2: 2e-3},
    Type.Q5_K: {0: 2e-4, 2: 3e-3},
    Type.Q6_K: {208: 1e-4},
}
TEMPLATE = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
_WORDS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "▁", "▁hi", "hi", *map(chr, range(33, 127))]
TOKENIZER = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _WORDS + [f"[PAD{number}]" for number in range(len(_WORDS), VOCAB)],
    "tokenizer.ggml.scores": [-float(number) for number in range(VOCAB)],
    "tokenizer.ggml.token_type": [int(TokenType.CONTROL)] * 5 + [int(TokenType.NORMAL)] * (VOCAB - 5),
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": TEMPLATE,
}


def encode(weight, kind):
    """The gguf package cannot round to a K-quant, so those get random blocks."""
    if kind not in _UNITS:
        return gguf.quantize(weight, kind)
    random, (count, size) = np.random.default_rng(weight.view(np.uint32).sum()), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(weight.size // count, size), dtype=np.uint8)
    for place, unit in _UNITS[kind].items():
        blocks[:, place : place + 2] = (unit * random.uniform(0.8, 1.2, (len(blocks), 1))).astype("<f2").view(np.uint8)
    return blocks.reshape(len(weight), -1)


def write_file(path, architecture, metadata, tensors=(), **options):
    """`tensors` gives the bytes and the type for each name. A value of None in `metadata` is left out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in dict(tensors).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def write_model(folder, path, architecture="llama", types=(), settings=(), extra=(), tokenizer=TOKENIZER, **options):
    """Returns the weights that the file stands for, by their names in transformers.

    `types` maps a part of a matrix's name in the file to its type. The first that matches counts, or else F32.
    """
    model = load_reference(folder)
    config, tensors, expanded = model.config, {}, {}
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        stored_name, weight = names.get_name(name, try_suffixes=(".weight", ".bias")), parameter.detach().numpy()
        kind = next((each for part, each in dict(types).items() if part in stored_name and weight.ndim == 2), Type.F32)
        data = encode(weight, kind)
        expanded[name] = torch.tensor(gguf.dequantize(data, kind))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, head_size // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            data = data + 1
        tensors[stored_name] = data, kind
    common = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"]),
    }
    metadata = {f"{architecture}.{key}": value for key, value in (common | dict(settings)).items()}
    tensors |= {name: (np.array(values, np.float32), Type.F32) for name, values in dict(extra).items()}
    write_file(path, architecture, metadata | tokenizer, tensors, **options)
    return expanded


def write_smol(path):
    """The real SmolLM2 in Q8_0, with its tokenizer."""
    tokenizer = byte_level_metadata(AutoTokenizer.from_pretrained(SMOL), "smollm")
    write_model(SMOL, path, types={"": Type.Q8_0}, tokenizer=tokenizer)


def byte_level_metadata(tokenizer, pre_tokenizer):
    """The metadata for one of transformers' byte-level tokenizers."""
    added = {number: token.special for number, token in tokenizer.added_tokens_decoder.items()}
    kinds = {True: TokenType.CONTROL, False: TokenType.USER_DEFINED, None: TokenType.NORMAL}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
        "tokenizer.ggml.token_type": [int(kinds[added.get(number)]) for number in range(len(tokenizer))],
        "tokenizer.ggml.merges": list(
            map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])
        ),
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
