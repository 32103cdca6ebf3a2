"""Loads a model, and picks the fastest route that gives the same logits as transformers."""

import functools
import gc
import importlib.util
import logging
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from tailrace_executor.engine.model import llama_layout, sizing
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.fingerprint import fingerprint
from tailrace_executor.engine.model.layers import LayerShape, Weights
from tailrace_executor.engine.model.loading import load_model
from tailrace_executor.engine.model.model_check import check_config, check_layers, check_step_size
from tailrace_executor.engine.model.precision import Precision, pick_precision
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.parallel import sharding
from tailrace_executor.engine.parallel.group import Group, Place
from tailrace_executor.engine.routes.fused import FusedRoute
from tailrace_executor.engine.routes.kernels import library
from tailrace_executor.engine.routes.kernels.attention import KernelAttention
from tailrace_executor.engine.routes.kernels.linear import Packer
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.probe import Probe
from tailrace_executor.engine.routes.route import Route
from tailrace_executor.engine.routes.stock import StockRoute
from tailrace_executor.engine.routes.torch_attention import TorchAttention
from tailrace_executor.memory import release_free_memory
from tailrace_executor.pages import HugePageAllocator
from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

logger = logging.getLogger("tailrace.engine")


@dataclass(frozen=True, kw_only=True)
class Runner:
    """A model that is ready to run steps, and the settings that were chosen for it."""

    route: Route
    cache: KvCache
    kernels: str
    precision: Precision
    device: torch.device
    max_seq_len: int
    vocab_size: int
    end_token_ids: tuple[int, ...]
    fingerprint: str


def check_checkpoint(config: WorkerConfig, checkpoint: Checkpoint) -> None:
    """The checks that come before any weight is read, or any rank started."""
    check_config(checkpoint, sizing.pick_max_seq_len(config, checkpoint))
    if config.tensor_parallel_size > 1:
        sharding.check_size(checkpoint, config.tensor_parallel_size)


def load_runner(
    config: WorkerConfig, checkpoint: Checkpoint, group: Group | None, report: Callable[[str], None]
) -> Runner:
    """With tensor parallelism, all ranks call this together, and agree on every choice through `all_gather`."""
    place = group.place if group else Place()
    all_gather = group.all_gather if group else lambda number: [number]
    device = sizing.pick_device(config.device, place.local_rank)
    precision = pick_precision(config, checkpoint, device)
    max_seq_len = sizing.pick_max_seq_len(config, checkpoint)
    check_step_size(checkpoint, max_seq_len, sizing.pick_max_num_tokens(config, device, max_seq_len))
    kernels = _pick_kernels(config.kernels, device)
    if any(all_gather(kernels == "torch")):
        kernels = "torch"
    sizing.check_model_fits(checkpoint, precision, kernels in library.BUILDS, device, place.size, place.local_size)
    all_gather(0)  # A barrier: no rank takes memory before all have seen how much is free.

    while True:  # At most twice: with the chosen kernels, then with plain torch.
        packer = None
        if kernels in library.BUILDS:
            packer = Packer(library.load(kernels), precision.dtype, HugePageAllocator())
        model, unused = load_model(checkpoint, precision, packer is not None, report)
        report("checking the model")
        digest = fingerprint(model.module, precision.dtype)
        if not group:  # A rank moves only its shard to its device.
            model.module.to(device)
        shapes = check_layers(checkpoint, model, max_seq_len)
        probe = Probe(model)
        if len(set(all_gather(int(digest[:15], 16)))) > 1:  # 15 hex digits fit an int64.
            raise LoadError(f"the ranks have different weights or settings for {config.model!r}")
        if group:
            shapes = sharding.shard(checkpoint, model, shapes, group)
            model.module.to(device)
        route = _kernel_route(packer, model, shapes, max_seq_len, group) if packer else _torch_route(model, kernels)
        problem = probe.find_problem(
            route, model, shapes, precision, packer.without_rounding if packer else nullcontext
        )
        if not any(all_gather(bool(problem))):
            break
        problem = problem or "another rank's logits are wrong"
        if kernels == "torch":
            raise checkpoint.unsupported(problem)
        if config.kernels != "auto":
            raise LoadError(f"{config.model!r} does not run with kernels={kernels!r}: {problem}")
        logger.warning("%r runs on plain torch, since with the %s kernels %s", config.model, kernels, problem)
        kernels = "torch"
        del model, route  # Packing the weights for the kernels has destroyed the model, so it is loaded again.
        gc.collect()

    if unused and not place.rank:
        logger.warning("%r has tensors that generating text does not use: %s", config.model, _summarize(unused))
    release_free_memory()
    dtype = precision.cache_dtype
    num_blocks = min(all_gather(sizing.pick_num_blocks(config, shapes, dtype, device, max_seq_len, place.local_size)))
    return Runner(
        route=route,
        cache=KvCache(shapes, num_blocks, config.kv_cache_config.tokens_per_block, dtype, device),
        kernels=kernels,
        precision=precision,
        device=device,
        max_seq_len=max_seq_len,
        vocab_size=model.vocab_size,
        end_token_ids=model.end_token_ids,
        fingerprint=digest,
    )


def _summarize(names: list[str]) -> str:
    """Lists a few of the names, with those that differ only in a layer's number as one."""
    kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})
    return ", ".join(kinds[:4]) + (f" and others, {len(names)} in all" if len(kinds) > 4 else "")


def _pick_kernels(asked: str, device: torch.device) -> str:
    usable = ["torch"]  # The fastest comes last.
    if device.type == "cuda":
        if importlib.util.find_spec("triton"):
            usable.append("triton")
    else:
        usable += library.usable_builds()
    if asked == "auto":
        return usable[-1]
    if asked not in usable:
        raise LoadError(f"kernels={asked!r} is unknown, or cannot run here on {device}; use auto, {', '.join(usable)}")
    return asked


def _torch_route(model: StockModel, kernels: str) -> Route:
    if kernels == "triton":
        from tailrace_executor.engine.routes.kernels.triton_attention import TritonAttention

        return StockRoute(model, TritonAttention)
    return StockRoute(model, TorchAttention)


def _kernel_route(
    packer: Packer, model: StockModel, shapes: list[LayerShape], max_seq_len: int, group: Group | None
) -> Route:
    if parts := llama_layout.take_apart(model):
        return FusedRoute(packer, parts, shapes, max_seq_len, group)

    def pack(weights: Weights) -> torch.nn.Module:
        release_free_memory()  # That of the layer before, so that the model is never in memory twice.
        return packer.pack(*weights)

    model.replace_linears(pack)
    return StockRoute(model, functools.partial(KernelAttention, packer.library))
