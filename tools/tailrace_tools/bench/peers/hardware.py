"""The most that this machine's arithmetic and memory allow for a workload."""

import timeit
from collections.abc import Sequence

import torch

from tailrace_executor.engine.model.checkpoint import Checkpoint


def describe_limit(checkpoint: Checkpoint, prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> str:
    """It counts the weights alone, so attention makes it a loose bound for long prompts."""
    square, long = torch.rand(1536, 1536), torch.ones(128 << 20)
    flops = 2 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=10))
    bandwidth = long.nbytes / min(timeit.repeat(long.sum, number=1, repeat=10))
    body, head = checkpoint.linear_weight_counts()
    tokens = sum(counts)
    computing = 2 * (body * (sum(map(len, prompts)) + tokens - len(counts)) + head * tokens) / flops
    narrow, wide = (tokens / max(computing, max(counts) * (body + head) * size / bandwidth) for size in (2, 4))
    return (
        f"Hardware limit of the CPU, from torch's {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.1f} GB/s: "
        f"{narrow:.0f} tokens/s with 16-bit weights, {wide:.0f} with 32-bit"
    )
