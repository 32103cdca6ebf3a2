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

from tailrace_executor.worker.loop_calls import Mailbox
from tailrace_rpc.datapath.pipes import Receiver, Sender
from tailrace_rpc.errors import LoadError, TailraceError, describe
from tailrace_rpc.host.descriptors import check_descriptors
from tailrace_rpc.host.process import Child
from tailrace_rpc.host.silence import Silence
from tailrace_rpc.internal.v1.processes_pb2 import Order, PostprocessorLaunch, PostprocessorReport, PostprocessorStarted
from tailrace_rpc.limits import heartbeat_period

logger = logging.getLogger("tailrace.worker")

_START_SECONDS = 60.0
_RETRY_SECONDS = 1.0
_sender_ids = itertools.count(1)


class PoolLane:
    """A thread of its own starts and watches the process, and reaches the engine loop through the mailbox.

    While there is no process, orders wait for the next. `on_down` must forget those that were sent before.
    """

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        launch: PostprocessorLaunch,
        stall_timeout: float,
        mailbox: Mailbox,
        on_report: Callable[[PostprocessorReport], None],
        on_down: Callable[[str], None],
    ) -> None:
        self.pid: int | None = None
        self.sender_id = -1
        self.started: Future[None] = Future()  # The first process's start. If that fails, there is no other.
        self._context = context
        self._launch = launch
        self._stall_timeout = stall_timeout
        self._mailbox = mailbox
        self._on_report = on_report
        self._on_down = on_down
        self._orders: Sender | None = None
        self._backlog: list[bytes] = []
        self._closed = False
        threading.Thread(target=self._supervise, name="tailrace-pool", daemon=True).start()

    def handle(self, order: Order) -> None:
        if self._orders:
            self._orders.send(order.SerializeToString())  # If the process has gone, its thread will say so.
        else:
            self._backlog.append(order.SerializeToString())

    def close(self) -> None:
        self._closed = True

    def _up(self, sender_id: int, address: str, key: bytes) -> None:
        self.sender_id, self._orders = sender_id, Sender(self._context, address, key)
        for payload in self._backlog:
            self._orders.send(payload)
        self._backlog.clear()

    def _down(self, reason: str) -> None:
        if self._orders:
            self._orders.close()
        self.sender_id, self._orders, self._backlog = -1, None, []
        if not self._closed:
            logger.warning("%s", reason)
            self._on_down(reason)

    def _supervise(self) -> None:
        while not self._closed:
            try:
                self._mailbox.post(partial(self._down, self._run_one()))
            except (TailraceError, OSError, zmq.ZMQError) as error:
                if not self.started.done():
                    self.started.set_exception(error)
                    return
                self._mailbox.post(partial(self._down, f"a postprocess worker could not start: {describe(error)}"))
                time.sleep(_RETRY_SECONDS)

    def _run_one(self) -> str:
        """One process, from start to end. Returns why it ended."""
        check_descriptors("the worker")
        with contextlib.ExitStack() as stack:
            order_key, report_key = secrets.token_bytes(32), secrets.token_bytes(32)
            reports = stack.enter_context(contextlib.closing(Receiver(self._context).expect(report_key)))
            launch = PostprocessorLaunch(
                sender_id=next(_sender_ids),
                order_key=order_key,
                report_key=report_key,
                report_address=reports.address,
                heartbeat_seconds=heartbeat_period(self._stall_timeout),
            )
            launch.MergeFrom(self._launch)
            child = Child("tailrace_executor.postproc")
            stack.callback(child.stop, 0)
            child.tell(launch.SerializeToString())
            answer = PostprocessorStarted.FromString(child.answer(_START_SECONDS))
            if not answer.order_address:
                raise LoadError(answer.error or f"a postprocess worker {child.ending.result(5)} as it started")
            self._mailbox.post(partial(self._up, launch.sender_id, answer.order_address, order_key))
            self.pid = child.pid
            stack.callback(setattr, self, "pid", None)
            if not self.started.done():
                self.started.set_result(None)
            return f"the postprocess worker (pid {child.pid}) {self._watch(child, reports)}"

    def _watch(self, child: Child, reports: Receiver) -> str:
        period = heartbeat_period(self._stall_timeout)
        silence, heard = Silence(period), 0
        exited, exit_signal = os.pipe()
        child.ending.add_done_callback(lambda _: os.close(exit_signal))
        poller = zmq.Poller()
        poller.register(reports.socket, zmq.POLLIN)
        poller.register(exited, zmq.POLLIN)
        try:
            while silence.tick(heard) < self._stall_timeout and not self._closed:
                ready = dict(poller.poll(int(1000 * period) + 1))
                while frame := reports.receive():
                    heard += 1
                    if frame.payload:
                        self._mailbox.post(partial(self._on_report, PostprocessorReport.FromString(frame.payload)))
                if exited in ready:
                    return child.ending.result()
        finally:
            os.close(exited)
        return f"made no progress for stall_timeout ({self._stall_timeout:g} s), and was killed"
