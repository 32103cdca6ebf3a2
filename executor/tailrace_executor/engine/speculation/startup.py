"""Loads what a `SpeculativeConfig` asks for."""

from collections.abc import Mapping

from tailrace_executor.engine.api import EngineContext
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.runner import Runner, check_checkpoint, load_runner
from tailrace_executor.engine.sampling.sampler import SamplerState
from tailrace_executor.engine.speculation.draft_model import ModelDrafter
from tailrace_executor.engine.speculation.drafter import Drafter
from tailrace_executor.engine.speculation.lookup import LookupDrafter
from tailrace_rpc.errors import LoadError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

_MAX_PADDING = 1024  # Models with one tokenizer may pad its vocabulary differently.


def load_draft_model(config: WorkerConfig, target: Checkpoint, context: EngineContext) -> Runner | None:
    """It is never sharded. Load it before the target model, whose KV cache takes what memory is left."""
    if not (name := config.speculative_config.speculative_model):
        return None

    def report(stage: str) -> None:
        context.report(f"{stage} (the draft model)")

    own = WorkerConfig()
    own.CopyFrom(config)
    own.model, own.quantization, own.tensor_parallel_size = name, config.speculative_config.quantization, 1
    own.ClearField("revision")
    own.ClearField("deterministic")  # Drafts change no result.
    try:
        draft = Checkpoint(own, report)
        sizes = [each.meta_model.get_output_embeddings().weight.shape[0] for each in (draft, target)]
        if abs(sizes[0] - sizes[1]) > _MAX_PADDING:
            raise LoadError(
                f"it must have the model's tokenizer, but their vocabularies have {sizes[0]} and {sizes[1]} tokens"
            )
        own.max_seq_len = min(config.max_seq_len, draft.context_length or config.max_seq_len)
        heads = [each.num_layers * each.kv_heads for each in (draft, target)]
        own.kv_cache_config.free_gpu_memory_fraction *= heads[0] / sum(heads)  # Both caches then hold about as much.
        check_checkpoint(own, draft)
        return load_runner(own, draft, None, report, frees_windows=False)
    except LoadError as error:
        raise LoadError(f"speculative_model cannot be {name!r}: {error}") from error


def make_drafter(
    config: WorkerConfig,
    draft_model: Runner | None,
    samplers: Mapping[int, SamplerState],
    vocab_size: int,
    context: EngineContext,
) -> Drafter:
    if draft_model:
        return ModelDrafter(
            draft_model, samplers, vocab_size, config.kv_cache_config.enable_block_reuse, context.progress
        )
    return LookupDrafter(config.speculative_config.max_matching_ngram_size, config.speculative_config.is_use_oldest)
