"""The default engine. A step is: schedule, run the model, sample, and note what happened."""

import logging
from collections.abc import Callable
from itertools import accumulate
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from tailrace_executor.engine import hf, sizing
from tailrace_executor.engine.api import (
    EngineContext,
    EngineInfo,
    LogitsRows,
    SequenceRequest,
    StepOutput,
    StepStats,
)
from tailrace_executor.engine.attention import KvCache, Packed, Span
from tailrace_executor.engine.block_pool import BlockPool
from tailrace_executor.engine.runner import load_runner
from tailrace_executor.engine.sampler import NO_TOKEN, SamplerState, as_logprobs, sample, score
from tailrace_executor.engine.scheduler import Batch, Chunk, Scheduler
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
        self._runner = runner = load_runner(config, context.report)
        shapes, dtype, device, max_seq_len = runner.shapes, runner.dtype, runner.device, runner.max_seq_len
        block_size = config.kv_cache_config.tokens_per_block
        num_blocks = sizing.pick_num_blocks(config, shapes, dtype, device, max_seq_len)
        max_num_tokens = sizing.pick_max_num_tokens(config, device, max_seq_len)
        self._cache = KvCache(shapes, num_blocks, block_size, dtype, device)
        self._pool = BlockPool(num_blocks, block_size, config.kv_cache_config.enable_block_reuse)
        prompt_rows = max(_PROMPT_LOGITS_BYTES // (4 * runner.vocab_size), 1)
        self._scheduler = Scheduler(
            self._pool, config.max_batch_size, max_num_tokens, prompt_rows, config.enable_chunked_prefill
        )
        self._samplers: dict[int, SamplerState] = {}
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
        )

    def add(self, request: SequenceRequest) -> None:
        self._scheduler.add(request)

    def abort(self, sequence_id: int) -> None:
        self._scheduler.remove(sequence_id)
        self._samplers.pop(sequence_id, None)

    def reset_prefix_cache(self) -> None:
        self._pool.reset()

    @torch.inference_mode()
    def step(self) -> StepOutput:
        batch = self._schedule()
        output = StepOutput(started=batch.started, stats=_count(batch))
        for number in batch.started:
            self._samplers[number] = SamplerState(self._scheduler.running[number].request)
        if batch.chunks:
            try:
                tokens = self._run(batch.chunks, output)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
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
        self._describe(batch, output)
        return output

    def _traced(self, name: str, function: Callable[P, T]) -> Callable[P, T]:
        if self._context.trace is None:
            return function
        if self._runner.device.type == "cuda":
            function = torch.cuda.nvtx.range(name)(function)
        return self._context.trace(name, function)

    def _run(self, chunks: list[Chunk], output: StepOutput) -> dict[int, int]:
        """Computes the chunks, hands out their logits and logprobs, and returns the sampled tokens."""
        logits = self._logits(chunks)
        ends = list(accumulate(chunk.rows for chunk in chunks))
        sampling = [(chunk.sequence.request, end - 1) for chunk, end in zip(chunks, ends, strict=True) if chunk.samples]
        tokens: dict[int, int] = {}
        if sampling:
            last = logits if len(sampling) == len(logits) else logits[[row for _, row in sampling]]
            requests = [request for request, _ in sampling]
            picked = self._sample(last, [self._samplers[request.id] for request in requests])
            tokens = {request.id: token for request, token in zip(requests, picked, strict=True)}
            _hand_out_generation(requests, last, picked, output)
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.rows and not chunk.sequence.generated:
                _hand_out_context(chunk, logits[end - chunk.rows : end], tokens, output)
        return tokens

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        tokens: list[int] = []
        rows: list[int] = []
        for sequence, start, stop, wanted in chunks:
            tokens += sequence.tokens[start:stop]
            rows += range(len(tokens) - wanted, len(tokens))
        spans = [Span(chunk.start, chunk.stop, chunk.sequence.table.blocks) for chunk in chunks]
        return self._runner.forward(self._cache, Packed(tokens, spans, rows), self._context.progress)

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
            self.abort(request.id)

    def _fail(self, chunk: Chunk, error: BaseException, output: StepOutput) -> None:
        output.failed[chunk.sequence.request.id] = error
        self.abort(chunk.sequence.request.id)

    def _describe(self, batch: Batch, output: StepOutput) -> None:
        pool, scheduler, stats = self._pool, self._scheduler, output.stats
        output.kv_events = pool.take_events()
        stats.active, stats.queued = len(scheduler.running), len(scheduler.waiting)
        stats.used_blocks, stats.new_blocks = pool.used_blocks, pool.new_blocks
        stats.reused_blocks, stats.missed_blocks = pool.reused_blocks, pool.missed_blocks
        if self._runner.device.type == "cuda":
            stats.device_memory = torch.cuda.memory_reserved(self._runner.device)
        if self._config.enable_iter_req_stats:
            stats.sequences = scheduler.states(batch)
        if not scheduler.running:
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


def _write(destination: LogitsRows, logits: Tensor) -> None:
    torch.frombuffer(destination.next_rows(len(logits)), dtype=torch.float32).view_as(logits).copy_(logits)


def _hand_out_generation(
    requests: list[SequenceRequest], logits: Tensor, tokens: list[int], output: StepOutput
) -> None:
    for row, request in enumerate(requests):
        if request.generation_logits is not None:
            _write(request.generation_logits, logits[row : row + 1])
    if tops := {row: request.logprobs for row, request in enumerate(requests) if request.logprobs is not None}:
        scored = score(logits[list(tops)], [max(tokens[row], 0) for row in tops], max(tops.values()))
        for index, (row, top) in enumerate(tops.items()):
            output.logprobs[requests[row].id] = as_logprobs(scored, slice(index, index + 1), top)


def _hand_out_context(chunk: Chunk, logits: Tensor, sampled: dict[int, int], output: StepOutput) -> None:
    request = chunk.sequence.request
    if request.context_logits is not None:
        _write(request.context_logits, logits)
    if (top := request.prompt_logprobs) is not None:
        # A row scores the token after it: for the prompt's last row, the one just sampled.
        following = request.prompt[chunk.stop - chunk.rows + 1 : chunk.stop + 1]
        following += [max(sampled[request.id], 0)] if chunk.samples else []
        output.prompt_logprobs[request.id] = as_logprobs(score(logits, following, top), slice(None), top)
