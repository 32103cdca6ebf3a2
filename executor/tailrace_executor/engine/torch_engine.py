"""The default engine. Start at `TorchEngine.step`: schedule, run, sample, commit.

This module's path appears in `WorkerInfo.engine` and in tickets, so it must not move.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from tailrace_executor.engine.api import EngineContext, SequenceRequest, SleepPart, StepOutput, StepStats, WeightTensor
from tailrace_executor.engine.block_transfers import BlockTransfers
from tailrace_executor.engine.held.beams import BeamSearches
from tailrace_executor.engine.held.edits import LogitsEdits
from tailrace_executor.engine.held.forks import hold_for_forks, start_forks
from tailrace_executor.engine.images.prompts import ImagePrompts
from tailrace_executor.engine.lora.adapter_files import BaseModel
from tailrace_executor.engine.lora.adapters import Adapters
from tailrace_executor.engine.model.checkpoint import Checkpoint
from tailrace_executor.engine.packing import pack
from tailrace_executor.engine.parallel.group import Command
from tailrace_executor.engine.routes.step_input import StepInput, encode_step
from tailrace_executor.engine.runner import Runner, check_checkpoint
from tailrace_executor.engine.sampling.sampled_step import SampledStep
from tailrace_executor.engine.sampling.sampler import NO_TOKEN, Sampled, SamplerState, sample
from tailrace_executor.engine.sampling.step_logits import StepLogits
from tailrace_executor.engine.scheduling.block_pool import BlockCopy
from tailrace_executor.engine.scheduling.scheduler import Batch, Scheduler
from tailrace_executor.engine.scheduling.sequence import Chunk
from tailrace_executor.engine.speculation.costs import measure_costs
from tailrace_executor.engine.speculation.speculator import Speculator
from tailrace_executor.engine.speculation.startup import load_draft_model, make_drafter
from tailrace_executor.engine.startup import describe_engine, load_ranks, make_pool
from tailrace_executor.engine.trainable import ModelState
from tailrace_executor.engine.weights.incoming import NewWeight
from tailrace_rpc.v1.control_pb2 import WorkerConfig

logger = logging.getLogger("tailrace.engine")

P = ParamSpec("P")
T = TypeVar("T")


class TorchEngine:
    """An `Engine`, a `BlockMover` and `Trainable`, for Hugging Face models. With tensor parallelism it is rank 0."""

    @torch.no_grad()
    def __init__(self, config: WorkerConfig, context: EngineContext) -> None:
        self._config = config
        self._context = context
        context.report("reading the model's configuration")
        checkpoint = Checkpoint(config, context.report)
        check_checkpoint(config, checkpoint)
        draft_model = load_draft_model(config, checkpoint, context)
        runner, self._group = load_ranks(config, checkpoint, context)
        self._runner = runner
        self.info = describe_engine(config, runner, self._group)

        cache = runner.cache
        base = BaseModel(config.model, checkpoint.adaptable_linears(), config.lora_config.max_lora_rank)
        self._adapters = Adapters(config.lora_config, base, runner.route.pack_adapter, context.wake)
        self._pool = make_pool(cache, config.kv_cache_config.enable_block_reuse)
        self._images = ImagePrompts(runner.vision, runner.device) if runner.vision else None
        self._scheduler = Scheduler(
            self._pool,
            max_batch_size=config.max_batch_size,
            max_num_tokens=self.info.max_num_tokens,
            max_prompt_rows=runner.max_prompt_rows,
            chunked=config.enable_chunked_prefill,
            prepare=self._adapters.prepare,
            ask_for_images=self._images.features.are_ready if self._images else None,
        )
        self._transfers = BlockTransfers(cache, self._scheduler, runner.vocab_size)
        self._samplers: dict[int, SamplerState] = {}  # By sequence id.
        self._beams = BeamSearches(self._pool, self._samplers)
        self._edits = LogitsEdits(self._samplers, runner.device)
        self._speculator = self._make_speculator(draft_model) if config.HasField("speculative_config") else None
        # A draft goes on from a sequence's latest token, so it cannot be made while that is still on the device.
        self._overlaps = runner.route.takes_stand_ins and not (config.disable_overlap_scheduler or self._speculator)
        self._in_flight: SampledStep | None = None  # The step that the device may still be running.
        self._state = ModelState(checkpoint, [runner, *filter(None, [draft_model])], self._group, context.progress)
        self._is_paused, self._weight_version = False, 0
        self._next_batch = self._traced("schedule", self._scheduler.schedule)
        self._draft = self._traced("draft", self._add_drafts)
        self._run = self._traced("forward", self._run_model)
        self._pick_tokens = self._traced("sample", self._sample)
        self._encode = self._traced("encode", self._encode_slice)

    def add(self, request: SequenceRequest) -> None:
        if not self._beams.join(request):
            two_way = self._images.add(request) if self._images and request.images else ()
            self._samplers[request.id] = SamplerState(request)
            self._scheduler.add(request, two_way)

    def abort(self, sequence_id: int) -> None:
        """Frees all that a sequence holds. The engine also calls this itself, for one that has finished or failed."""
        if self._beams.leave(sequence_id):
            return
        request = self._scheduler.remove(sequence_id).request
        regions = request.context_logits, request.generation_logits
        for region in filter(None, (*regions, request.context_hidden_states, request.generation_hidden_states)):
            self._runner.copier.release(region)
        if self._in_flight:
            self._in_flight.aborted.add(sequence_id)
        self._edits.forget(sequence_id)
        if self._images:
            self._images.forget(sequence_id)
        if self._speculator:
            self._speculator.drafter.forget(sequence_id)
        self._adapters.release(sequence_id)
        self._transfers.forget(sequence_id)
        self._samplers.pop(sequence_id, None)

    @torch.inference_mode()
    def step(self) -> StepOutput:
        """Where steps overlap, this starts one batch, and gives the results of the batch before it.

        The forward pass is queued before those results are read, so the device is busy while the host deals with them.
        Sampling is queued afterwards, since penalties depend on them.
        """
        output = StepOutput(weight_version=self._weight_version)
        ran = self._go_on_from_held_logits(output)
        previous, logits = self._in_flight, None
        with previous.standing_in() if previous else nullcontext():
            batch = self._schedule(output)
            if chunks := batch.chunks:
                logits = self._unless_out_of_memory(partial(self._run, batch.copies, output.stats), chunks, output)
        if previous:
            ran = self._finish(previous, output)
            chunks = [chunk for chunk in chunks if chunk.sequence.request.id in self._samplers]  # Some have just ended.
        self._in_flight = None
        if logits and chunks:
            self._in_flight = self._unless_out_of_memory(partial(self._commit, logits, output), chunks, output)
        if self._in_flight and not self._overlaps:
            ran, self._in_flight = self._finish(self._in_flight, output), None
            for accepted in self._speculator.verify(logits, output.stats) if self._speculator and logits else ():
                self._sample_now(accepted, output)
        ran = ran + self._start_computed(batch, output)
        if self._images and self._images.features.has_work and not self._is_paused:
            self._encode(self._images, output)
        self._report(ran, output)
        return output

    def reset_prefix_cache(self) -> None:
        self._pool.reset()
        if self._images:
            self._images.features.clear()
        if self._speculator:
            self._speculator.drafter.reset_prefix_cache()

    def close(self) -> None:
        if self._group:
            self._group.close()

    @property
    def is_settled(self) -> bool:
        return not (self._in_flight or self._edits.has_lent or self._beams.can_go_on)

    def set_paused(self, paused: bool) -> None:
        self._is_paused = paused

    @torch.no_grad()
    def check_weights(self, source: Sequence[WeightTensor] | str) -> Mapping[str, NewWeight]:
        return self._state.check(source)

    @torch.no_grad()
    def update_weights(self, checked: Mapping[str, NewWeight], version: int) -> None:
        self._state.wake_up({SleepPart.WEIGHTS})
        self._forget_computed()
        self._state.update(checked)
        self._weight_version = version
        self.info = replace(self.info, fingerprint=self.info.fingerprint and self._state.fingerprint)

    @torch.no_grad()
    def sleep(self, parts: Set[SleepPart]) -> None:
        if SleepPart.KV_CACHE in parts:
            self._forget_computed()
        self._state.sleep(parts)

    @torch.no_grad()
    def wake_up(self, parts: Set[SleepPart]) -> None:
        self._state.wake_up(parts)

    def export_size(self, tokens: int) -> int:
        return self._transfers.size(tokens)

    @torch.inference_mode()
    def export_blocks(self, sequence_id: int, start: int, data: memoryview) -> None:
        self._transfers.export_blocks(sequence_id, start, data)

    @torch.inference_mode()
    def import_blocks(self, sequence_id: int, data: memoryview) -> None:
        self._transfers.import_blocks(sequence_id, data)

    @torch.inference_mode()
    def _make_speculator(self, draft_model: Runner | None) -> Speculator:
        config, info = self._config.speculative_config, self.info
        self._context.report("timing steps, for speculative decoding")
        drafter = make_drafter(self._config, draft_model, self._samplers, info.vocab_size, self._context)
        costs = measure_costs(self._forward, self._runner.cache, info.max_seq_len)
        return Speculator(config, drafter, costs, self._pool, self._samplers, info.vocab_size)

    def _forget_computed(self) -> None:
        assert self._is_paused and self.is_settled
        self._scheduler.preempt_all()
        if self._speculator:
            for sequence_id in self._samplers:
                self._speculator.drafter.forget(sequence_id)
        if self._images:
            self._images.features.reset()
        self.reset_prefix_cache()

    def _go_on_from_held_logits(self, output: StepOutput) -> list[Chunk]:
        """Gives beams and edited sequences their tokens, so that they can be scheduled. Returns the chunks that ran."""
        if not (self._beams.can_go_on or self._edits.can_go_on):
            return []
        # This reads the device, and may need results of the step in flight, so that step is finished first.
        ran = self._finish(self._in_flight, output) if self._in_flight else []
        self._in_flight = None
        for sequence_id in self._beams.go_on(output):
            self.abort(sequence_id)
        if logits := self._edits.take_edited():
            # These were committed when they ran, and their sequences may have been preempted since.
            start = partial(SampledStep, logits=logits, pick=self._pick_tokens, copier=self._runner.copier)
            if sampled := self._unless_out_of_memory(start, logits.chunks, output):
                self._append_tokens(sampled, output)
        return ran

    def _schedule(self, output: StepOutput) -> Batch:
        """Picks the step's chunks, and adds to the output what scheduling alone decides."""
        batch = Batch() if self._is_paused else self._next_batch()
        output.started, output.wanted, output.stats.preempted = batch.started, batch.wanted, batch.preempted
        has_other_work = self._in_flight or self._transfers.has_imports or self._adapters.failed
        output.blocked = not (batch.chunks or batch.forks or batch.preempted or has_other_work)
        for sequence_id, error in list(self._adapters.failed.items()):
            self._fail(sequence_id, error, output)
        batch.chunks.sort(key=lambda chunk: chunk.sequence.table.adapter)  # An adapter's rows must be adjacent.
        return batch

    def _encode_slice(self, images: ImagePrompts, output: StepOutput) -> None:
        output.blocked = False
        for sequence_id, error in images.features.encode_slice().items():
            self._fail(sequence_id, error, output)

    def _add_drafts(self, speculator: Speculator, stats: StepStats, chunks: list[Chunk]) -> None:
        """Drafts get what the chunks leave of the step's tokens, and of its rows for prompts' logits."""
        tokens = self.info.max_num_tokens - sum(chunk.stop - chunk.start for chunk in chunks)
        rows = self._runner.max_prompt_rows - sum(chunk.logit_count for chunk in chunks if chunk.has_prompt_logits)
        speculator.add_drafts(chunks, min(tokens, rows), stats)

    def _run_model(self, copies: list[BlockCopy], stats: StepStats, chunks: list[Chunk]) -> StepLogits:
        if self._speculator:
            self._draft(self._speculator, stats, chunks)
        step = pack(chunks, self._pool, self._adapters, self._in_flight.tokens if self._in_flight else None)
        if self._images:
            step = self._images.add_to_step(step, chunks)
        logits = StepLogits(chunks)
        hidden = logits.reserve_hidden(len(step.logit_rows), self.info.hidden_size, self._runner.device)
        if hidden is not None:
            step = step._replace(hidden_states=hidden)
        if self._runner.route.fills_logit_outputs:
            step = step._replace(logit_outputs=logits.reserve_outputs())
        else:
            logits.announce_to(self._runner.copier)
        logits.computed = self._forward(step, copies)
        return logits

    def _forward(self, step: StepInput, copies: Collection[BlockCopy] = ()) -> Tensor:
        if self._group:
            self._group.broadcast([Command.STEP, *encode_step(step, copies)])
        self._runner.cache.copy(copies)
        return self._runner.route.forward(self._runner.cache, step, self._context.progress)

    def _sample(self, logits: Tensor, chunks: list[Chunk]) -> Sampled:
        return sample(logits, [self._samplers[chunk.sequence.request.id] for chunk in chunks])

    def _commit(self, logits: StepLogits, output: StepOutput, chunks: list[Chunk]) -> SampledStep:
        """Queues the sampling, and marks the chunks as computed: the device runs any later step after this one."""
        sampled = SampledStep(chunks, logits, self._pick_tokens, self._runner.copier)
        for chunk in chunks:
            self._scheduler.commit(chunk)
            if (request := chunk.sequence.request).keep_blocks and chunk.is_last:
                self._transfers.keep_logits(request.id, logits.of_chunk(chunk)[-1])
                self._scheduler.keep(request.id)  # At once, or it could be preempted before its token is read.
        hold_for_forks(self._scheduler.shared_prompts, sampled, logits)
        self._beams.hold(chunks, logits)
        self._edits.hold(chunks, logits, output)
        return sampled

    def _finish(self, sampled: SampledStep, output: StepOutput) -> list[Chunk]:
        """Waits for a step, and gives its results and its stats. Returns its chunks."""
        chunks = sampled.chunks
        _count_chunks(chunks, output.stats)
        self._append_tokens(sampled, output)
        return chunks

    def _append_tokens(self, sampled: SampledStep, output: StepOutput) -> None:
        """Also retires the sequences that have finished."""
        for sequence, token in sampled.read(output):
            request = sequence.request
            if token == NO_TOKEN:
                self._fail(request.id, self._samplers[request.id].failure(), output)
                continue
            if not sequence.generated:
                output.prefilled[request.id] = sequence.cached_tokens or 0
            self._samplers[request.id].accept(token)
            sequence.tokens.append(token)
            output.ids.append(request.id)
            output.tokens.append(token)
            is_end_token = token in request.end_token_ids
            if is_end_token or sequence.generated == request.max_tokens:
                output.finished[request.id] = token if is_end_token else None
                if not request.keep_blocks:
                    self.abort(request.id)

    def _start_computed(self, batch: Batch, output: StepOutput) -> list[Chunk]:
        """A prompt that another worker or output computed comes with its logits, so it skips straight to sampling."""
        if rows := self._transfers.take_imports() | start_forks(batch.forks, output):
            self._sample_now(StepLogits.of_held(rows), output)
        return list(rows)

    def _sample_now(self, logits: StepLogits, output: StepOutput) -> None:
        if sampled := self._unless_out_of_memory(partial(self._commit, logits, output), logits.chunks, output):
            self._append_tokens(sampled, output)

    def _report(self, ran: list[Chunk], output: StepOutput) -> None:
        """Adds the step's KV events, and the stats that describe the engine after it."""
        pool, scheduler, stats = self._pool, self._scheduler, output.stats
        output.kv_events = pool.take_events()
        stats.active, stats.queued = len(scheduler.running) + len(scheduler.receiving), len(scheduler.waiting)
        stats.used_blocks, stats.new_blocks = pool.used_blocks, pool.new_blocks
        stats.reused_blocks, stats.missed_blocks = pool.reused_blocks, pool.missed_blocks
        if self._runner.device.type == "cuda":
            stats.device_memory = torch.cuda.memory_reserved(self._runner.device)
        if self._config.enable_iter_req_stats:
            stats.sequences = scheduler.states(ran)
        if not (stats.active or scheduler.kept or scheduler.shared_prompts):
            pool.check_idle()

    def _unless_out_of_memory(
        self, part: Callable[[list[Chunk]], T], chunks: list[Chunk], output: StepOutput
    ) -> T | None:
        """Runs a part of a step. Running out of memory fails only these chunks; other errors end the worker."""
        try:
            return part(chunks)
        except (RuntimeError, MemoryError) as error:
            # torch's CPU allocator raises a plain RuntimeError.
            is_oom = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
            if not is_oom or self._group:  # The other ranks are partway through the step, and cannot abandon it.
                raise
            logger.warning("a step ran out of memory: %s", error)
            for sequence_id in {chunk.sequence.request.id for chunk in chunks}:
                self._fail(
                    sequence_id, MemoryError(f"a step ran out of memory; lower max_num_tokens ({error})"), output
                )
            return None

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


def _count_chunks(chunks: list[Chunk], stats: StepStats) -> None:
    prefill_sizes = [chunk.stop - chunk.start for chunk in chunks if not chunk.is_decode]
    stats.context_sequences, stats.context_tokens = len(prefill_sizes), sum(prefill_sizes)
    stats.generation_sequences = len(chunks) - len(prefill_sizes)
