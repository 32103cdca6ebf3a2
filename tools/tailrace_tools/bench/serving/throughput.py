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
from tailrace_tools.bench.serving.iterations import StepSample, follow_iterations, is_zmq_address, open_log
from tailrace_tools.bench.serving.load import Run, measure, poisson_arrivals, trace_arrivals, warm_up
from tailrace_tools.bench.serving.report import Report, build_report, describe_request, print_report, print_sweep
from tailrace_tools.datasets.rows import Row, read_rows
from tailrace_tools.datasets.synthetic import make_rows
from tailrace_tools.driver import exit_on_problems, on_interrupt
from tailrace_tools.options import (
    DEFAULT_MODEL,
    FILE_PATH,
    apply_decorators,
    check_connect_flags,
    connection_flags,
    open_llm,
    worker_flags,
)
from tailrace_tools.output_files import check_output_paths, write_file
from tailrace_tools.prompts import processor_kwargs_flag

_POSITIVE = click.FloatRange(0, math.inf, min_open=True, max_open=True)
# How many stats records the worker retains for --iteration-log and --plot. This process is busy generating load,
# and at the default size it could lose records before it reads them.
_STATS_RECORDS = 1 << 18


def _parse_concurrencies(context: click.Context, parameter: click.Parameter, text: str) -> list[int | None]:
    with contextlib.suppress(ValueError):
        numbers = [int(part) for part in text.split(",")]
        if all(number > 0 or number == -1 for number in numbers):
            return [None if number == -1 else number for number in numbers]
    raise click.BadParameter(f"{text!r} is not a number above 0, -1 for no limit, or a list such as 1,4,16")


def _flags(concurrency: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    option = click.option
    return lambda command: apply_decorators(
        command,
        option("--model", help=f"A Hugging Face name or a folder. Default: {DEFAULT_MODEL}."),
        option("--connect", metavar="HOST:PORT", help="Measure a running worker, rather than start one."),
        connection_flags,
        option(
            "--dataset",
            type=FILE_PATH,
            help="trtllm-bench JSON Lines, or a Mooncake trace. Default: a small random workload.",
        ),
        option("--modality", type=click.Choice(["image"]), help="Check that the dataset has images, in media_paths."),
        processor_kwargs_flag,
        option("--scale", type=_POSITIVE, default=1.0, help="Multiply a trace's lengths by this, such as 0.0625."),
        option("--num-requests", type=click.IntRange(0), default=0, help="Run only the first N rows; 0 runs all."),
        option(
            "--warmup", type=click.IntRange(0), default=2, show_default=True, help="Requests to run before measuring."
        ),
        option(
            "--concurrency",
            default=concurrency,
            show_default=True,
            callback=_parse_concurrencies,
            help="Requests in flight; -1 is no limit. A list, such as 1,4,16, runs the dataset once for each.",
        ),
        option("--request-rate", type=_POSITIVE, help="Open loop: Poisson arrivals at this many a second."),
        option("--use-timestamps", is_flag=True, help="Open loop: arrivals at the rows' own timestamps."),
        option("--speed", type=_POSITIVE, help="Replay the timestamps this many times faster."),
        option("--seed", type=int, default=0, help="The seed for --request-rate's arrival times."),
        option("--streaming/--no-streaming", default=True, help="TTFT and TPOT are measured only when streaming."),
        option("--backend", type=click.Choice(["pytorch"]), help="Ignored. Accepted so that trtllm-bench scripts run."),
        option("--report-json", type=FILE_PATH, help="Write the report here."),
        option("--output-json", type=FILE_PATH, help="Write each request's output here."),
        option("--request-json", type=FILE_PATH, help="Write each request's timing here."),
        option(
            "--iteration-log", metavar="FILE|ADDRESS", help="Stream each step's stats to a file or a zmq PULL socket."
        ),
        option("--plot", type=FILE_PATH, help="Plot the run in a .png, .svg or .pdf file."),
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
    _check_flags(flags)
    rows: list[Row] = []
    if flags.dataset:
        rows = read_rows(flags.dataset, limit=flags.num_requests, scale=flags.scale, timed=flags.use_timestamps)
    if (flags.modality or flags.mm_processor_kwargs) and not any(row.media_paths for row in rows):
        raise click.UsageError("--modality and --mm-processor-kwargs need a --dataset whose rows have media_paths")
    if flags.use_timestamps:
        rows.sort(key=lambda row: row.timestamp_ms or 0)
    runs: list[Run] = []
    reports: list[Report] = []
    problems: list[str] = []
    steps: list[StepSample] = []
    interrupts: list[bool] = []
    with contextlib.ExitStack() as until_saved:
        with contextlib.ExitStack() as stack:
            start_log = stack.enter_context(open_log(flags.iteration_log, problems)) if flags.iteration_log else None
            llm = stack.enter_context(_open_llm(flags))
            max_queued = llm.info.limits["max_queued_requests"]
            if max(each or 0 for each in flags.concurrency) > max_queued:
                raise click.UsageError(f"--concurrency is above the worker's max_queued_requests, {max_queued}")
            rows = rows or _built_in_rows(llm, flags.num_requests)
            if flags.iteration_log or flags.plot:
                steps = stack.enter_context(follow_iterations(llm, start_log() if start_log else None, problems))
            warm_up(llm, flags.warmup)
            # From here until the files are saved, Ctrl-C only stops the measuring, so that no results are lost.
            until_saved.enter_context(on_interrupt(lambda: interrupts.append(True)))
            for concurrency in flags.concurrency:
                arrivals = _arrivals(flags, rows)
                keep = bool(flags.output_json)
                run = measure(
                    llm,
                    rows,
                    concurrency,
                    arrivals,
                    streaming=flags.streaming,
                    keep_outputs=keep,
                    mm_processor_kwargs=flags.mm_processor_kwargs,
                )
                runs.append(run)
                reports.append(build_report(run, llm.info, flags.dataset and str(flags.dataset)))
                problems += run.tally.problems
                with contextlib.suppress(OSError):  # Even if standard output is closed, the files must be saved.
                    print_report(reports[-1])
                if interrupts or run.tally.interrupted or run.tally.worker_died:
                    break
        _save(flags, runs, reports, steps, problems)
    if len(runs) > 1:
        print_sweep(reports)
    exit_on_problems(problems, bool(interrupts) or runs[-1].tally.interrupted)


def _check_flags(flags: SimpleNamespace) -> None:
    check_connect_flags(vars(flags))
    if flags.request_rate and flags.use_timestamps:
        raise click.UsageError("--request-rate and --use-timestamps both set the arrivals; give one")
    if (flags.use_timestamps or flags.scale != 1) and not flags.dataset:
        raise click.UsageError("--use-timestamps and --scale need --dataset")
    if any(math.isnan(each or 0) for each in (flags.request_rate, flags.speed, flags.scale)):
        raise click.UsageError("--request-rate, --speed and --scale must be numbers")
    if flags.speed and not flags.use_timestamps:
        raise click.UsageError("--speed goes with --use-timestamps")
    if flags.plot and flags.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError("--plot takes a .png, .svg or .pdf file")
    log = Path(flags.iteration_log) if flags.iteration_log and not is_zmq_address(flags.iteration_log) else None
    trace = flags.trace and Path(flags.trace).expanduser()
    check_output_paths(flags.dataset, flags.report_json, flags.output_json, flags.request_json, flags.plot, log, trace)


def _open_llm(flags: SimpleNamespace) -> LLM:
    if (flags.iteration_log or flags.plot) and flags.iter_stats_max_iterations is None:
        flags.iter_stats_max_iterations = _STATS_RECORDS
    return open_llm(vars(flags))


def _built_in_rows(llm: LLM, count: int) -> list[Row]:
    """Prompts of 32 to 96 tokens and outputs of 16 to 48, scaled down if the worker's limits are lower."""
    unit = max(min(16, llm.info.limits["max_seq_len"] // 9, llm.info.limits["max_input_len"] // 6), 1)
    rows = make_rows(
        count or 16,
        inputs=lambda rng: rng.randint(2 * unit, 6 * unit),
        outputs=lambda rng: rng.randint(unit, 3 * unit),
        vocab_size=llm.info.vocab_size,
    )
    return list(rows)


def _arrivals(flags: SimpleNamespace, rows: list[Row]) -> Iterator[float] | None:
    if flags.use_timestamps:
        return trace_arrivals(rows, flags.speed or 1)
    return poisson_arrivals(flags.request_rate, flags.seed) if flags.request_rate else None


def _save(
    flags: SimpleNamespace, runs: list[Run], reports: list[Report], steps: list[StepSample], problems: list[str]
) -> None:
    """Writes each file that was asked for. One that cannot be written is added to `problems`."""

    @contextlib.contextmanager
    def writing(path: Path) -> Iterator[None]:
        try:
            yield
        except click.ClickException as error:  # The other files may still be written.
            problems.append(error.message)
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")

    def write_json(path: Path, for_each_run: list[Any], indent: int | None = None) -> None:
        is_sweep = len(flags.concurrency) > 1
        with writing(path):
            write_file(path, json.dumps(for_each_run if is_sweep else for_each_run[0], indent=indent).encode() + b"\n")

    if flags.report_json:
        write_json(flags.report_json, reports, indent=2)
    if flags.output_json:
        write_json(flags.output_json, [run.outputs for run in runs])
    if flags.request_json:
        write_json(flags.request_json, [[describe_request(timing) for timing in run.timings] for run in runs])
    if flags.plot and any(run.timings for run in runs):
        with writing(flags.plot):
            from tailrace_tools.bench.serving.plot import plot  # matplotlib takes a second to import.

            write_file(flags.plot, plot(flags.plot.suffix[1:], runs, reports, steps))
