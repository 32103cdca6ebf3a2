"""Gets a channel to a ready worker, by starting one and loading its model, or by waiting for a running one."""

import contextlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

from tailrace_rpc.auth.keys import Key, StrPath
from tailrace_rpc.control import methods
from tailrace_rpc.control.channel import Channel
from tailrace_rpc.errors import EngineDeadError, LoadError, RequestError
from tailrace_rpc.host.descriptors import check_descriptors
from tailrace_rpc.host.process import Child
from tailrace_rpc.host.silence import SilenceTimer
from tailrace_rpc.internal.v1.processes_pb2 import WorkerLaunch, WorkerListening
from tailrace_rpc.v1.control_pb2 import (
    WORKER_STATE_EMPTY,
    WORKER_STATE_LOADING,
    InitWorkerRequest,
    InitWorkerResponse,
    WorkerConfig,
)

logger = logging.getLogger("tailrace.client")

# Importing torch from a cold disk can keep a healthy worker from saying anything for a long time.
_SILENT_LOAD_SECONDS = 60.0
_SLOW_SECONDS = 10.0  # When stderr is not a terminal, print a progress line only this often.


def launch(config: WorkerConfig, key: Key) -> tuple[Child, Channel]:
    """Starts a worker and loads its model. On any error, Ctrl-C included, no process is left."""
    key.check_for_worker()
    check_descriptors("this process")
    with contextlib.ExitStack() as undo:
        child = Child("tailrace_executor.worker")
        undo.callback(child.stop, 0)
        child.tell(WorkerLaunch(key=key.to_line()).SerializeToString())
        try:
            address = WorkerListening.FromString(child.answer(_SILENT_LOAD_SECONDS)).address
            if not address:
                raise RequestError("it closed its start-up socket")
            channel = Channel(address, key)
            undo.callback(channel.close)
            channel.hello()
            init_worker(channel, config)
        except (RequestError, TimeoutError) as error:
            cause = child.ending.result() if child.wait(1) else f"does not answer ({error})"
            raise EngineDeadError(f"the worker (pid {child.pid}) {cause} while it loaded {config.model!r}") from None
        undo.pop_all()
    return child, channel


def connect_channel(address: str, key: Key, tls: bool | StrPath, wait: float) -> Channel:
    """A channel to a worker, which has `wait` seconds to appear and to become ready."""
    check_descriptors("this process")
    deadline = time.monotonic() + wait
    with contextlib.ExitStack() as undo:
        channel = Channel(address, key, tls)
        undo.callback(channel.close)
        info = channel.hello(wait, wait=True) if wait > 0 else channel.hello()
        while info.state in (WORKER_STATE_EMPTY, WORKER_STATE_LOADING) and time.monotonic() < deadline:
            time.sleep(0.1)  # Streaming a load's progress needs the admin scope, so poll instead.
            info = channel.hello()
        undo.pop_all()
    return channel


def init_worker(channel: Channel, config: WorkerConfig) -> None:
    """Loads a model, showing progress on standard error."""
    at_terminal = bool(sys.stderr and sys.stderr.isatty())
    last_printed = time.monotonic()
    with tqdm(bar_format="{desc} [{elapsed}]", disable=not at_terminal, leave=False, delay=1, miniters=0) as bar:
        for response in _init_responses(channel, config):
            if response.HasField("failure"):
                raise LoadError(response.failure.message, response.failure.traceback)
            if response.HasField("ready"):
                return
            line = f"Loading {config.model}: {response.progress.stage}"
            logger.debug("%s", line)
            bar.set_description_str(line, refresh=False)
            bar.update(0)
            if not at_terminal and time.monotonic() - last_printed > _SLOW_SECONDS:
                last_printed = time.monotonic()
                print(f"{line} [{response.progress.elapsed_seconds:.0f} s]", file=sys.stderr)


def _init_responses(channel: Channel, config: WorkerConfig) -> Iterator[InitWorkerResponse]:
    """Yields InitWorker's responses. A thread reads them, so that a silent worker can raise TimeoutError here."""
    stream = channel.stream(methods.INIT_WORKER, InitWorkerRequest(config=config))
    arrivals: queue.SimpleQueue[InitWorkerResponse | RequestError] = queue.SimpleQueue()

    def read() -> None:
        try:
            for response in stream:
                arrivals.put(response)
            arrivals.put(RequestError("the worker ended the load without a result"))
        except RequestError as error:
            arrivals.put(error)

    threading.Thread(target=read, name="tailrace-load", daemon=True).start()
    silence, received = SilenceTimer(1), 0
    limit = config.stall_timeout or _SILENT_LOAD_SECONDS
    try:
        while silence.tick(received) < max(limit, _SILENT_LOAD_SECONDS / 4):
            with contextlib.suppress(queue.Empty):
                arrival = arrivals.get(timeout=1)
                if isinstance(arrival, RequestError):
                    raise arrival
                received += 1
                yield arrival
        raise TimeoutError(f"it was silent for {silence.seconds:.0f} s")
    finally:
        stream.cancel()
