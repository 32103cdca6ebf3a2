"""Runs a dataset's rows through the asyncio SDK, and counts each as finished, failed or unfinished."""

import asyncio
import contextlib
import re
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import click
from tqdm import tqdm

from tailrace import LLM, EngineDeadError, RequestError
from tailrace_tools.datasets.rows import Row

R = TypeVar("R", bound=Row)


@dataclass
class FailureGroup:
    """Rows whose error messages are the same apart from numbers. `cause` is the first of those messages."""

    cause: str
    task_ids: list[Any] = field(default_factory=list)


@dataclass
class Tally:
    """How the rows of one run ended."""

    total: int
    finished: int = 0
    failures: dict[str, FailureGroup] = field(default_factory=dict)  # By message, with its numbers masked.
    interrupted: bool = False
    worker_died: bool = False

    @property
    def failed(self) -> int:
        return sum(len(group.task_ids) for group in self.failures.values())

    @property
    def problems(self) -> list[str]:
        """An error line for each group of failures, the largest first, and one for any unfinished rows."""
        lines = []
        for group in sorted(self.failures.values(), key=lambda group: -len(group.task_ids)):
            examples = ", ".join(map(str, group.task_ids[:5])) + (", ..." if len(group.task_ids) > 5 else "")
            lines.append(f"{len(group.task_ids)} of {self.total} requests failed (task_id {examples}): {group.cause}")
        unfinished = self.total - self.finished - self.failed
        if unfinished:
            cause = "interrupted" if self.interrupted else "the worker is gone"
            lines.append(f"{unfinished} of {self.total} requests did not finish: {cause}")
        return lines


@contextlib.contextmanager
def on_interrupt(callback: Callable[[], object]) -> Iterator[None]:
    """Inside this context, Ctrl-C and SIGTERM call `callback` instead of stopping the program."""
    previous = {number: signal.signal(number, lambda *_: callback()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_rows(
    llm: LLM,
    rows: Sequence[R],
    run: Callable[[R, float], Awaitable[None]],
    concurrency: int | None,
    arrivals: Iterator[float] | None = None,
    label: str = "Requests",
) -> Tally:
    """Calls `run(row, start)` for each row, at most `concurrency` at a time, until Ctrl-C or the worker's death.

    `start` is the `perf_counter` time from which the row's latency counts. `arrivals` gives each row's arrival, in
    seconds from now, for an open loop: `start` is then the arrival, even if the row has to wait for a free slot.
    Without `arrivals`, it is when the row gets its slot.
    """
    tally = Tally(len(rows))
    failed: dict[int, str] = {}  # Each failed row's error message, by the row's index.
    feeder: asyncio.Task[None] | None = None
    max_queued = llm.info.limits["max_queued_requests"]
    slots = asyncio.Semaphore(min(concurrency or max_queued, max_queued))

    def fail(index: int, error: RequestError | EngineDeadError) -> None:
        failed[index] = str(error)
        if isinstance(error, EngineDeadError) and feeder:
            tally.worker_died = True
            feeder.cancel()

    async def run_one(index: int, start: float | None) -> None:
        try:
            await run(rows[index], start or time.perf_counter())
            tally.finished += 1
        except (RequestError, EngineDeadError) as error:
            fail(index, error)
        finally:
            slots.release()
        bar.update()

    async def feed(tasks: asyncio.TaskGroup) -> None:
        began = time.perf_counter()
        for index in range(len(rows)):
            start = None if arrivals is None else began + next(arrivals)
            await asyncio.sleep(0)  # Yield, so that a burst of arrivals does not delay the timing of results.
            while start and (wait := start - time.perf_counter()) > 0:
                await asyncio.sleep(min(wait, 1))
                try:
                    llm.generate([], use_tqdm=False)  # Sends nothing, but raises if the worker has died.
                except EngineDeadError as error:
                    fail(index, error)
                    return
            await slots.acquire()
            tasks.create_task(run_one(index, start))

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
    for index, message in sorted(failed.items()):  # In the input's order, since rows end in any.
        group = tally.failures.setdefault(re.sub(r"\d+", "N", message), FailureGroup(message))
        group.task_ids.append(rows[index].task_id)
    return tally


def exit_on_problems(problems: Sequence[str], interrupted: bool) -> None:
    """Prints the problems. Exits with status 130 if interrupted, or 1 if there are problems, and otherwise returns."""
    for line in problems:
        click.echo(f"Error: {line}", err=True)
    if problems or interrupted:
        raise SystemExit(130 if interrupted else 1)
