"""`tailrace bench watchers`: what open Watch streams cost a busy engine."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import click

from tailrace import LLM, SamplingParams
from tailrace_rpc import methods
from tailrace_rpc.channel import Channel, Stream
from tailrace_rpc.errors import RequestError
from tailrace_rpc.keys import load_key
from tailrace_tools.bench.load import warm_up
from tailrace_tools.bench.measure import print_table, scratch_key, verdict
from tailrace_tools.datasets.rows import read_rows
from tailrace_tools.options import DEFAULT_MODEL


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option(
    "--dataset",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="As for `bench throughput`.",
)
@click.option("--watchers", "count", type=click.IntRange(1), default=8, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=4, show_default=True)
def watchers(model: str, dataset: Path, count: int, rounds: int) -> None:
    """Compare tokens per second with and without watchers, half on stats and half on KV events."""
    rows = read_rows(dataset)
    params = [SamplingParams(max_tokens=row.output_tokens, ignore_eos=True) for row in rows]
    rates: dict[int, list[float]] = {0: [], count: []}
    with scratch_key() as key_file, LLM(model, key_file=key_file) as llm:
        prompts = [row.prompt(llm.info.vocab_size) for row in rows]
        warm_up(llm, 4)
        # Without, with, with, without: a machine that drifts favours neither.
        for turn, open_streams in enumerate(([0, count, count, 0] * rounds)[: 2 * rounds]):
            with _watching(llm.info.address, key_file, open_streams):
                began = time.perf_counter()
                outputs = llm.generate(prompts, params, use_tqdm=False, cache_salt=str(turn))
                tokens = sum(output.outputs[0].length for output in outputs)
                rates[open_streams].append(tokens / (time.perf_counter() - began))
    cost = 100 * (1 - median(rates[count]) / median(rates[0]))
    lines = [[str(key), f"{median(each):.1f}", f"{min(each):.1f} to {max(each):.1f}"] for key, each in rates.items()]
    lines[1] += [f"{cost:.1f}%", *verdict(cost, 3, at_least=False, unit="%")]
    print_table("Output tokens per second", ["watchers", "median", "range", "cost", "target", ""], lines)


@contextlib.contextmanager
def _watching(address: str, key_file: Path, count: int) -> Iterator[None]:
    """Each watcher has its own connection, and starts at the end of the log."""

    def read(stream: Stream[Any]) -> None:
        with contextlib.suppress(RequestError):  # Closing the channel ends the stream.
            for _ in stream:
                pass

    with contextlib.ExitStack() as stack:
        for number in range(count):
            channel = stack.enter_context(contextlib.closing(Channel(address, load_key(key_file))))
            channel.hello()
            method: methods.Method[Any, Any] = methods.WATCH_KV_CACHE_EVENTS if number % 2 else methods.WATCH_STATS
            stream = channel.stream(method, method.request())
            while next(stream).more:
                pass
            threading.Thread(target=read, args=(stream,), daemon=True).start()
        yield
