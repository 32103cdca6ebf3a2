"""Reads the worker's iteration stats during a benchmark, for --iteration-log and --plot."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import click
import zmq

from tailrace import LLM, TailraceError
from tailrace_rpc.host.addresses import is_ipv6
from tailrace_tools.output_files import OutputFile

Write = Callable[[str], object]

_READER_TIMEOUT = 10  # Seconds to wait for the zmq socket that receives the log.


class StepSample(NamedTuple):
    time: float  # Seconds since the epoch.
    batch_size: int
    cache_use: float  # The fraction of KV cache blocks in use.


def is_zmq_address(target: str) -> bool:
    return target.startswith(("tcp://", "ipc://"))


@contextlib.contextmanager
def open_log(target: str, problems: list[str]) -> Iterator[Callable[[], Write]]:
    """Yields `start`, which begins the log and returns a function that writes one line to it.

    An earlier file is left as it is until `start` is called.
    `target` is a file, or the address of a bound zmq PULL socket, which gets a message for each line.
    """
    if not is_zmq_address(target):
        with OutputFile(Path(target)) as file:

            def start() -> Write:
                file.start_afresh()
                return lambda line: file.write(line.encode() + b"\n")

            yield start
        return
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.sndhwm = 0  # Queue without limit if the reader is slow.
        socket.linger = 0
        socket.ipv6 = is_ipv6(target.removeprefix("tcp://").rpartition(":")[0])
        socket.immediate = 1  # The socket becomes writable only once the reader is connected.
        socket.sndtimeo = 1000 * _READER_TIMEOUT
        try:
            socket.connect(target)
        except zmq.ZMQError as error:
            raise click.ClickException(f"cannot send the iteration log to {target}: {error}") from None
        if not socket.poll(1000 * _READER_TIMEOUT, zmq.POLLOUT):
            raise click.ClickException(f"no PULL socket is bound at {target} to take the iteration log")
        yield lambda: socket.send_string
        began = time.monotonic()
        with contextlib.suppress(zmq.Again):
            socket.send_json({"end": True})
        socket.close(1000 * _READER_TIMEOUT)
        context.term()
        # zmq does not report whether it flushed the queue. If closing took the whole timeout, it did not.
        if time.monotonic() - began >= _READER_TIMEOUT - 0.1:
            problems.append(f"the reader at {target} did not take the end of the iteration log")


@contextlib.contextmanager
def follow_iterations(llm: LLM, write: Write | None, problems: list[str]) -> Iterator[list[StepSample]]:
    """Yields a list to which a thread adds each step from now on. The thread also passes each record to `write`.

    When the context ends it reads once more, so that the last steps are not missed.
    """
    steps: list[StepSample] = []
    stopping = threading.Event()
    llm.get_stats(timeout=0)  # Discards the records from before now.

    def log(record: object) -> None:
        nonlocal write
        try:
            if write:
                write(json.dumps(record))
        except (OSError, zmq.ZMQError, click.ClickException) as error:
            problems.append(f"the iteration log ends early, as it cannot be written: {error}")
            write = None

    def follow() -> None:
        lost = 0
        is_last = False
        try:
            while not is_last:
                is_last = stopping.wait(0.1)
                for record in llm.get_stats(timeout=0):
                    lost += record["numLostRecords"]
                    cache = record["kvCacheStats"]
                    when = datetime.fromisoformat(record["timestamp"]).timestamp()
                    use = cache["usedNumBlocks"] / max(cache["maxNumBlocks"], 1)
                    steps.append(StepSample(when, record["inflightBatchingStats"]["numScheduledRequests"], use))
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
