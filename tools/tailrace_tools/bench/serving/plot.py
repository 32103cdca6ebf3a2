"""The figure for --plot: latency distributions in the top row, and batch size and cache use over time below."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tailrace_tools.bench.serving.iterations import StepSample
from tailrace_tools.bench.serving.load import Run
from tailrace_tools.bench.serving.report import Report

_LATENCIES = {"ttft_ms": "Time to first token", "tpot_ms": "Time per output token", "latency_ms": "Request latency"}


def plot(file_format: str, runs: Sequence[Run], reports: Sequence[Report], steps: Sequence[StepSample]) -> bytes:
    measured = [(run, report) for run, report in zip(runs, reports, strict=True) if run.timings]
    names = [
        name for name in _LATENCIES if any(getattr(each, name) is not None for run in runs for each in run.timings)
    ]
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    figure.suptitle(reports[0]["engine"]["model"], fontweight="bold", parse_math=False)
    upper, lower = figure.subfigures(2, 1, squeeze=False)[:, 0]
    above = upper.subplots(1, len(names), squeeze=False)[0]
    batch, cache, *sweep = lower.subplots(1, 3 if len(measured) > 1 else 2)
    for number, (run, _) in enumerate(measured):
        style = {"color": f"C{number}", "label": _concurrency_label(run)}
        for axes, name in zip(above, names, strict=True):
            values = [getattr(each, name) for each in run.timings if getattr(each, name) is not None]
            if values:
                axes.ecdf(values, **style)
        run_steps = [step for step in steps if run.began_at <= step.time <= run.ended_at]
        # A step is stamped when it ends. Its batch size applies up to then, and its cache use from then on.
        times = [0.0, *(step.time - run.began_at for step in run_steps)]
        batch.step(times, [0, *(step.batch_size for step in run_steps)], where="pre", **style)
        cache.step(times, [0, *(step.cache_use for step in run_steps)], where="post", **style)

    for axes, name in zip(above, names, strict=True):
        _label(axes, _LATENCIES[name], "ms", "requests at or below")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _label(batch, "Batch size", "seconds", "sequences in the step")
    batch.yaxis.set_major_locator(MaxNLocator(integer=True))
    _label(cache, "KV cache use", "seconds", "blocks held by requests")
    cache.yaxis.set_major_formatter(PercentFormatter(1))
    if sweep:
        _plot_throughput_against_latency(sweep[0], measured)
        above[-1].legend(title="concurrency", loc="best")
    image = io.BytesIO()
    figure.savefig(image, format=file_format, dpi=110)
    return image.getvalue()


def _concurrency_label(run: Run) -> str:
    return str(run.concurrency or "no limit")


def _label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.02)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)


def _plot_throughput_against_latency(axes: Axes, measured: Sequence[tuple[Run, Report]]) -> None:
    figures = [report["performance"] for _, report in measured]
    xs = [each["request_latency_percentiles_ms"]["p50"] for each in figures]
    ys = [each["system_output_throughput_tok_s"] for each in figures]
    axes.plot(xs, ys, color="0.6")
    for number, ((run, _), x, y) in enumerate(zip(measured, xs, ys, strict=True)):
        axes.plot(x, y, "o", color=f"C{number}")
        axes.annotate(_concurrency_label(run), (x, y), xytext=(0, 7), textcoords="offset points", ha="center")
    axes.margins(0.15)
    _label(axes, "Throughput against latency", "median request latency, ms", "output tokens/s")
