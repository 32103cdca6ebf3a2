"""`tailrace bench watchers`: how much throughput a busy engine loses to open Watch streams."""

import contextlib
import secrets
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click

from tailrace import LLM, SamplingParams
from tailrace_rpc.auth.keys import load_key
from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import Channel, Stream
from tailrace_rpc.errors import RequestError
from tailrace_tools.bench.measure import median_ratio, print_table, scratch_key, take_turns, time_call, verdict
from tailrace_tools.bench.serving.load import warm_up
from tailrace_tools.datasets.rows import read_rows
from tailrace_tools.options import DEFAULT_MODEL, FILE_PATH


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--dataset", required=True, type=FILE_PATH, help="A dataset, whose rows are all sent at once.")
@click.option("--watchers", "count", type=click.IntRange(1), default=8, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=4, show_default=True)
def watchers(model: str, dataset: Path, count: int, rounds: int) -> None:
    """Compare tokens per second with and without open Watch streams, half for stats and half for KV events."""
    rows = read_rows(dataset)
    params = [SamplingParams(max_tokens=row.output_tokens, ignore_eos=True) for row in rows]
    with scratch_key() as key_file, LLM(model, key_file=key_file) as llm:
        prompts = [row.prompt(llm.info.vocab_size) for row in rows]
        warm_up(llm, 4)

        def rate(streams: int) -> float:
            with _watching(llm.info.address, key_file, streams):
                took = time_call(llm.generate, prompts, params, use_tqdm=False, cache_salt=secrets.token_hex(8))
            return sum(row.output_tokens for row in rows) / took

        rates = take_turns({streams: partial(rate, streams) for streams in (0, count)}, rounds)
    cost = 100 * (1 - median_ratio(rates[count], rates[0]))
    lines = [[str(key), f"{median(each):.1f}", f"{min(each):.1f} to {max(each):.1f}"] for key, each in rates.items()]
    lines[1] += [f"{cost:.1f}%", *verdict(cost, 3, at_least=False, unit="%")]
    print_table("Output tokens per second", ["watchers", "median", "range", "cost", "target", ""], lines)


@contextlib.contextmanager
def _watching(address: str, key_file: Path, count: int) -> Iterator[None]:
    """Keeps `count` Watch streams open, each on its own connection and read by its own thread."""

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
            while next(stream).more:  # Catch up with the log before the timing starts.
                pass
            threading.Thread(target=read, args=(stream,), daemon=True).start()
        yield
