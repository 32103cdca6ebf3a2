"""Stops and starts a `Trainable` engine, and changes it while it stands still. It all runs on the engine loop.

One call at a time goes through these steps, which `services/training.py` takes in order:

1. `begin`, after which new requests wait at the gate.
2. `stop_engine`, once `has_no_requests_to_wait_for`.
3. `pause`, `update` or `sleep`, once `is_settled`.
4. `end`, whichever step the call got to. The engine goes on unless it is paused or asleep.
"""

from collections.abc import Sequence, Set
from typing import Any, cast

from grpc import StatusCode

from tailrace_executor.engine import SleepPart, Trainable, WeightTensor
from tailrace_executor.worker.disaggregation.kv_transfer import KvTransfer
from tailrace_executor.worker.loader import LoadedModel
from tailrace_executor.worker.requests.gate import Gate
from tailrace_executor.worker.results.running import RunningSequences
from tailrace_executor.worker.state.attachment import Request
from tailrace_executor.worker.telemetry.stats import Stats
from tailrace_executor.worker.training.stagings import Stagings
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1 import control_pb2 as pb

_TAGS = {SleepPart.KV_CACHE: "kv_cache", SleepPart.WEIGHTS: "model"}


class TrainingControls:
    def __init__(
        self,
        loaded: LoadedModel,
        gate: Gate,
        running: RunningSequences,
        kv_transfer: KvTransfer,
        stagings: Stagings,
        stats: Stats,
    ) -> None:
        self.state = pb.TrainingState()  # It is replaced and never changed, so any thread may read it.
        self._loaded = loaded
        self._engine = cast(Trainable, loaded.engine)
        self._gate = gate
        self._running = running
        self._kv_transfer = kv_transfer
        self._stagings = stagings
        self._stats = stats
        self._version = 0
        self._is_paused = False
        self._asleep: set[SleepPart] = set()
        self._in_call = False  # Between `begin` and `end`.
        self._engine_is_stopped = False
        self._awaited: list[Request] = []
        self._shutdown: RequestError | None = None

    def check(self, source: Sequence[WeightTensor] | str) -> Any:
        return self._engine.check_weights(source)

    def begin(self, mode: int) -> None:
        self._refuse_at_shutdown()
        self._in_call = True
        self._gate.close()
        if mode == pb.PAUSE_MODE_ABORT:
            self.abort_requests()
        elif mode == pb.PAUSE_MODE_WAIT and not self._engine_is_stopped:
            self._awaited = self._gate.earlier()

    def abort_requests(self) -> None:
        """Leaves those that wait for a pause to end."""
        for request in self._gate.earlier():
            self._running.abort(request)

    def has_no_requests_to_wait_for(self) -> bool:
        while self._awaited and not self._must_wait_for(self._awaited[-1]):
            self._awaited.pop()
        return not self._awaited

    def stop_engine(self) -> None:
        self._set_stopped(True)

    def is_settled(self) -> bool:
        return self._engine.is_settled

    def pause(self) -> None:
        self._refuse_at_shutdown()
        self._is_paused = True
        self._publish()

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._publish()
        self._go_on()

    def update(self, checked: Any, version: int) -> None:
        self._end_split_requests("its weights were updated")
        self._engine.update_weights(checked, version)
        self._kv_transfer.tickets.set_fingerprint(self._loaded.engine.info.fingerprint)
        self._version = version
        self._asleep.discard(SleepPart.WEIGHTS)
        self._publish()

    def sleep(self, parts: Set[SleepPart]) -> None:
        self._refuse_at_shutdown()
        self._end_split_requests("it went to sleep")
        self._stagings.release_idle_memory()
        self._engine.sleep(parts)
        self._asleep |= parts
        self._publish()

    def wake_up(self, parts: Set[SleepPart]) -> None:
        for part in sorted(parts & self._asleep):  # One at a time, so that the state is right if the second fails.
            self._engine.wake_up({part})
            self._asleep.remove(part)
            self._publish()
        self._go_on()

    def end(self) -> None:
        self._in_call, self._awaited = False, []
        self._go_on()

    def drain(self, error: RequestError) -> None:
        """At shutdown: ends a pause, so that requests can finish. A sleeping worker fails them instead."""
        self._shutdown = error
        if self._asleep:
            for request in self._gate.unfinished():
                self._running.fail(request, error)
        self.resume()

    def _must_wait_for(self, request: Request) -> bool:
        # Requests at the gate keep their images' memory until the call ends. So if this request is still waiting
        # for such memory, it might never start.
        return request.is_unfinished and not (self._gate.holds_images and request.id in request.account.unplanned)

    def _go_on(self) -> None:
        if not (self._in_call or self._is_paused):
            self._gate.open()
            self._set_stopped(bool(self._asleep))

    def _set_stopped(self, stopped: bool) -> None:
        if stopped != self._engine_is_stopped:
            self._engine_is_stopped = stopped
            self._engine.set_paused(stopped)
            self._stats.changed = True  # So that the loop steps, even if the last step was blocked.

    def _end_split_requests(self, why: str) -> None:
        """Fails those that have yet to hand blocks over or receive them: the blocks would be stale, or gone."""
        self._kv_transfer.leases.end_all(f"has ended at the context worker: {why}")
        error = RequestError(f"the worker dropped this split request: {why}", StatusCode.ABORTED)
        for request in self._gate.earlier():
            if request.plan.context_only or (request.plan.ticket and not request.prefilled):
                self._running.fail(request, error)

    def _refuse_at_shutdown(self) -> None:
        if self._shutdown:
            raise self._shutdown.with_traceback(None)

    def _publish(self) -> None:
        sleeping = sorted(_TAGS[part] for part in self._asleep)
        self.state = pb.TrainingState(
            weight_version=self._version, paused=self._is_paused, sleeping=sleeping, revision=self.state.revision + 1
        )
        cause = f"the worker is asleep ({' and '.join(sleeping)}), and takes no requests until it is woken up"
        self._gate.refusal = RequestError(cause, StatusCode.UNAVAILABLE) if sleeping else None
        self._stats.changed = True  # The next step has the engine's KV events, and records the memory in use.
