"""Loads a model, and picks the fastest route that gives the same logits as transformers."""

import gc
import importlib.util
import logging
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from tailrace_executor.engine.model import llama_layout, sizing
from tailrace_executor.engine.model.cache_layout import CacheLayout, Groups, group_layers
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.model.fingerprint import fingerprint
from tailrace_executor.engine.model.layers import LayerShape, Weights
from tailrace_executor.engine.model.loading import load_model
from tailrace_executor.engine.model.matrices import compact
from tailrace_executor.engine.model.model_check import check_config, check_hybrid_options, check_layers, check_step_size
from tailrace_executor.engine.model.precision import Precision, dtype_name, pick_precision
from tailrace_executor.engine.model.stock_model import StockModel
from tailrace_executor.engine.model.towers.families import VisionTower
from tailrace_executor.engine.parallel import sharding
from tailrace_executor.engine.parallel.group import Group, Place
from tailrace_executor.engine.routes.fused import FusedRoute
from tailrace_executor.engine.routes.kernels import library
from tailrace_executor.engine.routes.kernels.attention import KernelAttention
from tailrace_executor.engine.routes.kernels.experts import pack_experts
from tailrace_executor.engine.routes.kernels.linear import Packer
from tailrace_executor.engine.routes.kernels.recurrence import KernelStates
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.probe import Probe
from tailrace_executor.engine.routes.route import Route
from tailrace_executor.engine.routes.step_memory import largest_step, measure_step_memory
from tailrace_executor.engine.routes.stock import StockRoute
from tailrace_executor.engine.routes.torch_attention import TorchAttention
from tailrace_executor.engine.sampling.copier import Copier, PlainCopier
from tailrace_executor.engine.weights.slots import WeightSlots
from tailrace_executor.memory import release_free_memory
from tailrace_executor.pages import HugePageAllocator
from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

if TYPE_CHECKING:
    from tailrace_executor.engine.routes.cuda.startup import CudaStartup

logger = logging.getLogger("tailrace.engine")


@dataclass(frozen=True, kw_only=True)
class Runner:
    """A model that is ready to run steps, and the settings that were chosen for it."""

    route: Route
    cache: KvCache
    copier: Copier
    kernels: str
    cuda_graphs: bool
    precision: Precision
    device: torch.device
    max_seq_len: int
    max_num_tokens: int
    max_prompt_rows: int  # The most rows of prompt logits in a step.
    vocab_size: int
    end_token_ids: tuple[int, ...]
    fingerprint: str
    vision: VisionTower | None
    hidden_size: int
    slots: WeightSlots
    unused_tensors: list[str]  # Of the checkpoint.
    recapture: Callable[[], None]  # Makes any CUDA graphs anew, once tensors have moved.


def check_checkpoint(config: WorkerConfig, checkpoint: Checkpoint) -> None:
    """The checks that come before any weight is read, or any rank started."""
    check_config(checkpoint, sizing.pick_max_seq_len(config, checkpoint))
    check_hybrid_options(checkpoint, config)
    if config.tensor_parallel_size > 1:
        sharding.check_size(checkpoint, config.tensor_parallel_size)


def load_runner(
    config: WorkerConfig,
    checkpoint: Checkpoint,
    group: Group | None,
    report: Callable[[str], None],
    frees_windows: bool = True,
) -> Runner:
    """With tensor parallelism, all ranks call this together, and agree on every choice through `all_gather`.

    Without `frees_windows` the cache has no pages, so a plain `BlockPool` can manage it.
    """
    loader = _Loader(config, checkpoint, group, report)
    kernels = loader.pick_kernels()
    loaded = loader.load(kernels)
    if loaded.problem and kernels != "torch":
        if config.kernels != "auto":
            raise LoadError(f"{config.model!r} does not run with kernels={kernels!r}: {loaded.problem}")
        logger.warning("%r runs on plain torch, since with the %s kernels %s", config.model, kernels, loaded.problem)
        del loaded  # Packing the weights for the C kernels has destroyed the model, so it is loaded again.
        gc.collect()
        loaded = loader.load(kernels := "torch")
    if loaded.problem:
        raise checkpoint.unsupported(loaded.problem)
    if config.deterministic and not isinstance(loaded.route, FusedRoute):
        route = "fused" if loaded.route.fused else "stock"
        raise LoadError(
            f"deterministic=True needs the fused route with the CPU kernels, and {config.model!r} runs on the {route} "
            f"route with kernels={kernels!r}"
        )
    return loader.finish(loaded, kernels, frees_windows)


class _Loaded(NamedTuple):
    model: StockModel
    shapes: list[LayerShape]
    route: Route
    problem: str  # What the probe found wrong with the route, if anything.
    fingerprint: str
    unused: list[str]  # The checkpoint's tensors that the model has no use for.
    vision: VisionTower | None
    slots: WeightSlots


class _Loader:
    def __init__(
        self, config: WorkerConfig, checkpoint: Checkpoint, group: Group | None, report: Callable[[str], None]
    ) -> None:
        self._config, self._checkpoint, self._group, self._report = config, checkpoint, group, report
        self._place = group.place if group else Place()
        self._all_gather = group.all_gather if group else lambda number: [number]
        self._device = sizing.pick_device(config.device, self._place.local_rank)
        if group and self._device.type == "cuda":
            sizing.check_distinct_gpus(self._device, group.all_gather)
        self._precision = pick_precision(config, checkpoint, self._device)
        self._max_seq_len = sizing.pick_max_seq_len(config, checkpoint)
        self._max_num_tokens = sizing.pick_max_num_tokens(config, self._device, self._max_seq_len)
        check_step_size(checkpoint, self._max_seq_len, self._max_num_tokens)

    def pick_kernels(self) -> str:
        """Also checks that the model will fit in memory with them."""
        kernels, place = _pick_kernels(self._config.kernels, self._device), self._place
        if any(self._all_gather(kernels == "torch")):
            kernels = "torch"
        for_kernels = kernels in library.BUILDS
        sizing.check_model_fits(
            self._checkpoint, self._precision, for_kernels, self._device, place.size, place.local_size
        )
        self._all_gather(0)  # A barrier: no rank takes memory before all have seen how much is free.
        return kernels

    def load(self, kernels: str) -> _Loaded:
        """Loads the model, makes the route for these kernels, and probes it."""
        checkpoint, precision, group, packs = self._checkpoint, self._precision, self._group, kernels in library.BUILDS
        # A rank leaves the weights in their files until it has sharded them. It cannot where they are quantized, which
        # is too slow to repeat, nor for plain torch, which must take models whose tensors transformers converts.
        defer = group is not None and not precision.quantization and kernels != "torch"
        model, unused = load_model(checkpoint, precision, packs, self._report, defer)
        self._report("checking the model")
        digest = fingerprint(model.module, precision.dtype)
        if defer or not group:  # A rank's GPU may have no room for the whole model.
            model.module.to(self._device)
        shapes = check_layers(checkpoint, model, self._max_seq_len)
        probe, vision = Probe(model), self._find_vision_tower(model)
        if len(set(self._all_gather(int(digest[:15], 16)))) > 1:  # 15 hex digits fit an int64.
            raise LoadError(f"the ranks have different weights or settings for {self._config.model!r}")
        cuts: dict[str, sharding.Cut] = {}
        if group:
            shapes, cuts = sharding.shard(checkpoint, model, shapes, group)
            compact.read_deferred(model.module)
            if defer and not packs:
                compact.make_plain(model.module)
            model.module.to(self._device)
        slots, packer = WeightSlots(model.module, checkpoint.meta_model, precision.dtype, cuts), None
        if packs:
            packer = Packer(library.load(kernels), precision.dtype, HugePageAllocator(), slots.note_packed)

        def find_problem(route: Route) -> str:
            problem = probe.find_problem(
                route, model, shapes, precision, packer.without_rounding if packer else nullcontext
            )
            return group.first_problem(problem) if group else problem

        if kernels == "triton":
            self._report("compiling kernels")
            route, problem = self._cuda_startup().pick_route(model, shapes, precision, find_problem)
        else:
            route = StockRoute(model, TorchAttention)
            if packer:
                route = _kernel_route(packer, model, shapes, self._max_seq_len, group, self._config.deterministic)
            problem = find_problem(route)
        return _Loaded(model, shapes, route, problem, digest, unused, vision, slots)

    def finish(self, loaded: _Loaded, kernels: str, frees_windows: bool) -> Runner:
        """Makes the KV cache, and what depends on it."""
        model, route = loaded.model, loaded.route
        if loaded.unused and not self._place.rank:
            unused = _summarize(loaded.unused)
            logger.warning("%r has tensors that generating text does not use: %s", self._config.model, unused)
        if self._device.type == "cuda" and (method := self._checkpoint.quantization) and not self._place.rank:
            dtype = dtype_name(self._precision.dtype)
            logger.warning("%r is expanded to %s, since CUDA has no kernels for %s", self._config.model, dtype, method)
        release_free_memory()
        max_prompt_rows = sizing.pick_max_prompt_rows(model.vocab_size, self._device)
        groups = Groups.single(len(loaded.shapes))
        if frees_windows and not model.mixers.shapes:  # The fused routes have one block table for all layers.
            groups = group_layers(loaded.shapes, self._max_seq_len, may_split=not route.fused)
        cache = self._make_cache(route, CacheLayout(loaded.shapes, model.mixers.shapes, groups), max_prompt_rows)
        copier: Copier = PlainCopier()
        with_graphs = None
        if kernels == "triton":
            self._report("capturing CUDA graphs")
            startup = self._cuda_startup()
            copier = startup.make_copier(self._device)
            with_graphs = startup.add_graphs(route, cache, self._max_num_tokens, model.vocab_size)
        return Runner(
            route=with_graphs or route,
            cache=cache,
            copier=copier,
            kernels=kernels,
            cuda_graphs=with_graphs is not None,
            precision=self._precision,
            device=self._device,
            max_seq_len=self._max_seq_len,
            max_num_tokens=self._max_num_tokens,
            max_prompt_rows=max_prompt_rows,
            vocab_size=model.vocab_size,
            end_token_ids=model.end_token_ids,
            fingerprint=loaded.fingerprint,
            vision=loaded.vision,
            hidden_size=self._checkpoint.meta_model.get_output_embeddings().weight.shape[1],
            slots=loaded.slots,
            unused_tensors=loaded.unused,
            recapture=partial(with_graphs.recapture, cache) if with_graphs else lambda: None,
        )

    def _find_vision_tower(self, model: StockModel) -> VisionTower | None:
        if self._group or not self._checkpoint.takes_images:  # The other ranks are sent no features.
            return None
        # The C kernels leave the tower in float32. Without these instructions, torch is far slower in bfloat16.
        has_bfloat16 = "avx512bf16" in library.usable_builds()
        return VisionTower(model.module, has_bfloat16 and self._precision.dtype == torch.bfloat16 != model.dtype)

    def _make_cache(self, route: Route, layout: CacheLayout, max_prompt_rows: int) -> KvCache:
        config, device, dtype, length = self._config, self._device, self._precision.cache_dtype, self._max_seq_len
        block = layout.pick_block_size(config.kv_cache_config.tokens_per_block, dtype.itemsize, length)
        groups, step_bytes = len(layout.groups.layers), 0

        def make(blocks: int) -> KvCache:
            return KvCache(layout.shapes, blocks * groups, block, dtype, device, layout.states, layout.groups)

        if device.type == "cuda":
            self._report("measuring the memory of a step")
            sequences = config.max_batch_size
            step = largest_step(self._max_num_tokens, sequences, max_prompt_rows, length, block)
            step_bytes = measure_step_memory(route, make(1), step.in_every_group(groups), sequences)
        blocks = sizing.pick_num_blocks(
            config, layout, block, dtype, device, length, self._place.local_size, step_bytes
        )
        return make(min(self._all_gather(blocks)))

    def _cuda_startup(self) -> "CudaStartup":
        from tailrace_executor.engine.routes.cuda.startup import CudaStartup  # It needs Triton, which may be missing.

        return CudaStartup(self._config, self._max_seq_len, self._group)


def _summarize(names: list[str]) -> str:
    """Lists a few of the names, with those that differ only in a layer's number as one."""
    kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})
    return ", ".join(kinds[:4]) + (f" and others, {len(names)} in all" if len(kinds) > 4 else "")


def _pick_kernels(asked: str, device: torch.device) -> str:
    usable = ["torch"]  # The fastest comes last.
    has_triton = importlib.util.find_spec("triton") is not None
    if device.type == "cuda":
        usable += ["triton"] if has_triton else []
    elif asked == "triton" and has_triton and os.environ.get("TRITON_INTERPRET") == "1":
        return asked
    else:
        usable += library.usable_builds()
    if asked == "auto":
        return usable[-1]
    if asked not in usable:
        raise LoadError(f"kernels={asked!r} is unknown, or cannot run here on {device}; use auto, {', '.join(usable)}")
    return asked


def _kernel_route(
    packer: Packer,
    model: StockModel,
    shapes: list[LayerShape],
    max_seq_len: int,
    group: Group | None,
    deterministic: bool,
) -> Route:
    if parts := llama_layout.take_apart(model):
        return FusedRoute(packer, parts, shapes, max_seq_len, group, deterministic)

    def pack(weights: Weights) -> torch.nn.Module:
        release_free_memory()  # That of the layer before, so that the model is never in memory twice.
        return packer.pack(*weights)

    pack_experts(packer, model.module)
    model.replace_linears(pack)
    return StockRoute(model, partial(KernelAttention, packer.library), partial(KernelStates, packer.library))
