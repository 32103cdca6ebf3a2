"""Loads a model, and picks the fastest way to run it that gives the stock model's answers."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace_executor.engine import hf, sizing
from tailrace_executor.engine.attention import Forward, KvCache, LayerShape, Packed, PagedAttention, Span
from tailrace_executor.engine.kernels import library
from tailrace_executor.engine.kernels.attention import KernelAttention
from tailrace_executor.engine.kernels.decoder import FusedDecoder
from tailrace_executor.engine.kernels.linear import PackedLinear
from tailrace_executor.engine.model_check import Probe, check_config, check_layers
from tailrace_executor.memory import release_free_memory
from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

logger = logging.getLogger("tailrace.engine")


@dataclass(frozen=True)
class Runner:
    forward: Forward
    kernels: str
    shapes: list[LayerShape]
    dtype: torch.dtype
    device: torch.device
    max_seq_len: int
    vocab_size: int
    end_token_ids: tuple[int, ...]

    @property
    def fused(self) -> bool:
        return isinstance(self.forward, FusedDecoder)


def load_runner(config: WorkerConfig, report: Callable[[str], None]) -> Runner:
    report("reading the model's configuration")
    checkpoint = hf.Checkpoint(config)
    device = sizing.pick_device(config.device)
    dtype = sizing.pick_dtype(config.dtype, checkpoint, device)
    max_seq_len = sizing.pick_max_seq_len(config, checkpoint)
    check_config(checkpoint, max_seq_len)
    kernels = _pick_kernels(config.kernels, dtype, device)
    sizing.check_fits(f"the model in {sizing.dtype_name(dtype)}", checkpoint.parameters * dtype.itemsize, device)
    while True:
        model = checkpoint.load(dtype, device, report)
        report("checking the model")
        shapes = check_layers(checkpoint, model, max_seq_len)
        probe = Probe(model, shapes)
        forward = _route(model, shapes, kernels)
        if not (problem := probe.problem(forward)):
            release_free_memory()
            return Runner(forward, kernels, shapes, dtype, device, max_seq_len, model.vocab_size, model.end_token_ids)
        if kernels == "torch":
            raise checkpoint.refusal(problem)
        if config.kernels != "auto":
            raise LoadError(f"{config.model!r} does not run with kernels={kernels!r}: {problem}")
        logger.warning("%r runs on plain torch, since with the %s kernels %s", config.model, kernels, problem)
        kernels = "torch"
        del model, forward  # Packing has used its weights up.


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


def _route(model: hf.Model, shapes: list[LayerShape], kernels: str) -> Forward:
    attention: Callable[[KvCache, Sequence[Span], Callable[[], None]], hf.Attend] = PagedAttention
    if kernels == "triton":
        from tailrace_executor.engine.kernels.triton_attention import TritonAttention

        attention = TritonAttention
    elif kernels != "torch":
        build = library.load(kernels)
        if parts := model.take_apart():
            return FusedDecoder(build, parts, shapes)
        model.replace_linears(lambda weights: PackedLinear(build, *weights))
        attention = functools.partial(KernelAttention, build)

    def forward(cache: KvCache, packed: Packed, progress: Callable[[], None]) -> Tensor:
        return model.forward(packed.tokens, packed.positions(), packed.rows, attention(cache, packed.spans, progress))

    return forward
