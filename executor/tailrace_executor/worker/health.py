"""Whether the engine loop is getting anywhere, and the answers of `grpc.health.v1`."""

import asyncio
import logging

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from tailrace_rpc.host.silence import Silence
from tailrace_rpc.limits import heartbeat_period

logger = logging.getLogger("tailrace.worker")


class Pulse:
    """The engine loop writes this, and the gRPC thread reads it."""

    def __init__(self) -> None:
        self.idle = True
        self.beats = 0

    def beat(self) -> None:
        self.beats += 1


class Health:
    """Lives on the gRPC thread."""

    def __init__(self, pulse: Pulse) -> None:
        self.service = health.aio.HealthServicer()
        self.stalled_seconds = 0.0
        self._pulse = pulse
        self._ready = self._stuck = False

    async def set_ready(self, ready: bool) -> None:
        self._ready = ready
        serving = ready and not self._stuck
        for name, good in (("", serving), ("readiness", serving), ("liveness", not self._stuck)):
            await self.service.set(name, HealthCheckResponse.SERVING if good else HealthCheckResponse.NOT_SERVING)

    async def watch(self, stall_timeout: float) -> None:
        period = heartbeat_period(stall_timeout)
        silence = Silence(period)
        while True:
            await asyncio.sleep(period)
            self.stalled_seconds = silence.tick(object() if self._pulse.idle else self._pulse.beats)
            if self._stuck != (self.stalled_seconds >= stall_timeout):
                self._stuck = not self._stuck
                logger.warning("the engine loop is %s", "stuck" if self._stuck else "running again")
                await self.set_ready(self._ready)
