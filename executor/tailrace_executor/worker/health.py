"""Detects a stalled engine loop, and gives the answers of `grpc.health.v1`."""

import asyncio
import logging

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from tailrace_rpc.host.silence import SilenceTimer
from tailrace_rpc.limits import heartbeat_period

logger = logging.getLogger("tailrace.worker")


class LoopProgress:
    """A counter that the engine loop advances as it works, and that the gRPC thread watches."""

    def __init__(self) -> None:
        self.is_idle = True  # The loop is waiting for work, which is no stall.
        self.count = 0

    def advance(self) -> None:
        self.count += 1


class Health:
    """Runs on the gRPC thread. Readiness needs a loaded model and no stall; liveness needs only the latter."""

    def __init__(self, progress: LoopProgress) -> None:
        self.service = health.aio.HealthServicer()
        self.stalled_seconds = 0.0
        self._progress = progress
        self._ready = self._stuck = False

    async def set_ready(self, ready: bool) -> None:
        self._ready = ready
        serving = ready and not self._stuck
        for name, good in (("", serving), ("readiness", serving), ("liveness", not self._stuck)):
            await self.service.set(name, HealthCheckResponse.SERVING if good else HealthCheckResponse.NOT_SERVING)

    async def watch(self, stall_timeout: float) -> None:
        period = heartbeat_period(stall_timeout)
        silence = SilenceTimer(period)
        while True:
            await asyncio.sleep(period)
            if self._progress.is_idle:
                silence.reset()
            self.stalled_seconds = silence.tick(self._progress.count)
            if self._stuck != (self.stalled_seconds >= stall_timeout):
                self._stuck = not self._stuck
                logger.warning("the engine loop is %s", "stuck" if self._stuck else "running again")
                await self.set_ready(self._ready)
