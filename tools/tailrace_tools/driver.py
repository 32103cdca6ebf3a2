"""Running many rows through the asyncio SDK, and accounting for each: finished, failed or never run."""

import asyncio
import contextlib
import re
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from tailrace import LLM, EngineDeadError, RequestError
from tailrace_tools.datasets.rows import Row


@dataclass
class Failures:
    """Rows that failed alike: their messages differ at most in numbers."""

    cause: str
    task_ids: list[Any] = field(default_factory=list)


@dataclass
class Tally:
    total: int
    finished: int = 0
    failures: dict[str, Failures] = field(default_factory=dict)
    interrupted: bool = False
    worker_died: bool = False

    @property
    def failed(self) -> int:
        return sum(len(group.task_ids) for group in self.failures.values())

    @property
    def problems(self) -> list[str]:
        lines = []
        for group in sorted(self.failures.values(), key=lambda group: -len(group.task_ids)):
            some = ", ".join(map(str, group.task_ids[:5])) + (", ..." if len(group.task_ids) > 5 else "")
            lines.append(f"{len(group.task_ids)} of {self.total} requests failed (task_id {some}): {group.cause}")
        if left := self.total - self.finished - self.failed:
            cause = "interrupted" if self.interrupted else "the worker is gone"
            lines.append(f"{left} of {self.total} requests did not finish: {cause}")
        return lines


@contextlib.contextmanager
def on_interrupt(callback: Callable[[], object]) -> Iterator[None]:
    """Ctrl-C and SIGTERM call `callback`, and raise nothing."""
    previous = {number: signal.signal(number, lambda *_: callback()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def drive(
    llm: LLM,
    rows: Sequence[Row],
    run: Callable[[Row, float], Awaitable[None]],
    concurrency: int | None,
    arrivals: Iterator[float] | None = None,
    label: str = "Requests",
) -> Tally:
    """Calls `run(row, start)` for each row, until Ctrl-C or the worker's death.

    With `arrivals`, in seconds from now, a row's clock starts when it arrives, even if it then waits for a slot.
    Without, it starts when the row has its slot.
    """
    tally = Tally(len(rows))
    feeder: asyncio.Task[None] | None = None
    most = llm.info.limits["max_queued_requests"]
    slots = asyncio.Semaphore(min(concurrency or most, most))

    def fail(row: Row, error: RequestError | EngineDeadError) -> None:
        tally.failures.setdefault(re.sub(r"\d+", "N", str(error)), Failures(str(error))).task_ids.append(row.task_id)
        if isinstance(error, EngineDeadError) and feeder:
            tally.worker_died = True
            feeder.cancel()

    async def one(row: Row, start: float | None) -> None:
        try:
            await run(row, start or time.perf_counter())
            tally.finished += 1
        except (RequestError, EngineDeadError) as error:
            fail(row, error)
        finally:
            slots.release()
        bar.update()

    async def feed(tasks: asyncio.TaskGroup) -> None:
        began = time.perf_counter()
        for row in rows:
            start = None if arrivals is None else began + next(arrivals)
            await asyncio.sleep(0)  # A burst must not keep results from being timed as they come.
            while start and (early := start - time.perf_counter()) > 0:
                await asyncio.sleep(min(early, 1))
                try:
                    llm.generate([], use_tqdm=False)  # It sends nothing, and raises if the worker has died.
                except EngineDeadError as error:
                    fail(row, error)
                    return
            await slots.acquire()
            tasks.create_task(one(row, start))

    async def main() -> None:
        nonlocal feeder
        task = asyncio.current_task()
        assert task
        try:
            with on_interrupt(partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)):
                async with asyncio.TaskGroup() as tasks:
                    feeder = tasks.create_task(feed(tasks))
        except asyncio.CancelledError:  # Cancelling the rows' tasks has aborted their requests.
            tally.interrupted = True
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None

    with tqdm(total=len(rows), desc=label, unit="req", dynamic_ncols=True) as bar:
        asyncio.run(main())
    return tally


def conclude(problems: Sequence[str], interrupted: bool) -> None:
    for line in problems:
        click.echo(f"Error: {line}", err=True)
    if problems or interrupted:
        raise SystemExit(130 if interrupted else 1)


def check_outputs(source: Path | None, *paths: Path | None) -> None:
    """Finds, before the model loads, a file that could not be written after the run. It changes none."""
    taken = {source.resolve()} if source else set()
    for path in filter(None, paths):
        if path.resolve() in taken and not path.is_char_device():
            raise click.UsageError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
        existed = path.exists()
        try:
            if not path.is_fifo():
                path.open("a").close()
        except OSError as error:
            raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
        if not existed:
            path.resolve().unlink()
