"""`tailrace bench update`: what a weight update costs in time and memory, and what sleep gives back."""

import os
import random
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from statistics import median
from typing import Any

import click
import psutil

from tailrace import LLM, SamplingParams
from tailrace_tools.bench.measure import median_ratio, print_table, time_call, time_in_turns, verdict
from tailrace_tools.options import DEFAULT_MODEL, start_llm, worker_flags

_ONE_TOKEN = SamplingParams(max_tokens=1)
_PROMPT_TOKENS = 256


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--updates", type=click.IntRange(1), default=100, show_default=True)
@click.option("--restarts", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--cache-tokens",
    type=click.IntRange(1),
    default=8192,
    show_default=True,
    help="How many tokens to put in the KV cache before it sleeps.",
)
@worker_flags
def update(model: str, updates: int, restarts: int, cache_tokens: int, **flags: Any) -> None:
    """Time an update of all weights against one copy of them and against a restart, and measure memory.

    The new weights are the model's with a little noise, in float32, as a trainer has them.
    """
    weights = _trained_weights(model, flags)
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    restart = median(_seconds_to_first_token(model, flags) for _ in range(restarts))

    def copy() -> None:
        for name, tensor in weights.items():
            copies[name].copy_(tensor)

    with start_llm(model, flags) as llm:
        first = time_call(llm.update_weights, weights)
        processes = {"worker": llm.info.pids, "caller": [os.getpid()]}
        llm.update_weights(weights)
        before = {name: _resident_mib(pids) for name, pids in processes.items()}
        times = time_in_turns({"copy": copy, "update": partial(llm.update_weights, weights)}, updates)
        after = {name: _resident_mib(pids) for name, pids in processes.items()}
        sleep_rows = _measure_sleep(llm, cache_tokens)

    size = sum(tensor.nbytes for tensor in weights.values()) / 2**20
    seconds, in_copies = median(times["update"]), median_ratio(times["update"], times["copy"])
    share = 100 * seconds / restart
    print_table(
        f"An update of {size:,.0f} MiB",
        ["", "median, ms", "an update takes", "target", ""],
        [
            ["update", f"{1000 * seconds:,.1f}"],
            ["the first update", f"{1000 * first:,.1f}"],
            [
                "one copy",
                f"{1000 * median(times['copy']):,.1f}",
                f"{in_copies:.1f}x",
                *verdict(in_copies, 4, at_least=False),
            ],
            ["restart", f"{1000 * restart:,.1f}", f"{share:.1f}%", *verdict(share, 10, at_least=False, unit="%")],
        ],
    )
    print_table(
        "Resident MiB, with the shared staging in both",
        ["", "before", f"after {updates} updates", "growth"],
        [[name, f"{before[name]:,.1f}", f"{after[name]:,.1f}", f"{after[name] - before[name]:+.1f}"] for name in after],
    )
    print_table("The worker's sleep", ["", "resident MiB", "ms to get there"], sleep_rows)


def _trained_weights(model: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForCausalLM

    options = {"revision": flags["revision"], "trust_remote_code": bool(flags["trust_remote_code"])}
    parameters = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **options).named_parameters()
    return {name: each.detach() * (1 + 1e-3 * torch.randn_like(each)) for name, each in parameters}


def _seconds_to_first_token(model: str, flags: Mapping[str, Any]) -> float:
    """Of a new worker. A real restart would also save the weights and stop the old worker."""
    began = time.perf_counter()
    with start_llm(model, flags) as llm:
        llm.generate([0], _ONE_TOKEN)
        return time.perf_counter() - began


def _measure_sleep(llm: LLM, cache_tokens: int) -> list[list[str]]:
    info = llm.info
    llm.sleep("kv_cache")  # It frees the staging, which would otherwise count as the cache's memory.
    llm.wakeup()
    length = min(_PROMPT_TOKENS, info.limits["max_input_len"] - 1, info.num_blocks * info.tokens_per_block - 1)
    prompts = [random.choices(range(info.vocab_size), k=length) for _ in range(-(-cache_tokens // length))]
    llm.generate(prompts, _ONE_TOKEN, use_tqdm=False)
    rows = [[f"awake, after {length * len(prompts):,} prompt tokens", f"{_resident_mib(info.pids):,.1f}"]]
    calls: dict[str, Callable[[], None]] = {
        "the cache asleep": partial(llm.sleep, "kv_cache"),
        "everything asleep": llm.sleep,
        "awake again": llm.wakeup,
    }
    for name, call in calls.items():
        seconds = time_call(call)
        rows.append([name, f"{_resident_mib(info.pids):,.1f}", f"{1000 * seconds:,.1f}"])
    return rows


def _resident_mib(pids: Iterable[int]) -> float:
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / 2**20
