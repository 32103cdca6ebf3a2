"""Small things that every benchmark needs."""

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
    return time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid(3) returns.


def seconds(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - began


def take_turns(measures: Mapping[K, Callable[[], float]], rounds: int) -> dict[K, list[float]]:
    """Each one's figure in each round. Every other round goes backwards, so that drift favours none."""
    figures: dict[K, list[float]] = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            figures[name].append(measures[name]())
    return figures


def time_in_turns(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    return take_turns({name: partial(seconds, call) for name, call in calls.items()}, rounds)


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> float:
    """The median over rounds."""
    return median(top / bottom for top, bottom in zip(tops, bottoms, strict=True))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False)
    console.width = console.width if console.is_terminal else 120
    with console.capture() as capture:  # On a closed pipe, rich itself would end the process.
        console.print(table)
    print(capture.get(), end="", flush=True)


def verdict(figure: float, target: float, *, at_least: bool, unit: str = "x") -> list[str]:
    met = figure >= target if at_least else figure <= target
    return [f"{'at least' if at_least else 'at most'} {target:g}{unit}", "met" if met else "MISSED"]


@contextlib.contextmanager
def scratch_key() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_key(Key.generate(), path := Path(folder, "key"))
        yield path
