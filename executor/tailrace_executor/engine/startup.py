"""Loads the torch engine's model, on every rank, and describes the result to the worker."""

import torch

from tailrace_executor.engine.api import EngineContext, EngineInfo
from tailrace_executor.engine.model.checkpoint import TRANSFORMERS_VERSION, Checkpoint
from tailrace_executor.engine.model.precision import dtype_name
from tailrace_executor.engine.parallel import ranks
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.runner import Runner, load_runner
from tailrace_executor.engine.scheduling.block_pool import BlockPool
from tailrace_executor.engine.scheduling.window_pool import WindowPool
from tailrace_rpc.capabilities import Capability
from tailrace_rpc.v1.control_pb2 import WorkerConfig


def load_ranks(config: WorkerConfig, checkpoint: Checkpoint, context: EngineContext) -> tuple[Runner, Group | None]:
    if config.tensor_parallel_size == 1:
        return load_runner(config, checkpoint, None, context.report), None
    context.report("waiting for the other ranks")
    with ranks.lead(config, context.launch) as group:
        runner = load_runner(config, checkpoint, group, context.report)
    group.on_failure(context.fail)
    return runner, group


def make_pool(cache: KvCache, reuses_blocks: bool) -> BlockPool:
    if cache.groups.window:
        return WindowPool(
            cache.capacity, cache.tokens_per_block, reuses_blocks, cache.groups.window, cache.groups.slides
        )
    return BlockPool(cache.capacity, cache.tokens_per_block, reuses_blocks)


def describe_engine(config: WorkerConfig, runner: Runner, group: Group | None) -> EngineInfo:
    return EngineInfo(
        vocab_size=runner.vocab_size,
        max_seq_len=runner.max_seq_len,
        max_num_tokens=runner.max_num_tokens,
        tokens_per_block=runner.cache.tokens_per_block,
        num_blocks=runner.cache.capacity,
        end_token_ids=runner.end_token_ids,
        dtype=dtype_name(runner.precision.dtype),
        quantization=runner.precision.quantization,
        kv_cache_dtype=dtype_name(runner.precision.cache_dtype),
        device=str(runner.device),
        versions={"torch": str(torch.__version__), "transformers": TRANSFORMERS_VERSION},
        kernels=runner.kernels,
        fused=runner.route.fused,
        cuda_graphs=runner.cuda_graphs,
        speculation=config.speculative_config.decoding_type,
        other_pids=tuple(group.pids[1:]) if group else (),
        capabilities=_capabilities(runner),
        hidden_size=runner.hidden_size,
        deterministic=config.deterministic,
        image_token_id=runner.vision.image_token_id if runner.vision else None,
        # With tensor parallelism, other ranks are sent no adapters, and hold a part of every KV block.
        takes_adapters=not group,
        schedules_fairly=True,
        ends_at_tokenizer_eos=True,
        fingerprint="" if group else runner.fingerprint,
    )


def _capabilities(runner: Runner) -> frozenset[Capability]:
    # These two are declared by their own fields, since engines that wrap this one switch them off there.
    left_out = {Capability.ADAPTERS, Capability.KV_TRANSFER}
    if not runner.vision:
        left_out.add(Capability.IMAGES)
    return frozenset(Capability) - left_out
