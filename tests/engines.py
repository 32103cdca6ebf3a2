"""Engines that misbehave on purpose. Workers import this module by name."""

import json
import subprocess
import sys
import time

from tailrace_rpc.errors import RequestError
from tailrace_tools.bench.null_engine import NullEngine

# A prompt that starts with one of these makes the engine do that.
CRASH, HANG, LONG_PREFILL, REFUSE, SPAWN = range(49100, 49105)


class ScriptedEngine(NullEngine):
    """The model's name is a JSON object of settings."""

    def __init__(self, config, context):
        super().__init__(config, context)
        settings = json.loads(config.model)
        self._pace = settings["pace"]
        self._context = context
        if settings["load_seconds"]:
            context.report("taking its time")
            time.sleep(settings["load_seconds"])

    def add(self, request):
        if request.prompt[0] == REFUSE:
            raise RequestError("this engine does not like the prompt")
        super().add(request)

    def step(self):
        time.sleep(self._pace)
        return super().step()

    def _start(self, request, output):
        order = request.prompt[0]
        if order == CRASH:
            raise ZeroDivisionError("the engine broke")
        if order == HANG:
            time.sleep(3600)
        if order == SPAWN:
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        for _ in range(request.prompt[1] * 10 if order == LONG_PREFILL else 0):
            time.sleep(0.1)
            self._context.progress()
        super()._start(request, output)
