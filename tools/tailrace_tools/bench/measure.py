"""Timing, comparing and printing, shared by the benchmarks."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from tailrace_rpc.auth.keys import Key, write_key

K = TypeVar("K")


def cpu_seconds(pid: int) -> float:
    """User and system time of all of a process's threads, to the nanosecond."""
    return time.clock_gettime(~pid << 3 | 2)  # The clock id that clock_getcpuclockid(3) gives on Linux.


def time_call(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    """Calls `call` with the other arguments, and returns the seconds that it took."""
    began = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - began


def take_turns(measures: Mapping[K, Callable[[], float]], rounds: int) -> dict[K, list[float]]:
    """Calls each function once a round, and returns what each returned, by round.

    Every other round runs in reverse order, so that a drift in the machine's speed favours none of them.
    """
    figures: dict[K, list[float]] = {name: [] for name in measures}
    for number in range(rounds):
        order = list(measures)
        if number % 2:
            order.reverse()
        for name in order:
            figures[name].append(measures[name]())
    return figures


def time_in_turns(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    return take_turns({name: partial(time_call, call) for name, call in calls.items()}, rounds)


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median of the rounds' ratios. Dividing within a round cancels noise that affects both sides."""
    return median(top / bottom for top, bottom in zip(numerators, denominators, strict=True))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False)
    console.width = console.width if console.is_terminal else 160
    with console.capture() as capture:  # If rich wrote to a closed pipe itself, it would exit the process.
        console.print(table)
    print(capture.get(), end="", flush=True)


def verdict(figure: float, target: float, *, at_least: bool, unit: str = "x") -> list[str]:
    """Two cells for a table: the target, and whether the figure meets it."""
    met = figure >= target if at_least else figure <= target
    return [f"{'at least' if at_least else 'at most'} {target:g}{unit}", "met" if met else "MISSED"]


@contextlib.contextmanager
def scratch_key() -> Iterator[Path]:
    """Yields the path of a new root key, in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "key")
        write_key(Key.generate(), path)
        yield path
