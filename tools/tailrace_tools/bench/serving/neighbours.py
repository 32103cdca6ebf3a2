"""`tailrace bench neighbours`: what one client of a shared worker feels of another's large requests and backlogs."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal

import click

from tailrace import LLM, RequestOutput, SamplingParams
from tailrace_tools.bench.measure import print_table, scratch_key, time_call, verdict
from tailrace_tools.bench.serving import noisy_clients
from tailrace_tools.options import DEFAULT_MODEL

_NOISES = [
    ("prompts of {:,} bytes", noisy_clients.huge_prompt, 4_000_000),
    ("chats of {:,} messages", noisy_clients.huge_chat, 100_000),
    ("n=256 with a salt of {:,} bytes", noisy_clients.huge_salt, 3_000_000),
    ("n=256 with {:,} stop ids", noisy_clients.many_stop_ids, 49_000),
    ("n=256 with {:,} bad ids", noisy_clients.many_bad_ids, 49_000),
]
_TRANSPORTS: tuple[Literal["zmq", "grpc"], ...] = ("zmq", "grpc")
_LONG = SamplingParams(max_tokens=512, ignore_eos=True)
_BACKLOG, _ABORTS = 3000, 20_000
_SILENCE_SECONDS, _ABORT_SECONDS = 0.3, 5
_NEWCOMER_STEPS = 2  # The step that is under way when a request arrives, and the one that computes its prompt.


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="It needs a chat template.")
@click.option("--engine", help="A custom engine, as module:Class.")
@click.option("--max-batch-size", type=click.IntRange(1), default=16, show_default=True)
@click.option("--seconds", type=click.FloatRange(0), default=10, show_default=True, help="The least for each noise.")
@click.option(
    "--scale",
    type=click.FloatRange(0.001, 1),
    default=1,
    show_default=True,
    help="Multiplies the sizes of the neighbours' requests, and their numbers.",
)
def neighbours(model: str, engine: str | None, max_batch_size: int, seconds: float, scale: float) -> None:
    """Measure a client of a shared worker beside large requests, backlogs and mass aborts."""
    with scratch_key() as key, LLM(model, engine=engine, max_batch_size=max_batch_size, key_file=key) as llm:
        llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=2))  # A warm-up.
        _print_silences(llm, key, seconds, scale)
        _print_newcomers(llm, key, round(scale * _BACKLOG))
        _print_aborts(llm, key, round(scale * _ABORTS))


def _print_silences(llm: LLM, key: Path, seconds: float, scale: float) -> None:
    def line(name: str, gaps: list[float], first_round: float) -> list[str]:
        figures = [f"{first_round:.1f}", f"{len(gaps) / sum(gaps):.1f}", f"{max(gaps):.3f}"]
        return [name, *figures, *verdict(max(gaps), _SILENCE_SECONDS, at_least=False, unit=" s")]

    lines = [line("nothing", _stream_gaps(llm, seconds, lambda: True)[0], 0)]
    for name, noise, full_size in _NOISES:
        size = round(scale * full_size)
        with noisy_clients.neighbour(partial(noise, size=size), llm.info.address, key) as has_done_a_round:
            lines.append(line(name.format(size), *_stream_gaps(llm, seconds, has_done_a_round)))
        _wait_until_idle(llm)
    header = ["beside a client that sends", "its first took, s", "updates/s", "longest silence, s", "target", ""]
    print_table("One stream", header, lines)


def _stream_gaps(llm: LLM, seconds: float, has_done_a_round: Callable[[], bool]) -> tuple[list[float], float]:
    """Streams for at least `seconds`. Returns the time before each update, and before the neighbour's first round."""
    gaps: list[float] = []
    first_round = 0.0
    began = last = time.perf_counter()
    while True:
        for step in llm.generate_async([5, 6], _LONG, streaming=True):
            now = time.perf_counter()
            gaps.append(now - last)
            last = now
            if not first_round and has_done_a_round():
                first_round = now - began
            if now - began >= seconds and first_round:
                step.abort()
                return gaps, first_round


def _print_newcomers(llm: LLM, key: Path, backlog: int) -> None:
    """The other client fills every slot with outputs that outlast the measurement."""
    loads = {
        f"{backlog:,} requests": (backlog, _LONG),
        "one request with n=256": (1, replace(_LONG, n=256, temperature=1)),
    }
    lines = []
    for name, (count, params) in loads.items():
        with LLM.connect(llm.info.address, key_file=key) as other:
            outputs = [other.generate_async([5, 6], params, streaming=True) for _ in range(count)]
            next(outputs[0])
            time.sleep(1)  # For the rest to reach the worker.
            waits = [_time_one_token(llm) for _ in range(9)]
        _wait_until_idle(llm)
        seconds, steps = (median(column) for column in zip(*waits, strict=True))
        lines.append([name, f"{seconds:.3f}", f"{steps:g}", *verdict(steps, _NEWCOMER_STEPS, at_least=False, unit="")])
    print_table("A new client's first token, median of 9", ["behind", "seconds", "engine steps", "target", ""], lines)


def _time_one_token(llm: LLM) -> tuple[float, int]:
    steps = _count_steps(llm)
    seconds = time_call(llm.generate, [7, 8], SamplingParams(max_tokens=1))
    return seconds, _count_steps(llm) - steps


def _count_steps(llm: LLM) -> int:
    return sum(llm.get_totals()["stepLatency"]["counts"])


def _print_aborts(llm: LLM, key: Path, count: int) -> None:
    lines = []
    for transport in _TRANSPORTS:
        with LLM.connect(llm.info.address, key_file=key, transport=transport) as other, ThreadPoolExecutor(1) as pool:
            burst = pool.submit(_submit_burst, other, count)
            slowest_call = time_call(llm.get_totals)
            while not burst.done():
                time.sleep(0.05)
                slowest_call = max(slowest_call, time_call(llm.get_totals))
            seconds = time_call(_abort_all, llm, burst.result())
        figures = [f"{slowest_call:.3f}", f"{seconds:.2f}"]
        lines.append([transport, *figures, *verdict(seconds, _ABORT_SECONDS, at_least=False, unit=" s")])
    header = ["transport", "slowest control call meanwhile, s", "all aborted, s", "target", ""]
    print_table(f"A burst of {count:,} requests, then abort() on each", header, lines)


def _submit_burst(llm: LLM, count: int) -> list[RequestOutput]:
    outputs = [llm.generate_async([5, 6], _LONG) for _ in range(count)]
    with contextlib.suppress(TimeoutError):
        outputs[-1].result(3)  # The worker has this long to take them in.
    return outputs


def _abort_all(llm: LLM, outputs: list[RequestOutput]) -> None:
    """Returns once every request has ended for its caller, and the worker runs none of them."""
    for output in outputs:
        output.abort()
    for output in outputs:
        output.result()
    _wait_until_idle(llm)


def _wait_until_idle(llm: LLM) -> None:
    """Follows the stats until the newest record shows no work. The worker must have run since the last call."""
    while True:
        newest = llm.get_stats(timeout=None)[-1]
        if not (newest["numActiveRequests"] or newest["numQueuedRequests"]):
            return
