"""`tailrace bench compare`: Tailrace, transformers and the installed peers, in turns on one workload."""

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

from tailrace_tools.bench.measure import print_table, ratio, take_turns
from tailrace_tools.datasets.rows import Row, read_rows
from tailrace_tools.options import DEFAULT_MODEL, config_from_flags, llm_arguments, worker_flags

_FILE = click.Path(exists=True, dir_okay=False)
_NAMES = ("tailrace", "logits", "in-process", "transformers", "vllm", "llama.cpp")


class _Contender:
    """A process that runs `contender.py`."""

    def __init__(self, name: str, python: str, maker: str, arguments: dict[str, Any]) -> None:
        self.name = name
        self._command = [python, "-P", str(Path(__file__).with_name("contender.py")), maker, json.dumps(arguments)]
        self.launches: list[float] = []
        self.outputs: list[list[int]] = []

    @contextlib.contextmanager
    def running(self, prompt: list[int]) -> Iterator[None]:
        began, pipe = time.perf_counter(), subprocess.PIPE
        with (
            tempfile.TemporaryFile("w+", errors="replace") as self._log,
            subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=self._log, text=True, start_new_session=True
            ) as self._process,
        ):
            try:
                self.run([prompt], [1])
                self.launches.append(time.perf_counter() - began)
                yield
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def run(self, prompts: list[list[int]], counts: list[int]) -> float:
        """Output tokens per second."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([prompts, counts]), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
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
    help="All its rows are sent at once. Repeat the flag for more.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--launches", type=click.IntRange(1), default=1, show_default=True, help="Times to start each.")
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), help="Sample at temperature 1. Default: greedy.")
@click.option("--skip", multiple=True, type=click.Choice(_NAMES[1:]), help="Leave this one out. Repeat it for more.")
@click.option("--vllm-python", type=_FILE, help="The Python of an environment with vLLM. Default: this one, if it has.")
@click.option("--gguf", type=_FILE, help="The model for llama.cpp, which runs only with it.")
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

    `logits` is Tailrace returning generation logits, and `in-process` its engine with no worker.
    """
    from tailrace_executor.engine.model.checkpoint import Checkpoint
    from tailrace_executor.tokenizer import Tokenizer
    from tailrace_tools.bench.peers.hardware import describe_limit

    if gguf and not (llama_server := llama_server or shutil.which("llama-server")):
        raise click.UsageError("--gguf needs llama-server on PATH, or --llama-server")
    if llama_server and not gguf:
        raise click.UsageError("--llama-server needs --gguf")
    all_rows, config = [read_rows(Path(dataset)) for dataset in datasets], config_from_flags(model, flags)
    if any(row.lora_request for rows in all_rows for row in rows):
        raise click.UsageError("rows with lora_request are for `bench throughput`; the peers would run without them")
    checkpoint, tokenizer = Checkpoint(config), Tokenizer(config.tokenizer or model, config)

    def tokens(row: Row) -> list[int]:
        prompt = row.prompt(tokenizer.backend.get_vocab_size())
        return tokenizer.encode(prompt, True) if isinstance(prompt, str) else list(prompt)

    workloads = [([tokens(row) for row in rows], [row.output_tokens for row in rows]) for rows in all_rows]
    theirs = {"model": model, "top_p": top_p}
    ours = theirs | {"options": llm_arguments(flags)}
    longest = max(len(prompt) + count for workload in workloads for prompt, count in zip(*workload, strict=True))
    slots = min(max(map(len, all_rows)), 64)
    server = {"program": llama_server, "gguf": gguf, "top_p": top_p, "slots": slots, "longest": longest}
    here = sys.executable
    setups: list[tuple[str | None, str, dict[str, Any]]] = [
        (here, "tailrace", ours),
        (here, "tailrace", ours | {"logits": True}),
        (here, "engine", ours),
        (here, "transformers", theirs),
        (vllm_python or (here if importlib.util.find_spec("vllm") else None), "vllm", theirs),
        (gguf and here, "llama_cpp", server),
    ]
    contenders = [
        _Contender(name, python, maker, arguments)
        for name, (python, maker, arguments) in zip(_NAMES, setups, strict=True)
        if python and name not in skip
    ]
    others = [random.Random(0).sample(prompt, len(prompt))[:64] for prompt in workloads[0][0][:4]]
    for each in contenders * (launches - 1):
        with each.running(others[0][:8]):
            pass
    with contextlib.ExitStack() as stack:
        for each in contenders:
            click.echo(f"Starting {each.name}", err=True)
            stack.enter_context(each.running(others[0][:8]))
            each.run(others, [min(count, 8) for count in workloads[0][1][:4]])
        for dataset, workload in zip(datasets, workloads, strict=True):
            rates = take_turns({each: partial(_turn, each, *workload) for each in contenders}, rounds)
            _report(Path(dataset).name, rates, greedy=not top_p)
            click.echo(describe_limit(checkpoint, *workload))


def _turn(contender: _Contender, prompts: list[list[int]], counts: list[int]) -> float:
    rate = contender.run(prompts, counts)
    click.echo(f"{contender.name}: {rate:.1f} tokens/s", err=True)
    return rate


def _report(name: str, rates: dict[_Contender, list[float]], *, greedy: bool) -> None:
    first, lines = next(iter(rates)), []
    for each, own in rates.items():
        same = sum(ours == theirs for ours, theirs in zip(first.outputs, each.outputs, strict=True))
        speed = [f"{median(own):.1f}", f"{min(own):.1f} to {max(own):.1f}", f"{ratio(rates[first], own):.2f}x"]
        costs = [f"{median(each.launches):.1f}", f"{each.peak_memory() >> 20}"]
        lines.append([each.name, *speed, *costs, f"{same} of {len(first.outputs)}" if greedy else ""])
    header = ["", "median", "range", "tailrace is", "launch, s", "peak MiB", "same outputs"]
    print_table(f"Output tokens per second on {name}", header, lines)
