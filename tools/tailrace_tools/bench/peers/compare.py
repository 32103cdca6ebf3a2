"""`tailrace bench compare`: Tailrace, transformers, vLLM and llama.cpp, taking turns on the same workload."""

import contextlib
import importlib.util
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import psutil

from tailrace_tools.bench.measure import median_ratio, print_table, take_turns
from tailrace_tools.datasets.rows import Row, read_rows
from tailrace_tools.options import DEFAULT_MODEL, config_from_flags, llm_arguments, worker_flags

_FILE = click.Path(exists=True, dir_okay=False)
_NAMES = ("tailrace", "logits", "in-process", "transformers", "vllm", "llama.cpp")


class _Contender:
    """One engine in the comparison. It runs in a process of its own, as the function `factory` of `contender.py`."""

    def __init__(self, name: str, python: str, factory: str, arguments: dict[str, Any]) -> None:
        self.name = name
        self._command = [python, "-P", str(Path(__file__).with_name("contender.py")), factory, json.dumps(arguments)]
        self.launch_seconds: list[float] = []  # For each launch, the time until its first token.
        self.outputs: list[list[int]] = []  # From the latest `run`.

    @contextlib.contextmanager
    def running(self, prompt: list[int]) -> Iterator[None]:
        """Starts the process, and times it up to one token for `prompt`. On exit, kills its whole process group."""
        pipe = subprocess.PIPE
        began = time.perf_counter()
        with (
            tempfile.TemporaryFile("w+", errors="replace") as self._log,
            subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=self._log, text=True, start_new_session=True
            ) as self._process,
        ):
            try:
                self.run([prompt], [1])
                self.launch_seconds.append(time.perf_counter() - began)
                yield
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def run(self, prompts: list[list[int]], counts: list[int]) -> float:
        """Generates `counts[i]` tokens for `prompts[i]`, and returns the output tokens per second."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([prompts, counts]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            self._log.seek(0)
            raise click.ClickException(f"{self.name} failed:\n{''.join(self._log.readlines()[-8:]).rstrip()}")
        seconds, self.outputs = json.loads(answer)
        if list(map(len, self.outputs)) != counts:
            raise click.ClickException(f"{self.name} did not give each row its output_tokens: do they fit the context?")
        return sum(counts) / float(seconds)

    def peak_memory(self) -> int:
        """The sum of the resident high-water marks of the process and its descendants."""
        leader = psutil.Process(self._process.pid)
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in (leader, *leader.children(recursive=True)))
        return sum(int(kib) << 10 for status in statuses for kib in re.findall(r"VmHWM:\s*(\d+) kB", status))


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
@click.option(
    "--skip", multiple=True, type=click.Choice(_NAMES[1:]), help="Leave this engine out. Repeat the flag for more."
)
@click.option(
    "--vllm-python", type=_FILE, help="The Python of an environment with vLLM. Default: this Python, if it has vLLM."
)
@click.option("--gguf", type=_FILE, help="The model as a GGUF file. Without it, llama.cpp is left out.")
@click.option("--llama-server", type=_FILE, help="llama.cpp's server. Default: the one on PATH.")
@worker_flags
def compare(
    model: str,
    datasets: tuple[str, ...],
    rounds: int,
    launches: int,
    top_p: float | None,
    skip: tuple[str, ...],
    vllm_python: str | None,
    gguf: str | None,
    llama_server: str | None,
    **flags: Any,
) -> None:
    """Compare output tokens per second with transformers, vLLM and llama.cpp.

    In the table, `logits` is Tailrace also returning generation logits, and `in-process` is Tailrace's engine
    called directly, with no worker process.
    """
    from tailrace_executor.engine.model.checkpoint import Checkpoint
    from tailrace_executor.tokenizer import Tokenizer
    from tailrace_tools.bench.peers.hardware import describe_limit

    if gguf:
        llama_server = llama_server or shutil.which("llama-server")
        if not llama_server:
            raise click.UsageError("--gguf needs llama-server on PATH, or --llama-server")
    if llama_server and not gguf:
        raise click.UsageError("--llama-server needs --gguf")
    all_rows = [read_rows(Path(dataset)) for dataset in datasets]
    config = config_from_flags(model, flags)
    if any(row.lora_request for rows in all_rows for row in rows):
        raise click.UsageError("rows with lora_request are for `bench throughput`; the peers would run without them")
    checkpoint = Checkpoint(config)
    tokenizer = Tokenizer(config.tokenizer or model, config)

    def tokens(row: Row) -> list[int]:
        prompt = row.prompt(tokenizer.backend.get_vocab_size())
        return tokenizer.encode(prompt, True) if isinstance(prompt, str) else list(prompt)

    workloads = [([tokens(row) for row in rows], [row.output_tokens for row in rows]) for rows in all_rows]
    theirs = {"model": model, "top_p": top_p}
    ours = theirs | {"options": llm_arguments(flags)}
    longest = max(len(prompt) + count for workload in workloads for prompt, count in zip(*workload, strict=True))
    slots = min(max(map(len, all_rows)), 64)
    server = {"program": llama_server, "gguf": gguf, "top_p": top_p, "slots": slots, "longest": longest}
    if not vllm_python and importlib.util.find_spec("vllm"):
        vllm_python = sys.executable
    # For each of _NAMES: the Python that runs it (None if it cannot run), its factory, and the factory's arguments.
    setups: list[tuple[str | None, str, dict[str, Any]]] = [
        (sys.executable, "tailrace", ours),
        (sys.executable, "tailrace", ours | {"logits": True}),
        (sys.executable, "engine", ours),
        (sys.executable, "transformers", theirs),
        (vllm_python, "vllm", theirs),
        (sys.executable if gguf else None, "llama_cpp", server),
    ]
    contenders = [
        _Contender(name, python, factory, arguments)
        for name, (python, factory, arguments) in zip(_NAMES, setups, strict=True)
        if python and name not in skip
    ]
    first_prompts, first_counts = workloads[0]
    # Shuffled, so that they differ from the prompts that are measured.
    warmup_prompts = [random.Random(0).sample(prompt, len(prompt))[:64] for prompt in first_prompts[:4]]
    warmup_counts = [min(count, 8) for count in first_counts[:4]]
    launch_prompt = warmup_prompts[0][:8]
    for _ in range(launches - 1):  # These launches are only timed. The last one, below, also runs the workloads.
        for each in contenders:
            with each.running(launch_prompt):
                pass
    with contextlib.ExitStack() as stack:
        for each in contenders:
            click.echo(f"Starting {each.name}", err=True)
            stack.enter_context(each.running(launch_prompt))
            each.run(warmup_prompts, warmup_counts)
        for dataset, workload in zip(datasets, workloads, strict=True):
            rates = take_turns({each: partial(_run_and_log, each, *workload) for each in contenders}, rounds)
            _report(Path(dataset).name, rates, greedy=not top_p)
            click.echo(describe_limit(checkpoint, *workload))


def _run_and_log(contender: _Contender, prompts: list[list[int]], counts: list[int]) -> float:
    rate = contender.run(prompts, counts)
    click.echo(f"{contender.name}: {rate:.1f} tokens/s", err=True)
    return rate


def _report(name: str, rates: dict[_Contender, list[float]], *, greedy: bool) -> None:
    first = next(iter(rates))  # Tailrace, which cannot be skipped.
    lines = []
    for each, samples in rates.items():
        same = sum(ours == theirs for ours, theirs in zip(first.outputs, each.outputs, strict=True))
        speed = [
            f"{median(samples):.1f}",
            f"{min(samples):.1f} to {max(samples):.1f}",
            f"{median_ratio(rates[first], samples):.2f}x",
        ]
        costs = [f"{median(each.launch_seconds):.1f}", f"{each.peak_memory() >> 20}"]
        lines.append([each.name, *speed, *costs, f"{same} of {len(first.outputs)}" if greedy else ""])
    header = ["", "median", "range", "tailrace is", "launch, s", "peak MiB", "same outputs"]
    print_table(f"Output tokens per second on {name}", header, lines)
