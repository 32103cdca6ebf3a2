"""`tailrace top`: a live view of one worker."""

import contextlib
import itertools
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import click
from grpc import StatusCode
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tailrace_executor.memory import format_bytes
from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.control_pb2 import WorkerInfo, WorkerState
from tailrace_rpc.v1.telemetry_pb2 import FetchStatsRequest, IterationStats, Totals
from tailrace_tools.options import open_channel, worker_address

_WIDTH = 30  # Of a sparkline or a progress bar, in characters.
_SPARKLINE_BARS = " ▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class _Sample:
    time: float
    info: WorkerInfo
    stats: IterationStats
    totals: Totals


@click.command()
@worker_address
@click.option("--interval", type=click.FloatRange(0.1), default=1.0, show_default=True, help="Seconds between updates.")
@click.option("--once", is_flag=True, help="Print one view and exit. Implied if the output is not a terminal.")
def top(interval: float, once: bool, **connection: Any) -> None:
    """Show the throughput, queue and cache of the worker at ADDRESS, until Ctrl-C."""
    console = Console(markup=False, highlight=False)
    samples: deque[_Sample] = deque(maxlen=_WIDTH + 1)
    with open_channel(**connection) as channel, contextlib.suppress(KeyboardInterrupt):
        if once or not console.is_terminal:
            samples.append(_sample(channel))
            time.sleep(interval)
            console.print(_view([*samples, _sample(channel)], channel.address))
            return
        with Live(console=console, auto_refresh=False) as live:
            while True:
                try:
                    sample = _sample(channel)
                except RequestError as error:
                    if error.code in (StatusCode.PERMISSION_DENIED, StatusCode.FAILED_PRECONDITION):
                        raise
                    live.update(Text(f"Waiting: {error}", style="yellow"), refresh=True)
                else:
                    if samples and samples[-1].info.instance_id != sample.info.instance_id:
                        samples.clear()  # The worker has restarted, and its counters with it.
                    samples.append(sample)
                    live.update(_view(list(samples), channel.address), refresh=True)
                time.sleep(interval)


def _sample(channel: Channel) -> _Sample:
    info = channel.hello(timeout=5)
    page = channel.call(methods.FETCH_STATS, FetchStatsRequest(latest=True), timeout=5)
    return _Sample(time.monotonic(), info, page.stats[0] if page.stats else IterationStats(), page.totals)


def _rate_row(samples: list[_Sample], counter: str) -> tuple[str, RenderableType]:
    """The latest rate of a counter in `Totals`, and a sparkline of its recent rates."""
    rates = [
        (getattr(after.totals, counter) - getattr(before.totals, counter)) / (after.time - before.time)
        for before, after in itertools.pairwise(samples)
    ] or [0.0]
    history = "".join(_SPARKLINE_BARS[round(8 * rate / max(*rates, 1e-9))] for rate in rates)
    return f"{rates[-1]:,.1f} tokens/s", Text(history.rjust(_WIDTH), style="green")


def _fraction_row(part: int, whole: int, unit: str) -> tuple[str, RenderableType]:
    text = f"{part / max(whole, 1):.0%} ({part:,} of {whole:,} {unit})"
    return text, ProgressBar(max(whole, 1), part, _WIDTH, complete_style="cyan", finished_style="cyan")


def _view(samples: list[_Sample], address: str) -> RenderableType:
    info, stats, totals = samples[-1].info, samples[-1].stats, samples[-1].totals
    first_tokens = sum(totals.time_to_first_token.counts)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(min_width=28)
    table.add_row("Output", *_rate_row(samples, "generated_tokens"))
    table.add_row("Prompts", *_rate_row(samples, "prompt_tokens"))
    table.add_row("Running", *_fraction_row(stats.num_active_requests, info.limits.max_batch_size, "slots"))
    table.add_row("Queue", f"{stats.num_queued_requests:,} waiting, {totals.preemptions:,} preemptions")
    table.add_row("Cache use", *_fraction_row(stats.kv_cache_stats.used_num_blocks, info.num_blocks, "blocks"))
    table.add_row("Hit rate", *_fraction_row(totals.cached_tokens, totals.prompt_tokens, "tokens"))
    if info.speculation:
        table.add_row("Accepted", *_fraction_row(totals.accepted_tokens, totals.draft_tokens, "drafted"))
    table.add_row("First token", f"{1000 * totals.time_to_first_token.sum / max(first_tokens, 1):,.0f} ms on average")
    table.add_row("Last step", f"{stats.iter_latency_ms:,.1f} ms, {format_bytes(stats.cpu_mem_usage)} resident")
    state = WorkerState.Name(info.state).removeprefix("WORKER_STATE_").lower()
    state += ", paused" * info.training.paused + ", asleep" * bool(info.training.sleeping)
    finished = ", ".join(f"{count:,} {reason}" for reason, count in sorted(totals.finished.items()))
    heading = Text(
        f"{info.model} at {address}: {state}, {info.device}, {info.quantization or info.dtype}\n", style="bold"
    )
    return Group(heading, table, Text(f"\nFinished: {finished}"))
