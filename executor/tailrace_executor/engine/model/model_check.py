"""Refuses models that would be silently wrong in a packed, chunked batch over a paged KV cache.

These checks read the configuration and watch the layers. `routes/probe.py` then compares actual logits.
"""

from torch import Tensor

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_rpc.errors import LoadError, describe
from tailrace_rpc.v1.control_pb2 import WorkerConfig

_ATTENTION_TYPES = ("full_attention", "sliding_attention")


def check_config(checkpoint: Checkpoint, max_seq_len: int) -> None:
    """The checks that need no weights."""
    if not checkpoint.has_attention_hook:
        raise checkpoint.unsupported("its attention does not go through transformers' AttentionInterface")
    others = [kind for kind in checkpoint.layer_types if kind not in _ATTENTION_TYPES]
    if len(others) != checkpoint.recurrent_layers:
        raise checkpoint.unsupported(
            f"it has {' and '.join(sorted(set(others)))} layers; only full and sliding attention can run, and the "
            "recurrent layers of Qwen3.5, Qwen3-Next, LFM2 and Granite"
        )
    if others and len(others) == checkpoint.num_layers:
        raise checkpoint.unsupported("all of its layers are recurrent; at least one must be attention")
    for rope in checkpoint.rope:
        kind = rope.get("rope_type", "default")
        if kind == "longrope" or "dynamic" in kind:
            original_length = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            safe_length = original_length or checkpoint.max_position_embeddings or 0
            if max_seq_len > safe_length:
                raise checkpoint.unsupported(
                    f"past {safe_length} tokens its {kind} RoPE depends on the longest sequence in the batch; "
                    f"pass max_seq_len={safe_length}"
                )


def check_hybrid_options(checkpoint: Checkpoint, config: WorkerConfig) -> None:
    """Refuses the options that a model with recurrent layers cannot run with."""
    hybrid = f"{checkpoint.name!r}, a hybrid with recurrent layers"
    if checkpoint.recurrent_layers and config.HasField("speculative_config"):
        raise LoadError(f"speculative_config cannot be used with {hybrid}: their state cannot forget a wrong draft")
    if checkpoint.recurrent_layers and config.tensor_parallel_size > 1:
        raise LoadError(f"tensor_parallel_size must be 1 for {hybrid}: they cannot be split")


def check_step_size(checkpoint: Checkpoint, max_seq_len: int, max_num_tokens: int) -> None:
    """Refuses what goes wrong only at positions or rows beyond the probe's short sequences."""
    config = checkpoint.meta_model.config.get_text_config()
    # From `floor_scale` tokens on, Llama 4 scales the queries of its layers that have no RoPE.
    is_tuned = getattr(config, "attn_temperature_tuning", False) and not all(getattr(config, "no_rope_layers", ()))
    if is_tuned and max(max_seq_len, max_num_tokens) >= config.floor_scale:
        raise checkpoint.unsupported(
            "its attn_temperature_tuning takes a token's row in the batch for its position; "
            f"pass a max_seq_len and a max_num_tokens below {config.floor_scale}"
        )


def check_layers(checkpoint: Checkpoint, model: StockModel, max_seq_len: int) -> list[LayerShape]:
    """Runs one token through the model, and returns what each layer asked of the attention function."""
    try:
        shapes = _observe_layers(model)
    except (RuntimeError, ValueError, TypeError, KeyError, IndexError) as error:
        raise checkpoint.unsupported(f"it cannot run a packed batch ({describe(error)})") from error
    if len(shapes) != (expected := checkpoint.num_layers - checkpoint.recurrent_layers):
        raise checkpoint.unsupported(f"{len(shapes)} of its {expected} layers called the attention function")
    observed_windows = [min(shape.window or max_seq_len, max_seq_len) for shape in shapes]
    if observed_windows != _configured_windows(checkpoint, max_seq_len):
        raise checkpoint.unsupported(
            "its sliding window lives in the attention mask, which a packed batch does not have"
        )
    return shapes


def _configured_windows(checkpoint: Checkpoint, max_seq_len: int) -> list[int]:
    window = min(checkpoint.sliding_window or max_seq_len, max_seq_len)
    kinds = [kind for kind in checkpoint.layer_types if kind in _ATTENTION_TYPES]
    return [window if kind == "sliding_attention" else max_seq_len for kind in kinds]


def _observe_layers(model: StockModel) -> list[LayerShape]:
    shapes = []

    def observe(query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int | None, *_: object) -> Tensor:
        shapes.append(LayerShape(query.shape[1], key.shape[1], key.shape[2], value.shape[2], scaling, window))
        return value.new_zeros(*query.shape[:2], value.shape[2])

    model.forward([0], [0], [], observe)
    return shapes
