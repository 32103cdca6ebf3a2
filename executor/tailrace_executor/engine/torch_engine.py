"""The default engine. A step is: schedule, run the model, sample, and note what happened."""

import contextlib
import logging
from collections.abc import Callable
from itertools import accumulate
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from tailrace_executor.engine.api import (
    EngineContext,
    EngineInfo,
    SequenceRequest,
    StepOutput,
    StepStats,
)
from tailrace_executor.engine.lora.adapter_files import Base
from tailrace_executor.engine.lora.adapters import Adapters
from tailrace_executor.engine.model import checkpoint as hf
from tailrace_executor.engine.model import sizing
from tailrace_executor.engine.parallel import ranks
from tailrace_executor.engine.routes.kv_cache import Adapted, Packed, Span
from tailrace_executor.engine.runner import check_checkpoint, load_runner
from tailrace_executor.engine.sampling.sampler import NO_TOKEN, SamplerState, sample
from tailrace_executor.engine.sampling.scores import hand_out_context, hand_out_generation
from tailrace_executor.engine.scheduling.block_pool import BlockPool
from tailrace_executor.engine.scheduling.scheduler import Batch, Chunk, Scheduler
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.control_pb2 import WorkerConfig

logger = logging.getLogger("tailrace.engine")

P = ParamSpec("P")
T = TypeVar("T")

_PROMPT_LOGITS_BYTES = 64 << 20  # In one step, so that a long prompt needs no second full copy.


class TorchEngine:
    @torch.no_grad()
    def __init__(self, config: WorkerConfig, context: EngineContext) -> None:
        self._config = config
        self._context = context
        context.report("reading the model's configuration")
        check_checkpoint(config, checkpoint := hf.Checkpoint(config))
        with contextlib.ExitStack() as stack:
            self._group = None
            if config.tensor_parallel_size > 1:
                context.report("waiting for the other ranks")
                self._group = stack.enter_context(ranks.lead(config, context.launch))
            self._runner = runner = load_runner(config, checkpoint, self._group, context.report)
        if self._group:
            self._group.ending.add_done_callback(lambda end: context.fail(cause) if (cause := end.result()) else None)
        dtype, device, max_seq_len, self._cache = runner.dtype, runner.device, runner.max_seq_len, runner.cache
        num_blocks, block_size = self._cache.num_blocks, self._cache.tokens_per_block
        max_num_tokens = sizing.pick_max_num_tokens(config, device, max_seq_len)
        self._pool = BlockPool(num_blocks, block_size, config.kv_cache_config.enable_block_reuse)
        prompt_rows = max(_PROMPT_LOGITS_BYTES // (4 * runner.vocab_size), 1)
        base = Base(config.model, checkpoint.adaptable_linears(), config.lora_config.max_lora_rank)
        self._adapters = Adapters(config.lora_config, base, runner.forward.pack_adapter, context.wake)
        budgets = (config.max_batch_size, max_num_tokens, prompt_rows)
        self._scheduler = Scheduler(self._pool, *budgets, config.enable_chunked_prefill, self._adapters.prepare)
        self._samplers: dict[int, SamplerState] = {}
        # The logits of a prompt's last position travel with its blocks. These are leaving, and have arrived.
        self._kept_logits: dict[int, Tensor] = {}
        self._received_logits: dict[int, Tensor] = {}
        self._schedule = self._traced("schedule", self._scheduler.schedule)
        self._logits = self._traced("forward", self._forward)
        self._sample = self._traced("sample", sample)
        self.info = EngineInfo(
            vocab_size=runner.vocab_size,
            max_seq_len=max_seq_len,
            max_num_tokens=max_num_tokens,
            tokens_per_block=block_size,
            num_blocks=num_blocks,
            end_token_ids=runner.end_token_ids,
            dtype=sizing.dtype_name(dtype),
            device=str(device),
            versions={"torch": str(torch.__version__), "transformers": hf.VERSION},
            kernels=runner.kernels,
            fused=runner.fused,
            other_pids=tuple(self._group.pids[1:]) if self._group else (),
            fingerprint="" if self._group else runner.fingerprint,
            takes_adapters=not self._group,
        )

    def add(self, request: SequenceRequest) -> None:
        self._scheduler.add(request)

    def abort(self, sequence_id: int) -> None:
        self._scheduler.remove(sequence_id)
        self._adapters.release(sequence_id)
        for held in (self._samplers, self._kept_logits, self._received_logits):
            held.pop(sequence_id, None)

    def reset_prefix_cache(self) -> None:
        self._pool.reset()

    def close(self) -> None:
        if self._group:
            self._group.close()

    def export_size(self, tokens: int) -> int:
        return 4 * self.info.vocab_size + tokens * self._cache.token_bytes

    @torch.inference_mode()
    def export_blocks(self, sequence_id: int, start: int, data: memoryview) -> None:
        sequence, (logits, blocks) = self._scheduler.kept[sequence_id], self._split(data)
        logits.copy_(self._kept_logits[sequence_id])
        self._cache.export(Span(start, sequence.prompt_length, sequence.table.blocks), blocks)

    @torch.inference_mode()
    def import_blocks(self, sequence_id: int, data: memoryview) -> None:
        sequence, (logits, blocks) = self._scheduler.receiving[sequence_id], self._split(data)
        self._cache.restore(Span(sequence.computed, sequence.prompt_length, sequence.table.blocks), blocks)
        self._received_logits[sequence_id] = logits.to(self._runner.device, copy=True)

    @torch.inference_mode()
    def step(self) -> StepOutput:
        batch = self._schedule()
        output = StepOutput(started=batch.started, wanted=batch.wanted, stats=_count(batch))
        output.blocked = not (batch.chunks or batch.preempted or self._received_logits or self._adapters.failed)
        for number, refusal in list(self._adapters.failed.items()):
            output.failed[number] = refusal
            self.abort(number)
        batch.chunks.sort(key=lambda chunk: chunk.sequence.table.adapter)  # An adapter's rows go together.
        for number in batch.started:
            sequence = self._scheduler.running.get(number) or self._scheduler.receiving[number]
            self._samplers[number] = SamplerState(sequence.request)
        if batch.chunks:
            try:
                tokens = self._choose(batch.chunks, self._logits(batch.chunks), output)
            except (RuntimeError, MemoryError) as error:
                if self._group or not _is_out_of_memory(error):  # Ranks cannot take half a step back.
                    raise
                logger.warning("a step ran out of memory: %s", error)
                for chunk in batch.chunks:
                    self._fail(
                        chunk,
                        MemoryError(f"a step ran out of memory; lower max_num_tokens ({error})"),
                        output,
                    )
            else:
                for chunk in batch.chunks:
                    self._commit(chunk, tokens.get(chunk.sequence.request.id), output)
        while self._received_logits:
            number, logits = self._received_logits.popitem()
            batch.chunks.append(chunk := self._scheduler.receive(number))
            self._commit(chunk, self._choose([chunk], logits[None], output)[number], output)
        self._describe(batch, output)
        return output

    def _split(self, data: memoryview) -> tuple[Tensor, Tensor]:
        whole, row = torch.frombuffer(data, dtype=torch.uint8), self.export_size(0)
        return whole[:row].view(torch.float32), whole[row:]

    def _traced(self, name: str, function: Callable[P, T]) -> Callable[P, T]:
        if self._context.trace is None:
            return function
        if self._runner.device.type == "cuda":
            function = torch.cuda.nvtx.range(name)(function)
        return self._context.trace(name, function)

    def _choose(self, chunks: list[Chunk], logits: Tensor, output: StepOutput) -> dict[int, int]:
        """Hands out the chunks' logits and logprobs, and returns the sampled tokens."""
        ends = list(accumulate(chunk.rows for chunk in chunks))
        sampling = [(chunk.sequence.request, end - 1) for chunk, end in zip(chunks, ends, strict=True) if chunk.samples]
        tokens: dict[int, int] = {}
        if sampling:
            last = logits if len(sampling) == len(logits) else logits[[row for _, row in sampling]]
            requests = [request for request, _ in sampling]
            picked = self._sample(last, [self._samplers[request.id] for request in requests])
            tokens = {request.id: token for request, token in zip(requests, picked, strict=True)}
            hand_out_generation(requests, last, picked, output)
            self._kept_logits |= {each.id: last[row].clone() for row, each in enumerate(requests) if each.keep_blocks}
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.rows and not chunk.sequence.generated:
                hand_out_context(chunk, logits[end - chunk.rows : end], tokens, output)
        return tokens

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        tokens: list[int] = []
        rows: list[int] = []
        adapted: list[Adapted] = []
        for sequence, start, stop, wanted in chunks:
            if sequence.table.adapter:
                weights = self._adapters.weights(sequence.request.id)
                first = adapted.pop().start if adapted and adapted[-1].weights is weights else len(tokens)
                adapted.append(Adapted(weights, first, len(tokens) + stop - start))
            tokens += sequence.tokens[start:stop]
            rows += range(len(tokens) - wanted, len(tokens))
        spans = [Span(chunk.start, chunk.stop, chunk.sequence.table.blocks) for chunk in chunks]
        packed = Packed(tokens, spans, rows, adapted)
        if self._group:
            self._group.send_step(packed)
        return self._runner.forward(self._cache, packed, self._context.progress)

    def _commit(self, chunk: Chunk, token: int | None, output: StepOutput) -> None:
        sequence, request = chunk.sequence, chunk.sequence.request
        if token == NO_TOKEN:
            cause = "no token can be chosen: the logits are not finite, or bad_token_ids and min_tokens ban them all"
            self._fail(chunk, RequestError(cause), output)
            return
        self._scheduler.commit(chunk)
        if token is None:
            return
        if not sequence.generated:
            output.prefilled[request.id] = sequence.cached_tokens or 0
        sequence.tokens.append(token)
        output.ids.append(request.id)
        output.tokens.append(token)
        if token in request.end_token_ids or sequence.generated == request.max_tokens:
            output.finished[request.id] = token if token in request.end_token_ids else None
            (self._scheduler.keep if request.keep_blocks else self.abort)(request.id)

    def _fail(self, chunk: Chunk, error: BaseException, output: StepOutput) -> None:
        output.failed[chunk.sequence.request.id] = error
        self.abort(chunk.sequence.request.id)

    def _describe(self, batch: Batch, output: StepOutput) -> None:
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


def _count(batch: Batch) -> StepStats:
    context = [chunk.stop - chunk.start for chunk in batch.chunks if not chunk.is_decode]
    return StepStats(
        context_sequences=len(context),
        generation_sequences=len(batch.chunks) - len(context),
        context_tokens=sum(context),
        preempted=batch.preempted,
    )


def _is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
