"""Following the worker's iteration stats during a benchmark, for a log and for plots."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

import click
import zmq

from tailrace import LLM, TailraceError

Write = Callable[[str], object]

_PEER_SECONDS = 10


class Step(NamedTuple):
    time: float
    batch_size: int
    cache_use: float


def is_zmq_address(target: str) -> bool:
    return target.startswith(("tcp://", "ipc://"))


@contextlib.contextmanager
def open_log(target: str, problems: list[str]) -> Iterator[Write]:
    """JSON Lines to a file, or one message for each line to a PULL socket that is bound at the address."""
    if not is_zmq_address(target):
        file = open(target, "w", buffering=1)  # noqa: SIM115
        try:
            yield lambda line: file.write(line + "\n")
        finally:
            with contextlib.suppress(OSError):  # The write that failed has been reported.
                file.close()
        return
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.sndhwm, socket.linger, socket.immediate, socket.sndtimeo = 0, 0, 1, 1000 * _PEER_SECONDS
        try:
            socket.connect(target)
        except zmq.ZMQError as error:
            raise click.ClickException(f"cannot send the iteration log to {target}: {error}") from None
        if not socket.poll(1000 * _PEER_SECONDS, zmq.POLLOUT):
            raise click.ClickException(f"no PULL socket is bound at {target} to take the iteration log")
        yield socket.send_string
        began = time.monotonic()
        with contextlib.suppress(zmq.Again):
            socket.send_json({"end": True})
        socket.close(1000 * _PEER_SECONDS)
        context.term()
        if time.monotonic() - began >= _PEER_SECONDS - 0.1:
            problems.append(f"the reader at {target} did not take the end of the iteration log")


@contextlib.contextmanager
def follow_iterations(llm: LLM, write: Write | None, problems: list[str]) -> Iterator[list[Step]]:
    """From now until the context ends, and then whatever is left."""
    steps: list[Step] = []
    stopping = threading.Event()
    llm.get_stats(timeout=0)

    def log(record: object) -> None:
        nonlocal write
        try:
            if write:
                write(json.dumps(record))
        except (OSError, zmq.ZMQError) as error:
            problems.append(f"the iteration log ends early, as it cannot be written: {error}")
            write = None

    def follow() -> None:
        lost, is_last = 0, False
        try:
            while not is_last:
                is_last = stopping.wait(0.1)
                for record in llm.get_stats(timeout=0):
                    lost += record["numLostRecords"]
                    cache, when = record["kvCacheStats"], datetime.fromisoformat(record["timestamp"]).timestamp()
                    use = cache["usedNumBlocks"] / max(cache["maxNumBlocks"], 1)
                    steps.append(Step(when, record["inflightBatchingStats"]["numScheduledRequests"], use))
                    log(record)
        except TailraceError as error:
            problems.append(f"the iteration stats end early: {error}")
        if lost:
            problems.append(f"{lost} iterations fell off the worker's log unread; raise --iter-stats-max-iterations")

    thread = threading.Thread(target=follow, name="tailrace-iterations")
    thread.start()
    try:
        yield steps
    finally:
        stopping.set()
        thread.join()
