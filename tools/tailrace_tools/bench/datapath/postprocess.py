"""`tailrace bench postprocess`: the CPU that a postprocess worker saves the engine loop, idle CPU, and GC pauses."""

import json
import os
import random
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import click

from tailrace import LLM, SamplingParams
from tailrace_tools.bench.measure import cpu_seconds, print_table, verdict
from tailrace_tools.bench.null_engine import NULL_ENGINE
from tailrace_tools.options import DEFAULT_MODEL

_REQUESTS, _STEPS = 256, 512


@click.command()
@click.option("--tokenizer", default=DEFAULT_MODEL, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
@click.option("--idle-seconds", type=click.FloatRange(1), default=10, show_default=True)
def postprocess(tokenizer: str, rounds: int, idle_seconds: float) -> None:
    """Compare detokenizing in the engine loop and in a postprocess worker, with no model work."""

    def start(workers: int, **options: Any) -> LLM:
        return LLM("none", tokenizer, engine=NULL_ENGINE, num_postprocess_workers=workers, **options)

    with ExitStack() as stack:
        llms = [stack.enter_context(start(workers)) for workers in (0, 1)]
        samples = [[_worker_cpu_per_token(llm) for llm in llms] for _ in range(rounds + 1)]
        del samples[0]  # The first round is a warm-up.
        inline = median(sample[0] for sample in samples)
        pooled = median(sample[1] for sample in samples)
        lines = [["0", f"{inline * 1e6:.2f}"], ["1", f"{pooled * 1e6:.2f}", f"{inline / pooled:.1f}x less"]]
        lines[1] += verdict(inline / pooled, 3, at_least=True)
        title = f"CPU per token in the engine's process, {_REQUESTS} requests of {_STEPS} tokens"
        print_table(title, ["postprocess workers", "µs", "", "target", ""], lines)
        llms[0].shutdown()
        _print_idle(llms[1], idle_seconds)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        with start(1, trace=trace) as llm:
            began = time.monotonic()
            for _ in range(rounds):
                _stream(llm)
            ended = time.monotonic()
        _print_gc_pauses(json.loads(trace.read_text()), began, ended)


def _stream(llm: LLM) -> int:
    """Streams one batch of requests to the end, and returns the number of tokens received."""
    rng = random.Random(0)
    params = SamplingParams(max_tokens=_STEPS)
    prompts = [rng.choices(range(1000, 40_000), k=32) for _ in range(_REQUESTS)]
    streams = [llm.generate_async(prompt, params, streaming=True) for prompt in prompts]
    return sum(len(step.outputs[0].token_ids_diff) for stream in streams for step in stream)


def _worker_cpu_per_token(llm: LLM) -> float:
    before = cpu_seconds(llm.info.pids[0])
    tokens = _stream(llm)
    return (cpu_seconds(llm.info.pids[0]) - before) / tokens


def _print_idle(llm: LLM, seconds: float) -> None:
    pids = dict(zip(("client", "worker", "postprocess worker"), [os.getpid(), *llm.info.pids], strict=True))
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(seconds)
    shares = {name: 100 * (cpu_seconds(pid) - before[name]) / seconds for name, pid in pids.items()}
    lines = [[name, f"{share:.2f}%", *verdict(share, 1, at_least=False, unit="%")] for name, share in shares.items()]
    print_table(f"Idle for {seconds:g} s", ["", "of a core", "target", ""], lines)


def _print_gc_pauses(events: list[dict[str, Any]], began: float, ended: float) -> None:
    """Prints each process's garbage collections between `began` and `ended`, from the events of a Perfetto trace."""
    pauses: dict[int, list[float]] = defaultdict(list)
    for event in events:
        if event["name"].startswith("gc") and began <= event["ts"] / 1e6 <= ended:
            pauses[event["pid"]].append(event["dur"] / 1000)
    lines = []
    for event in events:
        if event["ph"] == "M":  # A metadata event, which names a process.
            pauses_ms = pauses[event["pid"]]
            share = sum(pauses_ms) / 1000 / (ended - began)
            longest = max(pauses_ms, default=0)
            lines.append([event["args"]["name"], str(len(pauses_ms)), f"{longest:.2f}", f"{share:.2%}"])
    print_table("Garbage collection while streaming", ["", "pauses", "longest, ms", "of the time"], lines)
