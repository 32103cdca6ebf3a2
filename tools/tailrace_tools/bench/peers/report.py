"""The tables of `tailrace bench compare`, for one workload. The first result is always Tailrace's."""

from collections.abc import Callable, Sequence
from statistics import median

import click

from tailrace_tools.bench.accuracy.command import format_kl
from tailrace_tools.bench.measure import median_ratio, print_table
from tailrace_tools.bench.peers.contest import Result
from tailrace_tools.bench.peers.entrant import Entrant, describe_settings
from tailrace_tools.bench.peers.process import TimeLimitError
from tailrace_tools.bench.peers.workload import Workload
from tailrace_tools.bench.precision import Precision

# The hardware's limit at a precision, in output tokens per second, if it is known.
LimitAt = Callable[[Precision], float | None]


def print_speeds(workload: Workload, results: Sequence[Result], limit_at: LimitAt, *, greedy: bool) -> None:
    def figures(result: Result) -> list[str]:
        if result.error:
            return ["did not finish" if isinstance(result.error, TimeLimitError) else "failed"]
        entrant, rates = result.entrant, result.rates
        limit = limit_at(entrant.precision)
        same = sum(ours == theirs for ours, theirs in zip(results[0].outputs, result.outputs, strict=True))
        return [
            f"{median(rates):.1f}",
            f"{min(rates):.1f} to {max(rates):.1f}",
            f"{median(rates) / limit:.0%}" if limit else "",
            "" if entrant.mean_kl is None else format_kl(entrant.mean_kl) + ("w" if entrant.is_peer else ""),
            f"{median(entrant.launch_seconds):.1f}",
            f"{result.peak_bytes >> 20}",
            f"{same} of {len(result.outputs)}" if greedy else "",
        ]

    header = ["", "precision", "median", "range", "of limit", "mean KL", "launch, s", "peak MiB", "same"]
    lines = [[*_label(each.entrant), *figures(each)] for each in results]
    print_table(f"Output tokens per second on {workload.name}", header, lines)
    limits = {each.entrant.precision.name: limit_at(each.entrant.precision) for each in _ours(results)}
    if known := [f"{limit:.0f} tokens/s in {name}" for name, limit in limits.items() if limit]:
        click.echo(f"Hardware limit of the CPU: {', '.join(known)}")
    _print_notes(workload, results)


def print_ratios(workload: Workload, results: Sequence[Result]) -> None:
    """A column for each precision of Tailrace, and a row for every other entrant that finished."""
    ours = _ours(results)
    rivals = {each: fastest_rival(each.entrant.precision, results) for each in ours}

    def cell(mine: Result, other: Result) -> str:
        if not other.entrant.is_peer and mine is not ours[0]:  # `logits` and `in-process` run at the first precision.
            return ""
        return f"{'* ' if rivals[mine] is other else ''}{median_ratio(mine.rates, other.rates):.2f}x"

    if others := [each for each in results if each not in ours and not each.error]:
        header = ["over", "precision", *(each.entrant.name for each in ours)]
        lines = [[*_label(other.entrant), *(cell(mine, other) for mine in ours)] for other in others]
        print_table(f"Tailrace's speedup on {workload.name}", header, lines)
    if any(rivals.values()):
        click.echo("*: the fastest peer at that precision. For 16 bits, peers in float32 count too.\n")


def fastest_rival(precision: Precision, results: Sequence[Result]) -> Result | None:
    if not precision.bits:
        return None
    fair = (16, 32) if precision.bits == 16 else (precision.bits,)
    peers = [each for each in results if each.entrant.is_peer and not each.error]
    rivals = [each for each in peers if each.entrant.precision.bits in fair]
    return max(rivals, key=lambda each: median(each.rates), default=None)


def _print_notes(workload: Workload, results: Sequence[Result]) -> None:
    if any(each.entrant.is_peer and each.entrant.mean_kl is not None and not each.error for each in results):
        click.echo("w: of the file's dequantized weights alone, and not of the engine's own arithmetic")
    for result in results:
        name, error = result.entrant.name, result.error
        if isinstance(error, TimeLimitError):
            bound = sum(workload.counts) / error.seconds
            click.echo(f"{name} did not finish in {error.seconds:g} s, so it is below {bound:.1f} tokens/s")
        elif error:
            click.echo(f"{name} failed: {error.message.splitlines()[-1]}")
        elif result.entrant.settings:
            click.echo(f"{name} ran with {describe_settings(result.entrant.settings)}")


def _ours(results: Sequence[Result]) -> list[Result]:
    return [each for each in results if each.entrant.engine == "tailrace"]


def _label(entrant: Entrant) -> list[str]:
    return [entrant.engine, entrant.precision.name + (" (default)" if entrant.is_default else "")]
