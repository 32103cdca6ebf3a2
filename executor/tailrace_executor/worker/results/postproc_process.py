"""The engine loop's handle on one postprocess worker, which is replaced whenever it dies or hangs."""

import contextlib
import itertools
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import zmq

from tailrace_executor.worker.loop_calls import LoopCalls
from tailrace_rpc.datapath.pipes import Receiver, Sender
from tailrace_rpc.errors import LoadError, TailraceError, describe
from tailrace_rpc.host.descriptors import check_descriptors
from tailrace_rpc.host.process import Child
from tailrace_rpc.host.silence import SilenceTimer
from tailrace_rpc.internal.v1.processes_pb2 import (
    PostprocCommand,
    PostprocessorLaunch,
    PostprocessorReport,
    PostprocessorStarted,
)
from tailrace_rpc.limits import heartbeat_period

logger = logging.getLogger("tailrace.worker")

_START_SECONDS = 60.0
_RETRY_SECONDS = 1.0
_sender_ids = itertools.count(1)


class PostprocProcess:
    """A supervisor thread starts and watches the process. The callbacks and all public methods run on the engine loop.

    While there is no process, commands wait for its successor. When a process is lost, so are the commands that
    it had not handled: `on_lost` must fail their requests.
    """

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        launch: PostprocessorLaunch,
        stall_timeout: float,
        loop_calls: LoopCalls,
        on_report: Callable[[PostprocessorReport], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self.pid: int | None = None
        self.sender_id: int | None = None  # The live process's id in the frames that it sends.
        self.started: Future[None] = Future()  # Of the first process. If that cannot start, no other is tried.
        self._context = context
        self._launch = launch
        self._stall_timeout = stall_timeout
        self._loop_calls = loop_calls
        self._on_report = on_report
        self._on_lost = on_lost
        self._commands: Sender | None = None
        self._backlog: list[bytes] = []
        self._closed = False
        threading.Thread(target=self._supervise, name="tailrace-postproc", daemon=True).start()

    def handle(self, command: PostprocCommand) -> None:
        if self._commands:
            self._commands.send(command.SerializeToString())  # If the process is dead, the supervisor will report it.
        else:
            self._backlog.append(command.SerializeToString())

    def close(self) -> None:
        self._closed = True

    def _connect(self, sender_id: int, address: str, key: bytes) -> None:
        self.sender_id, self._commands = sender_id, Sender(self._context, address, key)
        for payload in self._backlog:
            self._commands.send(payload)
        self._backlog.clear()

    def _disconnect(self, reason: str) -> None:
        if self._commands:
            self._commands.close()
        self.sender_id, self._commands, self._backlog = None, None, []
        if not self._closed:
            logger.warning("%s", reason)
            self._on_lost(reason)

    def _supervise(self) -> None:
        while not self._closed:
            try:
                self._loop_calls.call_soon(partial(self._disconnect, self._run_one()))
            except (TailraceError, OSError, zmq.ZMQError) as error:
                if not self.started.done():
                    self.started.set_exception(error)
                    return
                self._loop_calls.call_soon(
                    partial(self._disconnect, f"a postprocess worker could not start: {describe(error)}")
                )
                time.sleep(_RETRY_SECONDS)

    def _run_one(self) -> str:
        """Starts a process and waits until it ends or hangs. Returns what happened to it."""
        check_descriptors("the worker")
        with contextlib.ExitStack() as stack:
            command_key, report_key = secrets.token_bytes(32), secrets.token_bytes(32)
            reports = stack.enter_context(contextlib.closing(Receiver(self._context).expect(report_key)))
            launch = PostprocessorLaunch(
                sender_id=next(_sender_ids),
                command_key=command_key,
                report_key=report_key,
                report_address=reports.address,
                heartbeat_seconds=heartbeat_period(self._stall_timeout),
            )
            launch.MergeFrom(self._launch)
            child = Child("tailrace_executor.postproc")
            stack.callback(child.stop, 0)
            child.tell(launch.SerializeToString())
            answer = PostprocessorStarted.FromString(child.answer(_START_SECONDS))
            if not answer.command_address:
                raise LoadError(answer.error or f"a postprocess worker {child.ending.result(5)} as it started")
            self._loop_calls.call_soon(partial(self._connect, launch.sender_id, answer.command_address, command_key))
            self.pid = child.pid
            stack.callback(setattr, self, "pid", None)
            if not self.started.done():
                self.started.set_result(None)
            return f"the postprocess worker (pid {child.pid}) {self._watch(child, reports)}"

    def _watch(self, child: Child, reports: Receiver) -> str:
        period = heartbeat_period(self._stall_timeout)
        silence, reports_received = SilenceTimer(period), 0
        exited, exit_signal = os.pipe()  # Closing the write end lets the poller notice the child's exit.
        child.ending.add_done_callback(lambda _: os.close(exit_signal))
        poller = zmq.Poller()
        poller.register(reports.socket, zmq.POLLIN)
        poller.register(exited, zmq.POLLIN)
        try:
            while silence.tick(reports_received) < self._stall_timeout and not self._closed:
                ready = dict(poller.poll(int(1000 * period) + 1))
                while frame := reports.receive():
                    reports_received += 1
                    if frame.payload:  # An empty report is only a heartbeat.
                        self._loop_calls.call_soon(
                            partial(self._on_report, PostprocessorReport.FromString(frame.payload))
                        )
                if exited in ready:
                    return child.ending.result()
        finally:
            os.close(exited)
        return f"made no progress for stall_timeout ({self._stall_timeout:g} s), and was killed"
