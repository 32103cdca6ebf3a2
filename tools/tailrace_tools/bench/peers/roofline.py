"""The highest throughput that a CPU's arithmetic and memory bandwidth allow for a workload."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tailrace_tools.bench.peers.workload import Workload
from tailrace_tools.bench.precision import Precision

if TYPE_CHECKING:
    from tailrace_executor.engine.model.checkpoint import Checkpoint
    from tailrace_tools.bench.peers.hardware import Hardware

# Bits for a weight of the body and of the output head. A group of 32 shares a 16-bit scale.
_QUANTIZED_BITS = {8: (8.5, 8.5), 4: (4.5, 8.5)}


@dataclass(frozen=True)
class ModelShape:
    body_weights: int
    head_weights: int
    stored_dtype: str  # Of the checkpoint's weights, such as "bfloat16".
    query_width: int  # Heads times the size of a head.
    kv_width: int
    windows: tuple[int | None, ...]  # Each layer's sliding window, if it has one.
    is_dense: bool = True  # False with experts or recurrent layers, whose work is not counted.

    @classmethod
    def of(cls, checkpoint: "Checkpoint") -> "ModelShape":
        config = checkpoint.meta_model.config.get_text_config()
        head_size = getattr(config, "head_dim", None) or config.hidden_size // checkpoint.heads
        windows = (checkpoint.sliding_window if "sliding" in kind else None for kind in checkpoint.layer_types)
        widths = checkpoint.heads * head_size, checkpoint.kv_heads * head_size
        dtype = str(checkpoint.dtype).removeprefix("torch.")
        is_dense = not any(each.dim() > 2 for each in checkpoint.meta_model.get_decoder().parameters())
        return cls(*checkpoint.linear_weight_counts(), dtype, *widths, tuple(windows), is_dense)

    def cache_bytes(self, tokens: int) -> int:
        """Of a KV cache in float32."""
        return tokens * len(self.windows) * 2 * self.kv_width * 4

    def keys_attended(self, tokens: int) -> int:
        """How many keys the first `tokens` positions of a sequence attend to, summed over them and over the layers."""
        spans = (min(window or tokens, tokens) for window in self.windows)
        return sum(span * (span + 1) // 2 + (tokens - span) * span for span in spans)


def hardware_limit(hardware: "Hardware", shape: ModelShape, workload: Workload, precision: Precision) -> float | None:
    """Output tokens per second, or None for a model that is not dense, or a precision whose sizes are not known.

    It counts the linear layers, attention, and reading the weights and the KV cache from memory. It assumes that
    arithmetic and reading overlap perfectly, and that nothing stays in the CPU's caches from one step to the next.
    """
    if not (precision.bits and shape.is_dense):
        return None
    # An engine may always compute in a wider type, if that is faster on this CPU.
    float_rate = hardware.float32 if precision.bits == 32 else max(hardware.float32, hardware.bfloat16)
    linear_rate = float_rate if precision.bits >= 16 else max(float_rate, hardware.int8)
    # Float32 math needs no wider weights than the checkpoint's.
    float_bits = min(precision.bits, Precision(shape.stored_dtype).bits or 32)
    body_bits, head_bits = _QUANTIZED_BITS.get(precision.bits, (float_bits, float_bits))
    weight_seconds = (shape.body_weights * body_bits + shape.head_weights * head_bits) / 8 / hardware.bandwidth
    kv_bytes = (Precision(precision.kv_cache).bits or precision.bits) / 8

    def arithmetic_seconds(prompt: int, count: int) -> float:
        tokens = prompt + count - 1  # The last output token never passes through the model.
        linear = 2 * (shape.body_weights * tokens + shape.head_weights * count)
        return linear / linear_rate + 4 * shape.query_width * shape.keys_attended(tokens) / float_rate

    def cache_seconds(prompt: int, count: int) -> float:
        keys = shape.keys_attended(prompt + count - 1) - shape.keys_attended(prompt)
        return keys * 2 * shape.kv_width * kv_bytes / hardware.bandwidth

    def seconds_alone(prompt: int, count: int) -> float:
        prefill = max(arithmetic_seconds(prompt, 1), weight_seconds)
        return prefill + (count - 1) * weight_seconds + cache_seconds(prompt, count)

    requests = list(zip(map(len, workload.prompts), workload.counts, strict=True))
    bounds = (
        sum(arithmetic_seconds(*each) for each in requests),
        # The longest output needs a step for each of its tokens, and every step reads all the weights.
        max(workload.counts) * weight_seconds + sum(cache_seconds(*each) for each in requests),
        # A request's decoding cannot overlap with its own prefill.
        max(seconds_alone(*each) for each in requests),
    )
    return sum(workload.counts) / max(bounds)
