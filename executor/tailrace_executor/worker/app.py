"""Assembles a worker: its gRPC server on a side thread, its signal handling, and its exit."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import grpc

from tailrace_executor.worker.identity import Identity
from tailrace_executor.worker.lifecycle import Lifecycle
from tailrace_executor.worker.services.control import ControlService
from tailrace_executor.worker.services.inference import InferenceService
from tailrace_executor.worker.services.telemetry import TelemetryService
from tailrace_executor.worker.services.training import TrainingService
from tailrace_executor.worker.services.vocabulary import VocabularyService
from tailrace_rpc.auth.keys import Key
from tailrace_rpc.auth.signing import Verifier
from tailrace_rpc.control import methods
from tailrace_rpc.control.server import Handler, bind, make_health_server, make_server
from tailrace_rpc.host.descriptors import raise_descriptor_limit
from tailrace_rpc.v1.control_pb2 import InitWorkerResponse, WorkerConfig

logger = logging.getLogger("tailrace.worker")

T = TypeVar("T")

_GRACE_SECONDS = 0.25  # At exit, for the last replies to be sent. Streams that are still open then are cut.


async def _make_lifecycle(identity: Identity, drain_timeout: float) -> Lifecycle:
    """A coroutine, since `Lifecycle` binds to the running event loop."""
    return Lifecycle(identity, drain_timeout)


class Worker:
    """Made on the main thread, which then calls `listen` and `run`."""

    def __init__(self, identity: Identity, *, keepalive: bool = True, drain_timeout: float = 0) -> None:
        raise_descriptor_limit()
        self.before_exit: Callable[[], object] = lambda: None  # Called once every client has been told of the end.
        self._aio = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._aio.run_forever, name="tailrace-grpc", daemon=True)
        self._thread.start()
        self._lifecycle = self._run_on_grpc_thread(_make_lifecycle(identity, drain_timeout))
        self._server = self._run_on_grpc_thread(self._make_server(identity.key, keepalive))
        self._watch_signals()

    def listen(self, address: str, credentials: grpc.ServerCredentials | None = None) -> str:
        """Starts to answer calls, and returns the address with its port filled in."""
        return self._run_on_grpc_thread(self._listen(address, credentials))

    def listen_on_this_host(self) -> str:
        """Call it before `listen`. Returns a further address, which needs no TLS since it is a Unix socket."""
        address = f"unix-abstract:tailrace-{secrets.token_hex(16)}"
        self._server.add_insecure_port(address)
        return address

    def fail(self, reason: str) -> None:
        """Ends the worker with status 1. Any thread may call it."""
        self._lifecycle.from_any_thread(self._lifecycle.end)(reason, 1)

    def listen_for_probes(self, address: str) -> str:
        """Also serves health alone, in plaintext, on a second address."""
        return self._run_on_grpc_thread(self._listen_for_probes(address))

    def load(self, config: WorkerConfig, report: Callable[[InitWorkerResponse], object]) -> None:
        """Loads a model as InitWorker does, with no caller. If the load fails, the worker exits."""

        async def follow() -> None:
            async for response in self._lifecycle.load(config):
                with contextlib.suppress(OSError):  # A closed standard output must not hide a failed load.
                    report(response)
                if response.HasField("failure"):
                    self._lifecycle.end("its model did not load", 1)

        self._aio.call_soon_threadsafe(self._lifecycle.spawn, follow())

    def run(self) -> NoReturn:
        self._lifecycle.run_main_thread()
        self._thread.join()  # The gRPC thread ends the process.
        sys.exit(1)

    def _run_on_grpc_thread(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._aio).result()

    async def _make_server(self, key: Key, keepalive: bool) -> grpc.aio.Server:
        lifecycle = self._lifecycle
        await lifecycle.health.set_ready(False)
        control, training, telemetry, inference, vocabulary = (
            ControlService(lifecycle, key),
            TrainingService(lifecycle, key),
            TelemetryService(lifecycle),
            InferenceService(lifecycle, key),
            VocabularyService(lifecycle),
        )
        handlers: dict[methods.Method[Any, Any], Handler] = {
            methods.INIT_WORKER: control.init_worker,
            methods.ATTACH: control.attach,
            methods.ABORT: control.abort,
            methods.SHUTDOWN: control.shutdown,
            methods.RESET_PREFIX_CACHE: control.reset_prefix_cache,
            methods.UPDATE_WEIGHTS: training.update_weights,
            methods.STAGE_WEIGHTS: training.stage_weights,
            methods.PAUSE_GENERATION: training.pause_generation,
            methods.RESUME_GENERATION: training.resume_generation,
            methods.SLEEP: training.sleep,
            methods.WAKE_UP: training.wake_up,
            methods.GENERATE: inference.generate,
            methods.TOKENIZE: inference.tokenize,
            methods.DETOKENIZE: vocabulary.detokenize,
            methods.GET_VOCABULARY: vocabulary.get_vocabulary,
            methods.WATCH_STATS: telemetry.watch_stats,
            methods.WATCH_KV_CACHE_EVENTS: telemetry.watch_kv_cache_events,
            methods.GET_WORKER_INFO: control.get_worker_info,
            methods.FETCH_STATS: telemetry.fetch_stats,
            methods.FETCH_KV_CACHE_EVENTS: telemetry.fetch_kv_cache_events,
            methods.MEET: lambda request: lifecycle.loop.kv_transfer.service.meet(request),
            methods.MOVE: lambda request: lifecycle.loop.kv_transfer.service.move(request),
            methods.RELEASE: lambda request: lifecycle.loop.kv_transfer.service.release(request),
        }
        verifier = Verifier(key, lifecycle.instance_id)
        return make_server(handlers, verifier, lifecycle.health.service, keepalive=keepalive)

    async def _listen_for_probes(self, address: str) -> str:
        self._probe_server = make_health_server(self._lifecycle.health.service)
        address = bind(self._probe_server, address)
        await self._probe_server.start()
        return address

    async def _listen(self, address: str, credentials: grpc.ServerCredentials | None) -> str:
        identity = self._lifecycle.identity
        identity.address, identity.tls = bind(self._server, address, credentials), credentials is not None
        await self._server.start()
        self._lifecycle.spawn(self._exit_at_end())
        return identity.address

    async def _exit_at_end(self) -> None:
        await self._lifecycle.ended
        await asyncio.sleep(0.01)  # Lets open streams send the reason, which they cannot once the server stops.
        status = self._lifecycle.exit_status
        try:
            await asyncio.wait_for(self._server.stop(_GRACE_SECONDS), 2 * _GRACE_SECONDS)
        except TimeoutError:
            pass
        except Exception:
            logger.critical("the gRPC server failed to stop", exc_info=True)
            status = 1
        await asyncio.to_thread(self.before_exit)
        # Exit without waiting for the main thread, which may be deep in a load or a step. The operating
        # system frees all that the worker holds.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(status)

    def _watch_signals(self) -> None:
        """Python runs signal handlers on the main thread, which may be stuck, so this uses the wake-up descriptor."""
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        stopping = (signal.SIGTERM, signal.SIGINT)
        for number in stopping:
            signal.signal(number, lambda *_: None)
        signal.set_wakeup_fd(writer)

        def on_signal() -> None:
            if os.read(reader, 1)[0] in stopping:  # The first signal drains requests, and a second stops at once.
                self._lifecycle.stop(drain=not self._lifecycle.stopping)

        self._aio.call_soon_threadsafe(self._aio.add_reader, reader, on_signal)
