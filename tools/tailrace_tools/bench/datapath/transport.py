"""`tailrace bench transport`: Tailrace's data path against simple baselines, with no model work."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import TYPE_CHECKING

import click

from tailrace import LLM, RequestOutput, SamplingParams
from tailrace_tools.bench.measure import cpu_seconds, print_table, time_call, verdict
from tailrace_tools.bench.null_engine import VOCAB_SIZE

if TYPE_CHECKING:
    from tailrace_tools.bench.datapath.baselines import Baselines

_ROWS = (32, 512)  # Rows of logits in a hand-over: 6 MiB and 96 MiB.
_REQUESTS, _STEPS = 256, 256
_REST_SECONDS = 0.05  # Lets the previous contender's OpenMP threads stop spinning.
_ONE_TOKEN = SamplingParams(max_tokens=1, detokenize=False)
_LOGITS = SamplingParams(max_tokens=1, detokenize=False, return_context_logits=True)


@click.command()
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True, help="Rounds of each measurement.")
def transport(rounds: int) -> None:
    """Time moving logits and tokens between two processes, against simple baselines."""
    from tailrace_tools.bench.datapath.baselines import start_baselines
    from tailrace_tools.bench.datapath.handover import HANDOVER_ENGINE

    with start_baselines() as baselines, LLM("none", engine=HANDOVER_ENGINE, skip_tokenizer_init=True) as llm:
        _compare_logits(llm, baselines, rounds)
        _compare_tokens(llm, baselines, rounds)
        trips = sorted(time_call(llm.generate, [1], _ONE_TOKEN) for _ in range(200 * rounds))
    p50, p99 = (trips[int(len(trips) * share)] * 1e6 for share in (0.5, 0.99))
    click.echo(f"Round trip of a one-token request: median {p50:.0f} µs, p99 {p99:.0f} µs")


def _medians_in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int, repeats: int) -> dict[str, float]:
    """Each contender's median measurement. They take turns, which spreads the machine's noise evenly.

    A turn is a pause, one call to warm up, and `repeats` calls that count.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            time.sleep(_REST_SECONDS)
            samples[name] += [measure() for _ in range(repeats + 1)][1:]
    return {name: median(values) for name, values in samples.items()}


def _hand_over(llm: LLM, rows: int, keep: list[RequestOutput] | None = None) -> float:
    """The seconds that Tailrace takes to hand over logits. Adding the output to `keep` holds on to its region."""
    from tailrace_tools.bench.datapath.handover import seconds_since_stamp

    output = llm.generate([1] * rows, _LOGITS)
    logits = output.context_logits
    assert logits is not None
    if keep is not None:
        keep.append(output)
    return seconds_since_stamp(logits)


def _compare_logits(llm: LLM, baselines: "Baselines", rounds: int) -> None:
    lines, cold_lines = [], []
    for rows in _ROWS:
        # Cold pages come first, while the arena has no used region of this size. The outputs are kept, so that
        # no region is reused and every hand-over touches new pages.
        kept: list[RequestOutput] = []
        first_touch = {"ours": partial(_hand_over, llm, rows, kept), "copy": partial(baselines.cold_copy, rows)}
        cold = _medians_in_turns(first_touch, min(rounds, 3), repeats=2)
        kept.clear()
        contenders: dict[str, Callable[[], float]] = {
            "ours": partial(_hand_over, llm, rows),
            "segment": partial(baselines.segment, rows),
            "frames": partial(baselines.frames, rows),
            "copy": partial(baselines.copy, rows),
        }
        times = _medians_in_turns(contenders, rounds, repeats=5 if rows > 100 else 20)
        size = f"{rows * VOCAB_SIZE * 4 >> 20} MiB"
        ours = times["ours"]
        lines.append([f"{size}: Tailrace", f"{ours * 1e3:.2f}"])
        for name, label, target in (
            ("segment", "SharedMemory, torch.save and load", 15),
            ("frames", "raw zmq frames", 4),
        ):
            ratio = times[name] / ours
            figures = [f"{times[name] * 1e3:.2f}", f"{ratio:.1f}x faster"]
            lines.append([f"  {label}", *figures, *verdict(ratio, target, at_least=True)])
        ratio = ours / times["copy"]
        figures = [f"{times['copy'] * 1e3:.2f}", f"{ratio:.2f}x slower"]
        lines.append(["  one Tensor.copy_", *figures, *verdict(ratio, 2, at_least=False)])
        cold_lines.append([size, f"{cold['ours'] * 1e3:.2f}", f"{cold['copy'] * 1e3:.2f}"])
    print_table("Handing over logits", ["", "ms", "Tailrace is", "target", ""], lines)
    print_table("First touch (cold pages)", ["", "Tailrace, ms", "Tensor.copy_, ms"], cold_lines)


def _compare_tokens(llm: LLM, baselines: "Baselines", rounds: int) -> None:
    params = SamplingParams(max_tokens=_STEPS, detokenize=False)

    def through_tailrace() -> list[list[int]]:
        streams = [llm.generate_async(list(range(1000, 1032)), params, streaming=True) for _ in range(_REQUESTS)]
        return [[token for step in stream for token in step.outputs[0].token_ids_diff] for stream in streams]

    def cpu_per_token(run: Callable[[], list[list[int]]], producer_pid: int) -> float:
        before = cpu_seconds(os.getpid()) + cpu_seconds(producer_pid)
        tokens = sum(map(len, run()))
        if tokens != _REQUESTS * _STEPS:
            raise RuntimeError(f"{tokens} tokens arrived, of {_REQUESTS * _STEPS}")
        return (cpu_seconds(os.getpid()) + cpu_seconds(producer_pid) - before) / tokens

    contenders: dict[str, Callable[[], float]] = {
        "ours": partial(cpu_per_token, through_tailrace, llm.info.pids[0]),
        "pickle": partial(cpu_per_token, partial(baselines.tokens, _REQUESTS, _STEPS), baselines.pid),
    }
    cost = _medians_in_turns(contenders, rounds, repeats=1)
    ratio = cost["pickle"] / cost["ours"]
    lines = [
        ["Tailrace, submitting and the engine included", f"{cost['ours'] * 1e6:.2f}"],
        ["pickled responses into per-request queues", f"{cost['pickle'] * 1e6:.2f}", f"{ratio:.1f}x less"],
    ]
    lines[1] += verdict(ratio, 4, at_least=True)
    title = f"CPU per token, both ends, {_REQUESTS} streaming requests of {_STEPS} tokens"
    print_table(title, ["", "µs", "Tailrace takes", "target", ""], lines)
