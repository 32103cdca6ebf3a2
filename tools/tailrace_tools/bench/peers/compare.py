"""`tailrace bench compare`: Tailrace and other engines, taking turns on the same workloads."""

import contextlib
import importlib.util
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from tailrace import TailraceError
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_tools.bench.accuracy.command import report_accuracy
from tailrace_tools.bench.accuracy.text import text_flag
from tailrace_tools.bench.gguf_file import label_files
from tailrace_tools.bench.peers.contest import launch_all, run_workload
from tailrace_tools.bench.peers.entrant import Entrant
from tailrace_tools.bench.peers.lineup import Lineup, Peers
from tailrace_tools.bench.peers.report import print_ratios, print_speeds
from tailrace_tools.bench.peers.roofline import ModelShape, hardware_limit
from tailrace_tools.bench.peers.selection import select, selection_flags
from tailrace_tools.bench.peers.workload import Workload
from tailrace_tools.bench.precision import llm_arguments_for_each, precision_flag
from tailrace_tools.datasets.rows import Row, read_rows
from tailrace_tools.options import DEFAULT_MODEL, config_from_flags, keep_earlier_trace, worker_flags

_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option(
    "--dataset",
    "datasets",
    required=True,
    multiple=True,
    type=_FILE,
    help="A dataset, whose rows are all sent at once. Repeat the flag for more.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--launches",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="How many times to start each engine, to time its launch.",
)
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    help="Sample with this top-p, at temperature 1. Default: greedy.",
)
@precision_flag
@text_flag
@selection_flags
@click.option(
    "--time-limit",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=600,
    show_default=True,
    help="The seconds that a peer may take for one run of a dataset. Its launch does not count.",
)
@click.option(
    "--vllm-python", type=_FILE, help="The Python of an environment with vLLM. Default: this Python, if it has vLLM."
)
@click.option(
    "--gguf",
    "ggufs",
    multiple=True,
    type=_FILE,
    help="The model as a GGUF file, for llama.cpp and OpenVINO. Repeat the flag for more.",
)
@click.option("--llama-server", type=_FILE, help="llama.cpp's server. Default: the one on PATH.")
@click.option("--openvino-python", type=_FILE, help="The Python of an environment with OpenVINO GenAI.")
@worker_flags
def compare(
    model: str,
    datasets: tuple[str, ...],
    rounds: int,
    launches: int,
    top_p: float | None,
    precisions: tuple[str, ...],
    text: str,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    time_limit: float,
    vllm_python: str | None,
    ggufs: tuple[str, ...],
    llama_server: str | None,
    openvino_python: str | None,
    **flags: Any,
) -> None:
    """Compare output tokens per second with transformers, vLLM, llama.cpp and OpenVINO GenAI.

    transformers and vLLM run at their default precision, in float32, and in bfloat16 if Tailrace does.
    llama.cpp and OpenVINO run each GGUF file, with the fastest of a few settings for each dataset.

    In the tables, `logits` is Tailrace also returning generation logits, and `in-process` is Tailrace's engine
    called directly, with no worker process. Both run at the first --precision.
    """
    config = config_from_flags(model, flags)
    variants = llm_arguments_for_each(precisions, flags)
    peers = _find_peers(vllm_python, ggufs, llama_server, openvino_python)
    workloads = _read_workloads(datasets, config)

    from tailrace_executor.engine.model.checkpoint import Checkpoint
    from tailrace_tools.bench.peers.hardware import describe_cpu, measure_hardware

    shape = ModelShape.of(Checkpoint(config))
    lineup = Lineup(model, top_p, shape, workloads)
    entrants = select([*lineup.ours(variants), *lineup.theirs(peers, variants, time_limit)], only, skip)
    keep_earlier_trace(flags)
    if "accuracy" not in skip:
        _add_divergences(entrants, config, variants, text)
    with contextlib.ExitStack() as stack:
        for each in entrants:
            stack.callback(each.close)
        entrants = launch_all(entrants, workloads[0], launches)
        hardware = measure_hardware()
        click.echo(f"CPU: {describe_cpu()}\nMeasured: {hardware}\n")
        for workload in workloads:
            results = run_workload(entrants, workload, rounds, tune="tuning" not in skip)
            print_speeds(workload, results, partial(hardware_limit, hardware, shape, workload), greedy=not top_p)
            print_ratios(workload, results)


def _find_peers(
    vllm_python: str | None, ggufs: tuple[str, ...], llama_server: str | None, openvino_python: str | None
) -> Peers:
    for flag, value in (("--llama-server", llama_server), ("--openvino-python", openvino_python)):
        if value and not ggufs:
            raise click.UsageError(f"{flag} needs --gguf")
    llama_server = llama_server or shutil.which("llama-server")
    if ggufs and not llama_server and not openvino_python:
        raise click.UsageError("--gguf needs llama-server on PATH, --llama-server or --openvino-python")
    if not vllm_python and importlib.util.find_spec("vllm"):
        vllm_python = sys.executable
    return Peers(vllm_python, llama_server, openvino_python, label_files(ggufs))


def _read_workloads(datasets: tuple[str, ...], config: WorkerConfig) -> list[Workload]:
    from tailrace_executor.tokenizer import Tokenizer

    all_rows = [read_rows(Path(dataset)) for dataset in datasets]
    if any(row.lora_request for rows in all_rows for row in rows):
        raise click.UsageError("rows with lora_request are for `bench throughput`; the peers would run without them")
    tokenizer = Tokenizer(config.tokenizer or config.model, config)

    def tokens(row: Row) -> list[int]:
        prompt = row.prompt(tokenizer.backend.get_vocab_size())
        return tokenizer.encode(prompt, True) if isinstance(prompt, str) else list(prompt)

    return [
        Workload(Path(dataset).name, [tokens(row) for row in rows], [row.output_tokens for row in rows])
        for dataset, rows in zip(datasets, all_rows, strict=True)
    ]


def _add_divergences(entrants: list[Entrant], config: WorkerConfig, variants: list[dict[str, Any]], text: str) -> None:
    """Uses workers of its own, so that their logits do not count in the entrants' peak memory."""
    click.echo("Measuring KL divergence", err=True)
    with_gguf = [each for each in entrants if "gguf" in each.arguments]
    ggufs = {each.arguments["gguf"]: each.precision.name for each in with_gguf}
    try:
        ours, theirs = report_accuracy(config, variants, ggufs, text)
    except (TailraceError, click.ClickException) as error:  # Such as an engine that returns no logits.
        click.echo(f"No KL divergence: {error}")
        return
    for each, mean_kl in zip((each for each in entrants if each.engine == "tailrace"), ours, strict=True):
        each.mean_kl = mean_kl
    for each in with_gguf:
        each.mean_kl = theirs.get(each.precision.name)
