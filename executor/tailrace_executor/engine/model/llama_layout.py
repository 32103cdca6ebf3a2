"""Takes a Llama-shaped model apart into the weights that the fused routes run.

Llama-shaped means RMS norms, RoPE, and an MLP gated by SiLU, under the module names that Llama uses. The MLP may also
be a mixture of experts, with a router that takes a softmax.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace_executor.engine.model.experts import CompactExperts
from tailrace_executor.engine.model.layers import Weights
from tailrace_executor.engine.model.matrices.compact import CompactModule
from tailrace_executor.engine.model.matrices.matrix import Matrix, can_stack
from tailrace_executor.engine.model.stock_model import StockModel, weights_of

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text")
_MIXTURE_TYPES = ("qwen3_moe", "mixtral", "gpt_oss")
# A layer's linear layers, in the order of the enum in kernels/decoder.c.
_LINEAR_NAMES = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)


class Mlp(NamedTuple):
    gate_up: list[Weights]
    down: Weights


class Mixture(NamedTuple):
    router: Weights
    top_k: int
    normalizes: bool  # Whether the softmax is over the chosen experts alone.
    experts: CompactExperts


class LlamaLayer(NamedTuple):
    qkv: list[Weights]
    out: Weights
    sinks: Tensor | None
    mlp: Mlp | Mixture
    # Four norms' weights: before attention, before the MLP, and (in Qwen3) on each query head and each key head.
    norms: list[Tensor | None]
    epsilon: float


class LlamaParts(NamedTuple):
    embedding: Matrix
    rotary_embedding: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (hidden, positions) -> (cos, sin)
    layers: Iterator[LlamaLayer]
    final_norm: Tensor
    epsilon: float
    head: Weights
    layers_name: str  # Of the module that holds the layers, such as "model.layers".


def linear_names(layers_name: str, layer: int) -> list[str]:
    """The full module names of a layer's linear layers, as an adapter's file has them."""
    return [f"{layers_name}.{layer}.{name}" for name in _LINEAR_NAMES]


def find_parts(model: StockModel) -> LlamaParts | None:
    """Returns None unless the model is Llama-shaped, and the linear layers that the routes merge have like formats.

    Experts count only if they were loaded for the C kernels.
    """
    module, body = model.module, model.module.get_decoder()
    is_remote_code = not type(module).__module__.startswith("transformers.models.")
    if is_remote_code or body.config.model_type not in _MODEL_TYPES + _MIXTURE_TYPES:
        return None
    if body.config.hidden_act != "silu" or not all(map(_can_fuse, body.layers)):
        return None
    embedding = body.embed_tokens.matrix if isinstance(body.embed_tokens, CompactModule) else body.embed_tokens.weight
    layers, head = map(_read_layer, body.layers), weights_of(module.lm_head)
    name = next(name for name, each in module.named_modules() if each is body.layers)
    rotary = body.rotary_emb
    if body.config.model_type == "gpt_oss":
        rotary = partial(_for_both_halves, rotary)
    elif hasattr(rotary, "mrope_section"):
        rotary = partial(_for_three_axes, rotary)
    return LlamaParts(embedding, rotary, layers, body.norm.weight, body.norm.variance_epsilon, head, name)


def take_apart(model: StockModel) -> LlamaParts | None:
    """Like `find_parts`, but the model cannot run afterwards.

    Reading `layers` removes each layer from the model, so that a layer's original weights are freed once they
    are packed.
    """
    if not (parts := find_parts(model)):
        return None
    body = model.module.get_decoder()
    del body.embed_tokens, model.module.lm_head
    return parts._replace(layers=(_read_layer(body.layers.pop(0)) for _ in range(len(body.layers))))


def _can_fuse(module: Any) -> bool:
    if hasattr(module.mlp, "experts") and not isinstance(_experts_of(module.mlp), CompactExperts):
        return False
    layer = _read_layer(module)
    merged = [layer.qkv, layer.mlp.gate_up] if isinstance(layer.mlp, Mlp) else [layer.qkv]
    return all(can_stack([part.weight for part in group]) for group in merged)


def _for_both_halves(rotary_embedding: Any, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """gpt-oss's module gives the factors for half a head, where Llama's repeats them."""
    cos, sin = rotary_embedding(hidden, positions)
    return torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)


def _for_three_axes(rotary_embedding: Any, hidden: Tensor, positions: Tensor) -> Any:
    """Text has the same position on each axis of Qwen's M-RoPE. Older releases of transformers must be told so."""
    return rotary_embedding(hidden, positions.expand(3, -1, -1))


def _experts_of(mlp: Any) -> Any:
    return getattr(mlp.experts, "shard", mlp.experts)  # A `RowParallelLinear` wraps this rank's shard.


def _read_mlp(mlp: Any) -> Mlp | Mixture:
    if not hasattr(mlp, "experts"):
        return Mlp([weights_of(mlp.gate_proj), weights_of(mlp.up_proj)], weights_of(mlp.down_proj))
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    weights = Weights(router.weight, getattr(router, "bias", None))
    return Mixture(weights, router.top_k, getattr(router, "norm_topk_prob", True), _experts_of(mlp))


def _read_layer(layer: Any) -> LlamaLayer:
    attention = layer.self_attn
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    return LlamaLayer(
        qkv=[weights_of(linear) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)],
        out=weights_of(attention.o_proj),
        sinks=getattr(attention, "sinks", None),
        mlp=_read_mlp(layer.mlp),
        norms=[None if norm is None else norm.weight for norm in norms],
        epsilon=layer.input_layernorm.variance_epsilon,
    )
