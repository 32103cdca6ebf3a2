"""Puts a worker together: the gRPC server on a side thread, signals, and the exit."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import grpc

from tailrace_executor.worker.identity import Site
from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_executor.worker.services.control import ControlService
from tailrace_executor.worker.services.inference import InferenceService
from tailrace_executor.worker.services.telemetry import TelemetryService
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.auth.signing import Verifier
from tailrace_rpc.control import methods
from tailrace_rpc.control.server import Handler, bind, make_health_server, make_server
from tailrace_rpc.host.descriptors import raise_descriptor_limit
from tailrace_rpc.v1.control_pb2 import InitWorkerResponse, WorkerConfig

T = TypeVar("T")

_CLOSING_SECONDS = 0.25  # For last replies to leave. Streams that are still open then are cut.


async def _made_on_loop(site: Site, drain_timeout: float) -> Lifecycle:
    return Lifecycle(site, drain_timeout)


class Worker:
    """Made on the main thread, which then calls `listen` and `run`."""

    def __init__(self, site: Site, *, keepalive: bool = True, drain_timeout: float = 0) -> None:
        raise_descriptor_limit()
        self._aio = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._aio.run_forever, name="tailrace-grpc", daemon=True)
        self._thread.start()
        self._life = self._call(_made_on_loop(site, drain_timeout))
        self._server = self._call(self._assemble(site.key, keepalive))
        self._watch_signals()

    def listen(self, address: str, credentials: grpc.ServerCredentials | None = None) -> str:
        """Starts to answer calls, and returns the address with its port filled in."""
        return self._call(self._listen(address, credentials))

    def listen_for_probes(self, address: str) -> str:
        """Also serves health alone, in plaintext, on a second address."""
        return self._call(self._listen_for_probes(address))

    def load(self, config: WorkerConfig, report: Callable[[InitWorkerResponse], object]) -> None:
        """What InitWorker does, begun from within. If it fails, the worker exits."""

        async def follow() -> None:
            async for response in self._life.load(config):
                report(response)
                if response.HasField("failure"):
                    self._life.end("its model did not load", 1)

        self._aio.call_soon_threadsafe(self._life.spawn, follow())

    def run(self) -> NoReturn:
        self._life.run_main_thread()
        self._thread.join()  # The gRPC thread ends the process.
        sys.exit(1)

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._aio).result()

    async def _assemble(self, key: Key, keepalive: bool) -> grpc.aio.Server:
        life = self._life
        await life.health.set_ready(False)
        control, telemetry, inference = ControlService(life, key), TelemetryService(life), InferenceService(life, key)
        handlers: dict[methods.Method[Any, Any], Handler] = {
            methods.INIT_WORKER: control.init_worker,
            methods.ATTACH: control.attach,
            methods.ABORT: control.abort,
            methods.SHUTDOWN: control.shutdown,
            methods.RESET_PREFIX_CACHE: control.reset_prefix_cache,
            methods.GENERATE: inference.generate,
            methods.TOKENIZE: inference.tokenize,
            methods.WATCH_STATS: telemetry.watch_stats,
            methods.WATCH_KV_CACHE_EVENTS: telemetry.watch_kv_cache_events,
            methods.GET_WORKER_INFO: control.get_worker_info,
            methods.FETCH_STATS: telemetry.fetch_stats,
            methods.FETCH_KV_CACHE_EVENTS: telemetry.fetch_kv_cache_events,
            methods.MEET: lambda request: life.loop.handoff.service.meet(request),
            methods.MOVE: lambda request: life.loop.handoff.service.move(request),
            methods.RELEASE: lambda request: life.loop.handoff.service.release(request),
        }
        verifier = Verifier(key, life.instance_id)
        return make_server(handlers, verifier, life.health.service, keepalive=keepalive)

    async def _listen_for_probes(self, address: str) -> str:
        self._probe_server = make_health_server(self._life.health.service)
        address = bind(self._probe_server, address)
        await self._probe_server.start()
        return address

    async def _listen(self, address: str, credentials: grpc.ServerCredentials | None) -> str:
        site = self._life.site
        site.address, site.tls = bind(self._server, address, credentials), credentials is not None
        await self._server.start()
        self._life.spawn(self._exit_at_end())
        return site.address

    async def _exit_at_end(self) -> None:
        await self._life.ended
        await asyncio.sleep(0.01)  # Streams write their last message; once the server stops, they cannot be told why.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._server.stop(_CLOSING_SECONDS), 2 * _CLOSING_SECONDS)
        # The main thread may be deep in a load or a step, and nothing is left that the kernel does not free.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(self._life.exit_status)

    def _watch_signals(self) -> None:
        """Python handlers wait for the main thread, which may be stuck. The wake-up descriptor does not."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        stopping = (signal.SIGTERM, signal.SIGINT)
        for number in stopping:
            signal.signal(number, lambda *_: None)
        signal.set_wakeup_fd(writer)

        def on_signal() -> None:
            if os.read(reader, 1)[0] in stopping:  # The first drains; a second does not wait.
                self._life.stop(drain=not self._life.stopping)

        self._aio.call_soon_threadsafe(self._aio.add_reader, reader, on_signal)
