"""A roofline bound: the highest throughput that the CPU's arithmetic and memory bandwidth allow for a workload."""

import timeit
from collections.abc import Sequence

import torch

from tailrace_executor.engine.model.checkpoint import Checkpoint


def describe_limit(checkpoint: Checkpoint, prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> str:
    """Counts only the linear layers and not attention, so the bound is loose for long prompts."""
    matrix = torch.rand(1536, 1536)
    vector = torch.ones(128 << 20)
    flops = 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))
    bandwidth = vector.nbytes / min(timeit.repeat(vector.sum, number=1, repeat=10))
    body_weights, head_weights = checkpoint.linear_weight_counts()
    output_tokens = sum(counts)
    # Every token passes through the body, except each request's last. The head runs once for each output token.
    body_tokens = sum(map(len, prompts)) + output_tokens - len(counts)
    compute_seconds = 2 * (body_weights * body_tokens + head_weights * output_tokens) / flops

    def limit(bytes_per_weight: int) -> float:
        # The longest output needs a step for each of its tokens, and every step reads all the weights.
        memory_seconds = max(counts) * (body_weights + head_weights) * bytes_per_weight / bandwidth
        return output_tokens / max(compute_seconds, memory_seconds)

    return (
        f"Hardware limit of the CPU, from torch's {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.1f} GB/s: "
        f"{limit(2):.0f} tokens/s with 16-bit weights, {limit(4):.0f} with 32-bit"
    )
