"""Tiny random models of each family, and transformers' own answers to compare with."""

import contextlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tailrace_executor.engine.model.matrices.rounding import quantize

VOCAB, WINDOW = 160, 8
TEXT_SETTINGS = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
SUPPORTED = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": _GROUPED,
    "qwen2": _GROUPED | _MIXED | {"use_sliding_window": True},
    "qwen3": _GROUPED,
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": _GROUPED | _MIXED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "phi3": {"num_key_value_heads": 2, "sliding_window": WINDOW},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gpt_neox": {},
    "gpt_oss": _GROUPED | _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
_DELTA_NET = _GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET | {"rope_parameters": _AXES},
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"rope_parameters": _AXES},
    "qwen3_next": _DELTA_NET | _EXPERTS,
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "conv_bias": True},
    "granitemoehybrid": {
        "num_key_value_heads": 2,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
    },
}
REFUSED = {
    "lfm2_moe": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "llama4_text": _GROUPED | {"attention_chunk_size": 64, "intermediate_size_mlp": 48, "num_local_experts": 2},
    "bloom": {},
}
# The options that ask for each precision but float32.
PRECISIONS = {name: {"dtype": name} for name in ("bfloat16", "float16")}
PRECISIONS |= {name: {"quantization": name} for name in ("int8", "int4")}


def save_tiny_model(family, folder, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TEXT_SETTINGS | (SUPPORTED | HYBRIDS | REFUSED).get(family, {}) | changes)
    return save_randomized(AutoModelForCausalLM.from_config(config), folder)


def save_randomized(model, folder):
    with torch.no_grad():  # Biases start at 0 and norms at 1, where leaving them out would go unnoticed.
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
            if name.endswith("A_log"):  # A recurrent state would otherwise decay to nothing within a few tokens.
                parameter.uniform_(-5, -1)
    model.save_pretrained(folder)
    return str(folder)


def edit_settings(folder, file="config.json", **changes):
    path = Path(folder, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextlib.contextmanager
def editing_weights(folder):
    """Gives a model's tensors by name, and saves them afterwards."""
    path = Path(folder, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield weights
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path)


def load_reference(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def load_rounded(name, precision):
    """The model in float32, with its weights rounded as for one of PRECISIONS."""
    model = load_reference(name).requires_grad_(False)
    if "dtype" in PRECISIONS[precision]:
        for parameter in model.parameters():
            parameter.copy_(parameter.to(getattr(torch, precision)))
        return model
    vocabulary = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    for weight in vocabulary:
        weight.copy_(quantize(weight.data, "int8").to(torch.float32))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and module.weight not in vocabulary:
            weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            weight.copy_(quantize(weight, precision).to(torch.float32))
    return model


@torch.no_grad()
def reference_answer(model, prompt, count, inputs=None, **options):
    """Greedy tokens from `generate`, going on past the end token, and the logits of prompt and output."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **(inputs or {}),
        **options,
    )
    return output.sequences[0, len(prompt) :].tolist(), model(ids, **(inputs or {})).logits[0], torch.cat(output.logits)


@torch.no_grad()
def reference_beams(model, prompt, count, width, end_tokens, **options):
    """The tokens of each of transformers' beams, best first. Its defaults are changed to ours."""
    ids = torch.tensor([prompt])
    options = {"length_penalty": 0.0, "early_stopping": True, "eos_token_id": end_tokens, "pad_token_id": 0} | options
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, num_beams=width, **options)
    padded = rows[:, len(prompt) :].tolist()
    return [row[: next((place + 1 for place, each in enumerate(row) if each in end_tokens), count)] for row in padded]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def assert_near(ours, theirs):
    """For logits that differ by the rounding of activations. Weights rounded to int4 move them five times as far."""
    assert (ours - theirs).std() < 0.04 * theirs.std()
