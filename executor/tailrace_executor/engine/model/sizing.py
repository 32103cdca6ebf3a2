"""Picks the settings that depend on the model, the device and free memory."""

import math
from collections.abc import Callable

import torch

from tailrace_executor.engine.model.cache_layout import CacheLayout
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.experts import count_expert_weights
from tailrace_executor.engine.model.precision import Precision, dtype_name
from tailrace_executor.memory import available_memory, format_bytes
from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

_CPU_CACHE_SHARE = 0.25  # Of free memory. The rest is for logits, activations and the caller.
_PROMPT_LOGITS_SHARE = 1 / 32  # Of free memory. Temporary tensors take about twice as much again.
_MIN_PROMPT_ROWS = 64
_DEFAULT_CONTEXT = 2048  # For a model whose configuration states no context length.


def pick_device(name: str, local_rank: int) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    # Some launchers show each rank only its own GPU.
    index = int(name.partition(":")[2] or 0) + (0 if torch.cuda.device_count() == 1 else local_rank)
    if index >= torch.cuda.device_count():
        raise LoadError(f"device={name!r} needs cuda:{index}, but torch finds {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(index)
    torch.backends.cuda.matmul.allow_tf32 = False  # Many images turn it on, and it would round float32 to 10 bits.
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention builds a plan for each new number of keys.
    return torch.device("cuda", index)


def check_distinct_gpus(device: torch.device, all_gather: Callable[[int], list[int]]) -> None:
    """Refuses ranks that share a GPU. Their indexes cannot tell, since each may number the GPUs in its own way."""
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    gpus = all_gather(int(uuid.replace("-", "")[-15:], 16))  # 15 hex digits fit an int64.
    if len(set(gpus)) < len(gpus):
        raise LoadError(
            f"tensor_parallel_size={len(gpus)} needs a GPU for each rank, but they find only {len(set(gpus))}"
        )


def pick_max_seq_len(config: WorkerConfig, checkpoint: Checkpoint) -> int:
    context = checkpoint.context_length
    if context and config.max_seq_len > context:
        raise LoadError(f"max_seq_len={config.max_seq_len} is more than the model's context of {context} tokens")
    return config.max_seq_len or context or _DEFAULT_CONTEXT


def pick_max_num_tokens(config: WorkerConfig, device: torch.device, max_seq_len: int) -> int:
    # On a CPU a larger step gains nothing, and delays decodes and aborts.
    usual = 8192 if device.type == "cuda" else 512
    return config.max_num_tokens or (usual if config.enable_chunked_prefill else max(usual, max_seq_len))


def pick_max_prompt_rows(vocab_size: int, device: torch.device) -> int:
    """How many rows of prompt logits one step may compute. Call it once the model has loaded."""
    return max(int(_PROMPT_LOGITS_SHARE * _free_memory(device)) // (4 * vocab_size), _MIN_PROMPT_ROWS)


def check_model_fits(
    checkpoint: Checkpoint, precision: Precision, for_kernels: bool, device: torch.device, ranks: int, local_ranks: int
) -> None:
    """`ranks` is the tensor-parallel size, and `local_ranks` how many of them run on this host."""
    what = f"the model in {precision.quantization or dtype_name(precision.dtype)}"
    size = _model_bytes(checkpoint, precision, for_kernels)
    if device.type == "cuda":
        _check_fits(what, size // ranks, device)
    else:
        each = (
            size if precision.quantization else size // ranks
        )  # A rank quantizes the whole model before it shards it.
        _check_fits(f"{what}, for {local_ranks} ranks," if ranks > 1 else what, each * local_ranks, device)


def _model_bytes(checkpoint: Checkpoint, precision: Precision, for_kernels: bool) -> int:
    """The least that the loaded model can take. Too high a guess would refuse a model that fits."""
    body, _ = checkpoint.linear_weight_counts()
    plain, experts = count_expert_weights(checkpoint.meta_model)
    body += plain  # Plain experts are kept as linear layers are.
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


def _check_fits(what: str, size: int, device: torch.device, step_bytes: int = 0) -> None:
    if size + step_bytes > (free := _free_memory(device)):
        step = f", a step {format_bytes(step_bytes)}" if step_bytes else ""
        raise LoadError(
            f"too little memory: {what} takes {format_bytes(size)}{step}, and {device} has {format_bytes(free)} free"
        )


def pick_num_blocks(
    config: WorkerConfig,
    layout: CacheLayout,
    block_size: int,
    dtype: torch.dtype,
    device: torch.device,
    max_seq_len: int,
    local_ranks: int,
    step_bytes: int = 0,
) -> int:
    """`step_bytes` is the memory that must stay free for a step."""
    cache = config.kv_cache_config
    block_bytes = layout.token_bytes(dtype.itemsize) * block_size + layout.state_bytes()
    block_bytes *= 1 if device.type == "cuda" else local_ranks
    if cache.max_tokens:
        blocks = math.ceil(cache.max_tokens / block_size)
    else:
        share = cache.free_gpu_memory_fraction if device.type == "cuda" else _CPU_CACHE_SHARE
        # Room for a full batch of full contexts. A small max_batch_size does not shrink the prefix cache.
        wanted = max(config.max_batch_size, 256) * math.ceil(max_seq_len / block_size)
        blocks = max(min(wanted, int(share * (_free_memory(device) - step_bytes)) // block_bytes), 1)
    _check_fits(f"a KV cache of {blocks * block_size} tokens", blocks * block_bytes, device, step_bytes)
    return blocks


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return available_memory()
