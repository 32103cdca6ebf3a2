"""The load generator: one measured run of a dataset."""

import itertools
import os
import random
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tailrace import LLM, RequestError, SamplingParams
from tailrace_rpc.queue_limits import BYTES_PER_TOKEN, Load, unreserved
from tailrace_tools.bench.drafts import DraftCounts, count_drafts
from tailrace_tools.datasets.rows import Row
from tailrace_tools.driver import Tally, run_rows
from tailrace_tools.prompts import submit_prompt

_OPTION_TOKENS = 128  # What the rest of a request can count as, with its salt and an adapter's path.
_REMOTE_IMAGE_BYTES = 4 << 20  # A guess, for a URL.


@dataclass(frozen=True, slots=True)
class Timing:
    """One finished request. Times are seconds from the run's start."""

    task_id: Any
    start: float
    first: float | None  # When the first token arrived. None without streaming.
    end: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int

    @property
    def latency_ms(self) -> float:
        return 1000 * (self.end - self.start)

    @property
    def ttft_ms(self) -> float | None:
        return None if self.first is None else 1000 * (self.first - self.start)

    @property
    def tpot_ms(self) -> float | None:
        if self.first is None or self.output_tokens < 2:
            return None
        return 1000 * (self.end - self.first) / (self.output_tokens - 1)


@dataclass
class Run:
    """One pass over the dataset, at one concurrency. `began_at` and `ended_at` are seconds since the epoch."""

    concurrency: int | None
    began_at: float = field(default_factory=time.time)
    ended_at: float = 0.0
    timings: list[Timing] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)  # Empty unless `measure` has `keep_outputs`.
    tally: Tally = field(default_factory=lambda: Tally(0))
    drafts: DraftCounts | None = None  # The worker's, during the run. None without speculative decoding.


def poisson_arrivals(rate: float, seed: int) -> Iterator[float]:
    rng = random.Random(seed)
    return itertools.accumulate((rng.expovariate(rate) for _ in itertools.count()), initial=0.0)


def trace_arrivals(rows: Sequence[Row], speed: float) -> Iterator[float]:
    return (((row.timestamp_ms or 0) - (rows[0].timestamp_ms or 0)) / 1000 / speed for row in rows)


def warm_up(llm: LLM, count: int) -> None:
    """Runs `count` short requests. Their prompts and cache salt are random, so no later request hits their cache."""
    info = llm.info
    rng = random.Random()
    length = min(16, info.limits["max_input_len"], info.limits["max_num_tokens"])
    prompts = [rng.choices(range(info.vocab_size), k=length) for _ in range(count)]
    llm.generate(
        prompts, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False, cache_salt=secrets.token_hex(8)
    )


def _most_in_flight(llm: LLM, rows: Sequence[Row]) -> int:
    """How many of the largest row a lone client may have in the worker's queue."""

    def tokens_of(row: Row) -> int:
        if not isinstance(row.content, str):
            return len(row.content)
        images = (os.path.getsize(each) if os.path.isfile(each) else _REMOTE_IMAGE_BYTES for each in row.media_paths)
        return (len(row.content.encode()) + sum(images)) // BYTES_PER_TOKEN

    limits = llm.info.limits
    largest = Load(1, 1, max(map(tokens_of, rows), default=0) + _OPTION_TOKENS)
    most = len(rows)
    for unit, size in largest._asdict().items():
        for limit in (limits[f"max_queued_{unit}"], unreserved(limits[f"max_total_queued_{unit}"])):
            most = min(most, limit // size) if limit else most  # An older worker gives 0 for a limit that it lacks.
    return max(most, 1)


def measure(
    llm: LLM,
    rows: Sequence[Row],
    concurrency: int | None,
    arrivals: Iterator[float] | None,
    *,
    streaming: bool,
    keep_outputs: bool,
    mm_processor_kwargs: dict[str, Any] | None = None,
) -> Run:
    run, drafts_before = Run(concurrency), count_drafts(llm)
    origin = time.perf_counter()
    vocab_size, has_chat_template = llm.info.vocab_size, llm.info.has_chat_template
    salt = secrets.token_hex(8)  # Rows can hit each other's cached prefixes, but not those of an earlier run.

    async def run_row(row: Row, start: float) -> None:
        params = SamplingParams(max_tokens=row.output_tokens, ignore_eos=True)
        result = submit_prompt(
            llm,
            row.prompt(vocab_size),
            row.media_paths,
            params,
            chat=bool(row.media_paths) and has_chat_template,
            mm_processor_kwargs=mm_processor_kwargs or {},
            lora_request=row.lora_request,
            cache_salt=salt,
            streaming=streaming,
        )
        first = None
        if streaming:  # Only the first step and the end are timed, so the steps between need not wake us.
            await anext(result)
            first = time.perf_counter() - origin
        (output,) = (await result).outputs
        end = time.perf_counter() - origin
        if output.length != row.output_tokens:
            raise RequestError(
                f"the output ended at {output.length} of {row.output_tokens} tokens: "
                "prompt and output do not fit in max_seq_len or the KV cache"
            )
        counts = len(result.prompt_token_ids), result.cached_tokens, output.length
        run.timings.append(Timing(row.task_id, start - origin, first, end, *counts))
        if keep_outputs:
            run.outputs.append({"task_id": row.task_id, "output_ids": output.token_ids, "text": output.text})

    label = f"Concurrency {concurrency}" if concurrency else "Requests"
    run.tally = run_rows(llm, rows, run_row, concurrency or _most_in_flight(llm, rows), arrivals, label)
    run.ended_at = time.time()
    run.drafts = drafts_before and count_drafts(llm, since=drafts_before)
    return run
