"""Loads a model, and picks the fastest way to run it that gives the stock model's answers."""

import functools
import gc
import importlib.util
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tailrace_executor.engine.model import checkpoint as hf
from tailrace_executor.engine.model import sizing
from tailrace_executor.engine.model.model_check import Probe, check_config, check_layers
from tailrace_executor.engine.parallel import sharding
from tailrace_executor.engine.parallel.group import Group, Place
from tailrace_executor.engine.routes.fused import FusedDecoder
from tailrace_executor.engine.routes.kernels import library
from tailrace_executor.engine.routes.kernels.attention import KernelAttention
from tailrace_executor.engine.routes.kernels.linear import PackedLinear
from tailrace_executor.engine.routes.kv_cache import KvCache, LayerShape
from tailrace_executor.engine.routes.stock import MakeAttention, StockRoute
from tailrace_executor.engine.routes.torch_attention import PagedAttention
from tailrace_executor.memory import release_free_memory
from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

logger = logging.getLogger("tailrace.engine")


@dataclass(frozen=True)
class Runner:
    forward: FusedDecoder | StockRoute
    cache: KvCache
    kernels: str
    dtype: torch.dtype
    device: torch.device
    max_seq_len: int
    vocab_size: int
    end_token_ids: tuple[int, ...]
    fingerprint: str

    @property
    def fused(self) -> bool:
        return isinstance(self.forward, FusedDecoder)


def check_checkpoint(config: WorkerConfig, checkpoint: hf.Checkpoint) -> None:
    """What can be refused before any weight is read, or any rank started."""
    check_config(checkpoint, sizing.pick_max_seq_len(config, checkpoint))
    if config.tensor_parallel_size > 1:
        sharding.check_size(checkpoint, config.tensor_parallel_size)


def load_runner(
    config: WorkerConfig, checkpoint: hf.Checkpoint, group: Group | None, report: Callable[[str], None]
) -> Runner:
    """With a group, all ranks call this together, and come to the same choices."""
    place = group.place if group else Place()
    from_each = group.gather if group else lambda number: [number]
    device = sizing.pick_device(config.device, place.local_rank)
    dtype = sizing.pick_dtype(config.dtype, checkpoint, device)
    max_seq_len = sizing.pick_max_seq_len(config, checkpoint)
    kernels = _pick_kernels(config.kernels, dtype, device)
    kernels = kernels if all(from_each(kernels != "torch")) else "torch"
    sizing.check_model_fits(checkpoint, dtype, device, place)
    from_each(0)  # No rank takes memory before all have seen how much is free.
    while True:
        model = checkpoint.load(dtype, torch.device("cpu") if group else device, report)
        report("checking the model")
        shapes = check_layers(checkpoint, model, max_seq_len)
        probe, fingerprint = Probe(model), model.fingerprint()
        if len(set(from_each(int(fingerprint[:15], 16)))) > 1:
            raise LoadError(f"the ranks have different weights or settings for {config.model!r}")
        if group:
            sharding.shard(checkpoint, model.module, place.rank, place.size, group.sum)
            model.module.to(device)
            shapes = [
                each._replace(heads=each.heads // place.size, kv_heads=each.kv_heads // place.size) for each in shapes
            ]
        forward = _route(model, shapes, kernels, group)
        problem = probe.problem(forward, model, shapes)
        if not any(from_each(bool(problem))):
            break
        problem = problem or "another rank's logits are wrong"
        if kernels == "torch":
            raise checkpoint.refusal(problem)
        if config.kernels != "auto":
            raise LoadError(f"{config.model!r} does not run with kernels={kernels!r}: {problem}")
        logger.warning("%r runs on plain torch, since with the %s kernels %s", config.model, kernels, problem)
        kernels = "torch"
        del model, forward  # Packing has used its weights up.
        gc.collect()
    release_free_memory()
    blocks = min(from_each(sizing.pick_num_blocks(config, shapes, dtype, device, max_seq_len, place)))
    cache = KvCache(shapes, blocks, config.kv_cache_config.tokens_per_block, dtype, device)
    return Runner(
        forward, cache, kernels, dtype, device, max_seq_len, model.vocab_size, model.end_token_ids, fingerprint
    )


def _pick_kernels(asked: str, dtype: torch.dtype, device: torch.device) -> str:
    usable = ["torch"]
    if device.type == "cuda":
        usable += ["triton"] if importlib.util.find_spec("triton") else []
    elif dtype == torch.float32:
        usable += library.usable_builds()
    if asked == "auto":
        return usable[-1]
    if asked not in usable:
        raise LoadError(
            f"kernels={asked!r} cannot run here in {sizing.dtype_name(dtype)} on {device}; "
            f"what can is auto, {', '.join(usable)}"
        )
    return asked


def _route(model: hf.Model, shapes: list[LayerShape], kernels: str, group: Group | None) -> FusedDecoder | StockRoute:
    attention: MakeAttention = PagedAttention
    if kernels == "triton":
        from tailrace_executor.engine.routes.kernels.triton_attention import TritonAttention

        attention = TritonAttention
    elif kernels != "torch":
        build = library.load(kernels)
        if parts := model.take_apart():
            return FusedDecoder(build, parts, shapes, group)
        model.replace_linears(lambda weights: PackedLinear(build, *weights))
        attention = functools.partial(KernelAttention, build)
    return StockRoute(model, attention)
