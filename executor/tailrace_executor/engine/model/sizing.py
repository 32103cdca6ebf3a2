"""Picks the settings that depend on the model, the device and free memory."""

import math

import torch

from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.layers import LayerShape
from tailrace_executor.engine.model.precision import Precision, dtype_name
from tailrace_executor.memory import available_memory, format_bytes
from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

_CPU_CACHE_SHARE = 0.25  # Of free memory. The rest is for logits, activations and the caller.
_DEFAULT_CONTEXT = 2048  # For a model whose configuration states no context length.


def pick_device(name: str, local_rank: int) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + local_rank
    if index >= torch.cuda.device_count():
        raise LoadError(f"device={name!r} needs cuda:{index}, but torch finds {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def pick_max_seq_len(config: WorkerConfig, checkpoint: Checkpoint) -> int:
    context = checkpoint.context_length
    if context and config.max_seq_len > context:
        raise LoadError(f"max_seq_len={config.max_seq_len} is more than the model's context of {context} tokens")
    return config.max_seq_len or context or _DEFAULT_CONTEXT


def pick_max_num_tokens(config: WorkerConfig, device: torch.device, max_seq_len: int) -> int:
    # On a CPU a larger step gains nothing, and delays decodes and aborts.
    usual = 8192 if device.type == "cuda" else 512
    return config.max_num_tokens or (usual if config.enable_chunked_prefill else max(usual, max_seq_len))


def check_model_fits(
    checkpoint: Checkpoint, precision: Precision, for_kernels: bool, device: torch.device, ranks: int, local_ranks: int
) -> None:
    """`ranks` is the tensor-parallel size, and `local_ranks` how many of them run on this host."""
    what = f"the model in {precision.quantization or dtype_name(precision.dtype)}"
    size = _model_bytes(checkpoint, precision, for_kernels)
    if device.type == "cuda":
        _check_fits(what, size // ranks, device)
    else:  # Each rank loads the whole model before it cuts that down to its shard.
        _check_fits(f"{what}, for {local_ranks} ranks," if ranks > 1 else what, size * local_ranks, device)


def _model_bytes(checkpoint: Checkpoint, precision: Precision, for_kernels: bool) -> int:
    """The least that the loaded model can take. Too high a guess would refuse a model that fits."""
    body, _ = checkpoint.linear_weight_counts()
    experts = sum(each.numel() for each in checkpoint.meta_model.get_decoder().parameters() if each.dim() > 2)
    is_compact = for_kernels or bool(precision.quantization)
    float_bits = min(precision.dtype.itemsize, checkpoint.dtype.itemsize if is_compact else 4) * 8.0
    body_bits = other_bits = float_bits
    if is_compact:
        body_bits = checkpoint.format.body_bits or float_bits
        other_bits = checkpoint.format.vocabulary_bits or float_bits
    if precision.rounds_to:
        body_bits, other_bits = min(body_bits, 8.5 if precision.rounds_to == "int8" else 4.5), min(other_bits, 8.5)
    others = checkpoint.parameters - body - experts
    return int(body * body_bits + others * other_bits) // 8 + experts * precision.dtype.itemsize


def _check_fits(what: str, size: int, device: torch.device) -> None:
    if size > (free := _free_memory(device)):
        raise LoadError(
            f"too little memory: {what} takes {format_bytes(size)}, and {device} has {format_bytes(free)} free"
        )


def pick_num_blocks(
    config: WorkerConfig,
    shapes: list[LayerShape],
    dtype: torch.dtype,
    device: torch.device,
    max_seq_len: int,
    local_ranks: int,
) -> int:
    cache = config.kv_cache_config
    token_bytes = sum(shape.kv_heads * (shape.key_size + shape.value_size) for shape in shapes) * dtype.itemsize
    block_bytes = token_bytes * cache.tokens_per_block * (1 if device.type == "cuda" else local_ranks)
    if cache.max_tokens:
        blocks = math.ceil(cache.max_tokens / cache.tokens_per_block)
    else:
        share = cache.free_gpu_memory_fraction if device.type == "cuda" else _CPU_CACHE_SHARE
        # Room for a full batch of full contexts. A small max_batch_size does not shrink the prefix cache.
        wanted = max(config.max_batch_size, 256) * math.ceil(max_seq_len / cache.tokens_per_block)
        blocks = max(min(wanted, int(share * _free_memory(device)) // block_bytes), 1)
    _check_fits(f"a KV cache of {blocks * cache.tokens_per_block} tokens", blocks * block_bytes, device)
    return blocks


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return available_memory()
