"""The default engine. Start at `TorchEngine.step`: schedule, run, sample, commit.

This module's path appears in `WorkerInfo.engine` and in tickets, so it must not move.
"""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from tailrace_executor.engine.api import EngineContext, EngineInfo, SequenceRequest, StepOutput, StepStats
from tailrace_executor.engine.block_transfers import BlockTransfers
from tailrace_executor.engine.lora.adapter_files import BaseModel
from tailrace_executor.engine.lora.adapters import Adapters
from tailrace_executor.engine.model import sizing
from tailrace_executor.engine.model.checkpoint import TRANSFORMERS_VERSION, Checkpoint
from tailrace_executor.engine.model.precision import dtype_name
from tailrace_executor.engine.parallel import ranks
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.routes.step_input import AdapterRows, Span, StepInput, encode_step
from tailrace_executor.engine.runner import Runner, check_checkpoint, load_runner
from tailrace_executor.engine.sampling.logprobs import write_generation_logprobs, write_prompt_logprobs
from tailrace_executor.engine.sampling.sampler import NO_TOKEN, SamplerState, sample
from tailrace_executor.engine.sampling.step_logits import StepLogits
from tailrace_executor.engine.scheduling.block_pool import BlockPool
from tailrace_executor.engine.scheduling.scheduler import Batch, Scheduler
from tailrace_executor.engine.scheduling.sequence import Chunk
from tailrace_rpc.capabilities import Capability
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

logger = logging.getLogger("tailrace.engine")

P = ParamSpec("P")
T = TypeVar("T")

# The most prompt logits that one step computes. A long prompt's logits reach shared memory in pieces of this size.
_PROMPT_LOGITS_BYTES = 64 << 20


class TorchEngine:
    """An `Engine` and a `BlockMover`, for Hugging Face models. With tensor parallelism it is rank 0."""

    @torch.no_grad()
    def __init__(self, config: WorkerConfig, context: EngineContext) -> None:
        self._config = config
        self._context = context
        context.report("reading the model's configuration")
        checkpoint = Checkpoint(config, context.report)
        runner, self._group = _load(config, checkpoint, context)
        self._runner = runner
        self.info = _describe_engine(config, runner, self._group)

        cache = runner.cache
        base = BaseModel(config.model, checkpoint.adaptable_linears(), config.lora_config.max_lora_rank)
        self._adapters = Adapters(config.lora_config, base, runner.route.pack_adapter, context.wake)
        self._pool = BlockPool(cache.num_blocks, cache.tokens_per_block, config.kv_cache_config.enable_block_reuse)
        self._scheduler = Scheduler(
            self._pool,
            max_batch_size=config.max_batch_size,
            max_num_tokens=self.info.max_num_tokens,
            max_prompt_rows=max(_PROMPT_LOGITS_BYTES // (4 * runner.vocab_size), 1),
            chunked=config.enable_chunked_prefill,
            prepare=self._adapters.prepare,
        )
        self._transfers = BlockTransfers(cache, self._scheduler, runner.vocab_size)
        self._samplers: dict[int, SamplerState] = {}  # By sequence id.
        self._next_batch = self._traced("schedule", self._scheduler.schedule)
        self._run = self._traced("forward", self._run_model)
        self._pick_tokens = self._traced("sample", sample)

    def add(self, request: SequenceRequest) -> None:
        self._samplers[request.id] = SamplerState(request)
        self._scheduler.add(request)

    def abort(self, sequence_id: int) -> None:
        """Frees all that a sequence holds. The engine also calls this itself, for one that has finished or failed."""
        self._scheduler.remove(sequence_id)
        self._adapters.release(sequence_id)
        self._transfers.forget(sequence_id)
        self._samplers.pop(sequence_id, None)

    @torch.inference_mode()
    def step(self) -> StepOutput:
        batch, output = self._schedule()
        if batch.chunks:
            try:
                logits = self._run(batch.chunks)
                tokens = self._sample(batch.chunks, logits, output)
            except (RuntimeError, MemoryError) as error:
                self._fail_if_out_of_memory(batch.chunks, error, output)
            else:
                self._commit(batch.chunks, tokens, output)
        self._start_imported(batch, output)
        self._report(batch, output)
        return output

    def reset_prefix_cache(self) -> None:
        self._pool.reset()

    def close(self) -> None:
        if self._group:
            self._group.close()

    def export_size(self, tokens: int) -> int:
        return self._transfers.size(tokens)

    @torch.inference_mode()
    def export_blocks(self, sequence_id: int, start: int, data: memoryview) -> None:
        self._transfers.export_blocks(sequence_id, start, data)

    @torch.inference_mode()
    def import_blocks(self, sequence_id: int, data: memoryview) -> None:
        self._transfers.import_blocks(sequence_id, data)

    def _schedule(self) -> tuple[Batch, StepOutput]:
        """Picks the step's chunks, and begins its output with what scheduling alone decides."""
        batch = self._next_batch()
        batch.chunks.sort(key=lambda chunk: chunk.sequence.table.adapter)  # An adapter's rows must be adjacent.
        output = StepOutput(started=batch.started, wanted=batch.wanted, stats=_batch_stats(batch))
        output.blocked = not (batch.chunks or batch.preempted or self._transfers.has_imports or self._adapters.failed)
        for sequence_id, error in list(self._adapters.failed.items()):
            self._fail(sequence_id, error, output)
        return batch, output

    def _run_model(self, chunks: list[Chunk]) -> StepLogits:
        route, step, logits = self._runner.route, self._pack(chunks), StepLogits(chunks)
        if self._group:
            self._group.broadcast(encode_step(step))
        if route.fused:
            step = step._replace(logit_outputs=logits.reserve_outputs())
        logits.computed = route.forward(self._runner.cache, step, self._context.progress)
        return logits

    def _pack(self, chunks: list[Chunk]) -> StepInput:
        tokens: list[int] = []
        logit_rows: list[int] = []
        adapter_rows: list[AdapterRows] = []
        for sequence, start, stop, logit_count in chunks:
            first_row = len(tokens)
            tokens += sequence.tokens[start:stop]
            logit_rows += range(len(tokens) - logit_count, len(tokens))
            if sequence.table.adapter:
                weights = self._adapters.weights(sequence.request.id)
                if adapter_rows and adapter_rows[-1].weights is weights:  # Extend the previous chunk's range.
                    first_row = adapter_rows.pop().start
                adapter_rows.append(AdapterRows(weights, first_row, len(tokens)))
        spans = [Span(chunk.start, chunk.stop, chunk.sequence.table.blocks) for chunk in chunks]
        return StepInput(tokens, spans, logit_rows, adapter_rows)

    def _sample(self, chunks: list[Chunk], logits: StepLogits, output: StepOutput) -> dict[int, int]:
        """Returns the new tokens by sequence id, and writes out the logits and logprobs that requests asked for."""
        requests = [chunk.sequence.request for chunk in chunks if chunk.samples]
        tokens: dict[int, int] = {}
        if requests:
            last_rows = logits.last_rows()
            picked = self._pick_tokens(last_rows, [self._samplers[request.id] for request in requests])
            write_generation_logprobs(requests, last_rows, picked, output)
            for row, request in enumerate(requests):
                tokens[request.id] = picked[row]
                if request.generation_logits is not None:
                    logits.deliver(request.generation_logits, last_rows[row : row + 1])
                if request.keep_blocks:
                    self._transfers.keep_logits(request.id, last_rows[row])
        for index, chunk in enumerate(chunks):
            if chunk.logit_count and not chunk.sequence.generated:
                logits.deliver(chunk.sequence.request.context_logits, logits.of_chunk(index))
                write_prompt_logprobs(chunk, logits.of_chunk(index), tokens, output)
        return tokens

    def _commit(self, chunks: list[Chunk], tokens: dict[int, int], output: StepOutput) -> None:
        """Marks the chunks as computed, appends the new tokens, and retires the sequences that have finished."""
        for chunk in chunks:
            sequence, request = chunk.sequence, chunk.sequence.request
            token = tokens.get(request.id)
            if token == NO_TOKEN:
                cause = "the logits are not finite, or bad_token_ids and min_tokens ban them all"
                self._fail(request.id, RequestError(f"no token can be chosen: {cause}"), output)
                continue
            self._scheduler.commit(chunk)
            if token is None:  # A prefill chunk, with more to come.
                continue
            if not sequence.generated:
                output.prefilled[request.id] = sequence.cached_tokens or 0
            sequence.tokens.append(token)
            output.ids.append(request.id)
            output.tokens.append(token)
            is_end_token = token in request.end_token_ids
            if is_end_token or sequence.generated == request.max_tokens:
                output.finished[request.id] = token if is_end_token else None
                if request.keep_blocks:
                    self._scheduler.keep(request.id)
                else:
                    self.abort(request.id)

    def _start_imported(self, batch: Batch, output: StepOutput) -> None:
        """Prompts that another worker computed arrive with their logits, so they skip straight to sampling."""
        for chunk, rows in self._transfers.take_imports():
            logits = StepLogits([chunk])
            logits.computed = rows
            batch.chunks.append(chunk)
            self._commit([chunk], self._sample([chunk], logits, output), output)

    def _report(self, batch: Batch, output: StepOutput) -> None:
        """Adds the step's KV events, and the stats that describe the engine after it."""
        pool, scheduler, stats = self._pool, self._scheduler, output.stats
        output.kv_events = pool.take_events()
        stats.active, stats.queued = len(scheduler.running) + len(scheduler.receiving), len(scheduler.waiting)
        stats.used_blocks, stats.new_blocks = pool.used_blocks, pool.new_blocks
        stats.reused_blocks, stats.missed_blocks = pool.reused_blocks, pool.missed_blocks
        if self._runner.device.type == "cuda":
            stats.device_memory = torch.cuda.memory_reserved(self._runner.device)
        if self._config.enable_iter_req_stats:
            stats.sequences = scheduler.states(batch)
        if not (stats.active or scheduler.kept):
            pool.check_idle()

    def _fail_if_out_of_memory(self, chunks: list[Chunk], error: Exception, output: StepOutput) -> None:
        """Running out of memory fails only the step's sequences. Any other error is raised, and ends the worker."""
        # torch's CPU allocator raises a plain RuntimeError.
        out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
        if not out_of_memory or self._group:  # The other ranks are partway through the step, and cannot abandon it.
            raise error
        logger.warning("a step ran out of memory: %s", error)
        for chunk in chunks:
            failure = MemoryError(f"a step ran out of memory; lower max_num_tokens ({error})")
            self._fail(chunk.sequence.request.id, failure, output)

    def _fail(self, sequence_id: int, error: BaseException, output: StepOutput) -> None:
        output.failed[sequence_id] = error
        self.abort(sequence_id)

    def _traced(self, name: str, function: Callable[P, T]) -> Callable[P, T]:
        """With a timeline on, calls of the result show in it under `name`."""
        if self._context.trace is None:
            return function
        if self._runner.device.type == "cuda":
            function = torch.cuda.nvtx.range(name)(function)
        return self._context.trace(name, function)


def _load(config: WorkerConfig, checkpoint: Checkpoint, context: EngineContext) -> tuple[Runner, Group | None]:
    check_checkpoint(config, checkpoint)
    if config.tensor_parallel_size == 1:
        return load_runner(config, checkpoint, None, context.report), None
    context.report("waiting for the other ranks")
    with ranks.lead(config, context.launch) as group:
        runner = load_runner(config, checkpoint, group, context.report)
    group.on_failure(context.fail)
    return runner, group


def _describe_engine(config: WorkerConfig, runner: Runner, group: Group | None) -> EngineInfo:
    return EngineInfo(
        vocab_size=runner.vocab_size,
        max_seq_len=runner.max_seq_len,
        max_num_tokens=sizing.pick_max_num_tokens(config, runner.device, runner.max_seq_len),
        tokens_per_block=runner.cache.tokens_per_block,
        num_blocks=runner.cache.num_blocks,
        end_token_ids=runner.end_token_ids,
        dtype=dtype_name(runner.precision.dtype),
        quantization=runner.precision.quantization,
        kv_cache_dtype=dtype_name(runner.precision.cache_dtype),
        device=str(runner.device),
        versions={"torch": str(torch.__version__), "transformers": TRANSFORMERS_VERSION},
        kernels=runner.kernels,
        fused=runner.route.fused,
        other_pids=tuple(group.pids[1:]) if group else (),
        # Two capabilities are declared by their own fields, since engines that wrap this one switch them off there.
        # Tensor parallelism has neither: other ranks are sent no adapters, and hold a part of every KV block.
        capabilities=frozenset(Capability) - {Capability.ADAPTERS, Capability.KV_TRANSFER},
        takes_adapters=not group,
        schedules_fairly=True,
        ends_at_tokenizer_eos=True,
        fingerprint="" if group else runner.fingerprint,
    )


def _batch_stats(batch: Batch) -> StepStats:
    prefill_sizes = [chunk.stop - chunk.start for chunk in batch.chunks if not chunk.is_decode]
    return StepStats(
        context_sequences=len(prefill_sizes),
        generation_sequences=len(batch.chunks) - len(prefill_sizes),
        context_tokens=sum(prefill_sizes),
        preempted=batch.preempted,
    )
