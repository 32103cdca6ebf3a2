"""Engines that misbehave as the worker shuts down. Workers import this module by name."""

import ctypes
import sys
import time

from tailrace_executor.worker.health import Health
from tests.engines import ScriptedEngine


class RaisingEngine(ScriptedEngine):
    def close(self):
        raise OSError("the device is busy")


class ExitingEngine(ScriptedEngine):
    def close(self):
        sys.exit(0)


class HangingEngine(ScriptedEngine):
    def close(self):
        print("closing", flush=True)
        time.sleep(3600)


class GilHoldingEngine(ScriptedEngine):
    def close(self):
        ctypes.PyDLL(None).sleep(3600)  # Unlike CDLL, PyDLL keeps the GIL during a call.


class UnabortableEngine(ScriptedEngine):
    def abort(self, sequence_id):
        raise OSError("the device is busy")


class HealthBreakingEngine(ScriptedEngine):
    """Stands for a fault in the worker's own part of a shutdown."""

    def step(self):
        Health.set_ready = None
        return super().step()
