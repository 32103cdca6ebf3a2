"""`tailrace bench throughput` and `tailrace bench latency`."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from tailrace import LLM
from tailrace_tools.bench.serving.iterations import Step, follow_iterations, is_zmq_address, open_log
from tailrace_tools.bench.serving.load import Run, measure, poisson_arrivals, trace_arrivals, warm_up
from tailrace_tools.bench.serving.report import Report, build_report, describe_request, print_report, print_sweep
from tailrace_tools.datasets.rows import Row, read_rows
from tailrace_tools.datasets.synthetic import make_rows
from tailrace_tools.driver import check_outputs, conclude, on_interrupt
from tailrace_tools.options import (
    DEFAULT_MODEL,
    FILE_PATH,
    apply,
    connection_flags,
    llm_arguments,
    start_llm,
    worker_flags,
)

_POSITIVE = click.FloatRange(0, math.inf, min_open=True, max_open=True)
_LONG_LOG = 1 << 18  # Records, so that a reader that is busy with the load does not fall off the log.


def _concurrencies(context: click.Context, parameter: click.Parameter, text: str) -> list[int | None]:
    with contextlib.suppress(ValueError):
        if all((number := int(part)) > 0 or number == -1 for part in text.split(",")):
            return [None if int(part) == -1 else int(part) for part in text.split(",")]
    raise click.BadParameter(f"{text!r} is not a number above 0, -1 for no limit, or a list such as 1,4,16")


def _flags(concurrency: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    option = click.option
    return lambda command: apply(
        command,
        option("--model", help=f"A Hugging Face name or a folder. Default: {DEFAULT_MODEL}."),
        option("--connect", metavar="HOST:PORT", help="Measure a running worker instead."),
        connection_flags,
        option("--dataset", type=FILE_PATH, help="trtllm-bench JSON Lines, or a Mooncake trace. Default: a small one."),
        option("--scale", type=_POSITIVE, default=1.0, help="Multiply a trace's lengths by this, such as 0.0625."),
        option("--num-requests", type=click.IntRange(0), default=0, help="Take only the first so many rows; 0 is all."),
        option("--warmup", type=click.IntRange(0), default=2, show_default=True, help="Requests before measuring."),
        option(
            "--concurrency",
            default=concurrency,
            show_default=True,
            callback=_concurrencies,
            help="Requests in flight; -1 is no limit. A list, such as 1,4,16, sweeps.",
        ),
        option("--request-rate", type=_POSITIVE, help="Open loop: Poisson arrivals at this many a second."),
        option("--use-timestamps", is_flag=True, help="Open loop: arrivals at the rows' own timestamps."),
        option("--speed", type=_POSITIVE, help="Replay the timestamps this many times faster."),
        option("--seed", type=int, default=0, help="For the arrivals."),
        option("--streaming/--no-streaming", default=True, help="Without it there is no TTFT or TPOT."),
        option("--backend", type=click.Choice(["pytorch"]), help="Taken for the sake of trtllm-bench scripts."),
        option("--report-json", type=FILE_PATH, help="Write the figures here."),
        option("--output-json", type=FILE_PATH, help="Write each request's output here."),
        option("--request-json", type=FILE_PATH, help="Write each request's timing here."),
        option(
            "--iteration-log", metavar="FILE|ADDRESS", help="Stream each step's stats to a file or a zmq PULL socket."
        ),
        option("--plot", type=FILE_PATH, help="Draw the run into a .png, .svg or .pdf file."),
        worker_flags,
    )


@click.command()
@_flags(concurrency="-1")
def throughput(**flags: Any) -> None:
    """Run a dataset, by default all at once. Each row yields exactly its output_tokens."""
    _benchmark(SimpleNamespace(**flags))


@click.command()
@_flags(concurrency="1")
def latency(**flags: Any) -> None:
    """Run a dataset, by default one request at a time."""
    _benchmark(SimpleNamespace(**flags))


def _benchmark(flags: SimpleNamespace) -> None:
    flags.model = flags.model or click.get_current_context().obj  # trtllm-bench takes it before the command.
    _check(flags)
    rows = flags.dataset and read_rows(
        flags.dataset, limit=flags.num_requests, scale=flags.scale, timed=flags.use_timestamps
    )
    if flags.use_timestamps:
        rows.sort(key=lambda row: row.timestamp_ms or 0)
    runs: list[Run] = []
    reports: list[Report] = []
    problems: list[str] = []
    steps: list[Step] = []
    interrupts: list[bool] = []
    with contextlib.ExitStack() as until_saved:
        with contextlib.ExitStack() as stack:
            write = stack.enter_context(open_log(flags.iteration_log, problems)) if flags.iteration_log else None
            llm = stack.enter_context(_open_llm(flags))
            if max(each or 0 for each in flags.concurrency) > (most := llm.info.limits["max_queued_requests"]):
                raise click.UsageError(f"--concurrency is above the worker's max_queued_requests, {most}")
            rows = rows or _built_in_rows(llm, flags.num_requests)
            if flags.iteration_log or flags.plot:
                steps = stack.enter_context(follow_iterations(llm, write, problems))
            warm_up(llm, flags.warmup)
            # From here on there are results to lose, so Ctrl-C only ends the measuring.
            until_saved.enter_context(on_interrupt(lambda: interrupts.append(True)))
            for concurrency in flags.concurrency:
                arrivals, keep = _arrivals(flags, rows), bool(flags.output_json)
                run = measure(llm, rows, concurrency, arrivals, streaming=flags.streaming, keep_outputs=keep)
                runs.append(run)
                reports.append(build_report(run, llm.info, flags.dataset and str(flags.dataset)))
                problems += run.tally.problems
                with contextlib.suppress(OSError):  # A closed pipe must not cost the files.
                    print_report(reports[-1])
                if interrupts or run.tally.interrupted or run.tally.worker_died:
                    break
        _save(flags, runs, reports, steps, problems)
    if len(runs) > 1:
        print_sweep(reports)
    conclude(problems, bool(interrupts) or runs[-1].tally.interrupted)


def _check(flags: SimpleNamespace) -> None:
    conflicts = {
        "with --connect, the running worker has its model and options already": flags.connect
        and (flags.model or llm_arguments(vars(flags))),
        "--tls and --tls-ca go with --connect": (flags.tls or flags.tls_ca) and not flags.connect,
        "--request-rate and --use-timestamps both set the arrivals; give one": flags.request_rate
        and flags.use_timestamps,
        "--use-timestamps and --scale need --dataset": (flags.use_timestamps or flags.scale != 1) and not flags.dataset,
        "--request-rate, --speed and --scale must be numbers": any(
            math.isnan(each or 0) for each in (flags.request_rate, flags.speed, flags.scale)
        ),
        "--speed goes with --use-timestamps": flags.speed and not flags.use_timestamps,
        "--plot takes a .png, .svg or .pdf file": flags.plot
        and flags.plot.suffix.lower() not in (".png", ".svg", ".pdf"),
    }
    for message in (message for message, holds in conflicts.items() if holds):
        raise click.UsageError(message)
    log = Path(flags.iteration_log) if flags.iteration_log and not is_zmq_address(flags.iteration_log) else None
    check_outputs(flags.dataset, flags.report_json, flags.output_json, flags.request_json, flags.plot, log)


def _open_llm(flags: SimpleNamespace) -> LLM:
    if flags.connect:
        return LLM.connect(flags.connect, key_file=flags.key_file, tls=flags.tls_ca or flags.tls)
    if (flags.iteration_log or flags.plot) and flags.iter_stats_max_iterations is None:
        flags.iter_stats_max_iterations = _LONG_LOG
    return start_llm(flags.model or DEFAULT_MODEL, vars(flags), key_file=flags.key_file)


def _built_in_rows(llm: LLM, count: int) -> list[Row]:
    unit = max(min(16, llm.info.limits["max_seq_len"] // 9, llm.info.limits["max_input_len"] // 6), 1)
    inputs, outputs = (lambda pick: pick.randint(2 * unit, 6 * unit)), (lambda pick: pick.randint(unit, 3 * unit))
    return list(make_rows(count or 16, inputs, outputs, llm.info.vocab_size))


def _arrivals(flags: SimpleNamespace, rows: list[Row]) -> Iterator[float] | None:
    if flags.use_timestamps:
        return trace_arrivals(rows, flags.speed or 1)
    return poisson_arrivals(flags.request_rate, flags.seed) if flags.request_rate else None


def _save(
    flags: SimpleNamespace, runs: list[Run], reports: list[Report], steps: list[Step], problems: list[str]
) -> None:
    def as_json(for_each_run: list[Any], indent: int | None = None) -> Callable[[Path], object]:
        whole = for_each_run if len(flags.concurrency) > 1 else for_each_run[0]
        return lambda path: path.write_text(json.dumps(whole, indent=indent) + "\n")

    def draw(path: Path) -> None:
        from tailrace_tools.bench.serving.plot import plot  # matplotlib takes a second to import.

        plot(path, runs, reports, steps)

    requests = [list(map(describe_request, run.timings if flags.request_json else ())) for run in runs]
    for path, write in (
        (flags.report_json, as_json(reports, indent=2)),
        (flags.output_json, as_json([run.outputs for run in runs])),
        (flags.request_json, as_json(requests)),
        (any(run.timings for run in runs) and flags.plot, draw),
    ):
        try:
            if path:
                write(path)
        except OSError as error:  # The other files may still be written.
            problems.append(f"cannot write {path}: {error.strerror}")
