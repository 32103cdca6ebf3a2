"""Turns a GGUF file's metadata into a transformers configuration.

transformers' own conversion is not used: it drops RoPE scaling and some head sizes, and the model still loads. Here a
setting that nothing reads is an error.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig

from tailrace_executor.engine.model.formats.gguf import blocks
from tailrace_rpc.gguf.header import Header

# Tensors that are settings: each has a divisor for every frequency of RoPE.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_INFORMATIVE = {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"}
_REQUIRED: Any = object()


class _Settings:
    """The metadata under the architecture's name. It remembers which keys have been read."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.tensors = header.tensors
        self._prefix = f"{architecture}."
        self._metadata = header.metadata
        self._read = {self._prefix + key for key in _INFORMATIVE}

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
        self._read.add(key := self._prefix + key)
        if key not in self._metadata:
            if default is _REQUIRED:
                raise ValueError(f"its metadata has no {key}")
            return default
        value = self._metadata[key]
        if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
            raise self._unsupported(key)
        return value

    def count(self, key: str, default: int = _REQUIRED) -> int:
        if (value := int(self.get(key, int, default))) < 1:
            raise self._unsupported(self._prefix + key)
        return value

    def expect(self, key: str, value: object) -> None:
        if self.get(key, object, value) != value:
            raise self._unsupported(self._prefix + key)

    def check_all_read(self) -> None:
        for key, value in self._metadata.items():
            if key.startswith(self._prefix) and key not in self._read and value:
                raise self._unsupported(key)

    def divisors(self, tensor: str, head_size: int) -> list[float]:
        """The values in one of `ROPE_TENSORS`. Empty if the file does not have it."""
        if not (entry := self.tensors.get(tensor)):
            return []
        blocks.check_type(entry)
        if entry.shape != (frequencies := self.count("rope.dimension_count", head_size) // 2,):
            raise ValueError(f"its tensor {tensor} has the shape {list(entry.shape)}, and RoPE needs [{frequencies}]")
        return blocks.read(entry).to(torch.float32).tolist()

    def _unsupported(self, key: str) -> ValueError:
        return ValueError(f"its metadata has {key} = {self._metadata[key]!r:.80}, which is not supported")


def model_config(header: Header) -> Any:
    """Raises ValueError for a model that the configuration would not describe in full."""
    architecture = str(header.metadata.get("general.architecture"))
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise ValueError(f"it is a GGUF file of the type {kind!r}, and not a model")
    if architecture not in _ARCHITECTURES:
        raise ValueError(
            f"its GGUF architecture, {architecture!r}, is not supported; those that are: {', '.join(_ARCHITECTURES)}"
        )
    settings = _Settings(header, architecture)
    config = _common(settings)
    config |= _ARCHITECTURES[architecture](settings, config)
    if "partial_rotary_factor" not in config["rope_parameters"]:
        settings.expect("rope.dimension_count", config["head_dim"])
    settings.check_all_read()
    return AutoConfig.for_model(**config)


def _common(settings: _Settings) -> dict[str, Any]:
    if not (embedding := settings.tensors.get("token_embd.weight")):
        raise ValueError("it has no tensor token_embd.weight")
    if (layers := settings.count("block_count")) > len(settings.tensors):
        raise ValueError(f"it has {len(settings.tensors)} tensors, which are too few for its {layers} layers")
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_size = settings.count("attention.key_length", hidden // heads)
    settings.expect("attention.value_length", head_size)
    settings.expect("attention.causal", True)
    settings.expect("expert_count", 0)
    scaling = _rope_scaling(settings, head_size)
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", float),
        "max_position_embeddings": settings.count("context_length"),
        "rope_parameters": {"rope_theta": settings.get("rope.freq_base", float, 10000.0)} | scaling,
        "tie_word_embeddings": "output.weight" not in settings.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # Not the defaults of the model's class.
    }


def _rope_scaling(settings: _Settings, head_size: int) -> dict[str, Any]:
    context = settings.count("context_length")
    original = settings.get("rope.scaling.original_context_length", int, 0) or context
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 1.0)) or 1.0
    always, short, long = (settings.divisors(name, head_size) for name in ROPE_TENSORS)
    if short and long:
        attention_factor = settings.get("rope.scaling.attn_factor", float, 1.0)
        return _longrope(short, long, original, context, attention_factor)
    if short or long:
        raise ValueError(f"it has only one of the tensors {' and '.join(ROPE_TENSORS[1:])}")
    if always:
        # Llama 3's scaling. The file has only its results, which longrope can apply as they are.
        settings.expect("rope.scaling.factor", 1.0)
        return _longrope(always, always, context, context, 1.0)
    if kind == "none" or (kind == "linear" and factor == 1):
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    settings.expect("rope.scaling.type", "yarn")
    betas = {name: settings.get(f"rope.scaling.yarn_{name}", float, None) for name in ("beta_fast", "beta_slow")}
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **betas}


def _longrope(
    short: list[float], long: list[float], original: int, context: int, attention_factor: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "factor": context / original,
        "attention_factor": attention_factor,
    }


def _llama(settings: _Settings, common: dict[str, Any]) -> dict[str, Any]:
    """Mistral's files have this architecture too."""
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return {"model_type": "llama"} | {name: tensor in settings.tensors for name, tensor in biases.items()}


def _qwen2(settings: _Settings, common: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": "qwen2"}


def _qwen3(settings: _Settings, common: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": "qwen3", "attention_bias": "blk.0.attn_q.bias" in settings.tensors}


def _gemma2(settings: _Settings, common: dict[str, Any]) -> dict[str, Any]:
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _gemma_query_scalar(common, layers_of_27b=46),
        "sliding_window": settings.count("attention.sliding_window", 4096),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(settings: _Settings, common: dict[str, Any]) -> dict[str, Any]:
    window = settings.get("attention.sliding_window", int, 0)
    period = settings.count("attention.sliding_window_pattern", 6) if window else 1
    layers = range(1, common["num_hidden_layers"] + 1)
    local_rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", float, 10000.0)}
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _gemma_query_scalar(common, layers_of_27b=62),
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": ["sliding_attention" if layer % period else "full_attention" for layer in layers],
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local_rope},
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 0.0) or None,
    }


def _gemma_query_scalar(common: dict[str, Any], layers_of_27b: int) -> int:
    """The file does not have it. Only the 27B models differ from the usual, and llama.cpp knows them by their depth."""
    is_27b = common["num_hidden_layers"] == layers_of_27b
    return int(common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"])


def _phi3(settings: _Settings, common: dict[str, Any]) -> dict[str, Any]:
    rope, head_size = common["rope_parameters"], common["head_dim"]
    return {
        "model_type": "phi3",
        "sliding_window": settings.get("attention.sliding_window", int, 0) or None,
        "original_max_position_embeddings": rope.get(
            "original_max_position_embeddings", common["max_position_embeddings"]
        ),
        "rope_parameters": rope
        | {"partial_rotary_factor": settings.count("rope.dimension_count", head_size) / head_size},
    }


_ARCHITECTURES: dict[str, Callable[[_Settings, dict[str, Any]], dict[str, Any]]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
}
