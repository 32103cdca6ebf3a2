"""Engines that misbehave on purpose. Workers import this module by name."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from tailrace_executor.engine import Capability, StepOutput
from tailrace_executor.engine.scheduling.block_pool import BlockPool, BlockTable, wire_hash
from tailrace_executor.worker.capabilities import capabilities_of
from tailrace_rpc.errors import RequestError
from tailrace_tools.bench.null_engine import NullEngine

# A prompt that starts with one of these makes the engine do that.
CRASH, HANG, LONG_PREFILL, REFUSE, SPAWN = range(49100, 49105)
VERSIONS = range(49110, 49120)  # See EchoEngine.
HIDDEN_SIZE = 1024


class ScriptedEngine(NullEngine):
    """The model's name is a JSON object of settings."""

    def __init__(self, config, context):
        super().__init__(config, context)
        settings = json.loads(config.model)
        self._pace = settings.get("pace", 0)
        self._context = context
        if settings.get("load_seconds"):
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


class EchoEngine(ScriptedEngine):
    """Also has hidden states, which are minus their token's id, and weight versions.

    The token `VERSIONS[k]` and all after it come from version k, until the engine runs dry and goes back to 0.
    """

    def __init__(self, config, context):
        super().__init__(config, context)
        capabilities = capabilities_of(self) | {Capability.HIDDEN_STATES}
        self.info = replace(self.info, capabilities=capabilities, hidden_size=HIDDEN_SIZE)
        self._version = 0
        self._hidden_states = {}

    def step(self):
        if not self._scripts:
            self._version, self._hidden_states = 0, {}
        output = super().step()
        for sequence_id, token in zip(output.ids, output.tokens, strict=True):
            if rows := self._hidden_states.get(sequence_id):
                self.write_logits(rows, [-token])
            if token in VERSIONS:
                self._version = VERSIONS.index(token)
        output.weight_version = self._version
        return output

    def _start(self, request, output):
        super()._start(request, output)
        if request.generation_hidden_states:
            self._hidden_states[request.id] = request.generation_hidden_states
        if request.context_hidden_states:
            prompt = request.prompt[request.prompt_logits_start :]
            self.write_logits(request.context_hidden_states, [-token for token in prompt])


class ClockworkEngine(NullEngine):
    """Known delays: a step with a new sequence takes 300 ms, and any other 50 ms."""

    def step(self):
        time.sleep(0.3 if self._waiting else 0.05 if self._scripts else 0)
        return super().step()


class GatheringEngine(ScriptedEngine):
    """Starts nothing until a full batch waits."""

    def step(self):
        return StepOutput(blocked=True) if 0 < len(self._waiting) < self._max_batch_size else super().step()


class BackwardEngine(ScriptedEngine):
    """Starts the newest sequence first. It says that it schedules by itself, so as to be given them all."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.info = replace(self.info, schedules_fairly=True)

    def add(self, request):
        super().add(request)
        self._waiting.move_to_end(request.id, last=False)


class CachingEngine(ScriptedEngine):
    """Keeps prompts in a real block pool, without torch. With the setting "listing", it lists its blocks there."""

    def __init__(self, config, context):
        super().__init__(config, context)
        size = config.kv_cache_config.tokens_per_block
        self._pool = BlockPool(config.kv_cache_config.max_tokens // size, size)
        self._listing = json.loads(config.model).get("listing")
        self.info = replace(self.info, tokens_per_block=size, num_blocks=self._pool.num_blocks)
        self.reset_prefix_cache = self._pool.reset

    def step(self):
        output = super().step()
        output.kv_events = self._pool.take_events()
        if self._listing:
            Path(self._listing).write_text(json.dumps([wire_hash(digest) for digest in self._pool._block_of]))
        return output

    def _start(self, request, output):
        super()._start(request, output)
        table, prompt = BlockTable(request.cache_salt), request.prompt
        hits, _ = self._pool.match(table, prompt, len(prompt) - 1)
        output.prefilled[request.id] = len(hits) * self._pool.tokens_per_block
        self._pool.admit(table, hits, len(prompt))
        self._pool.publish(table, prompt, len(prompt))
        self._pool.release(table)


class DeclaringEngine(ScriptedEngine):
    """The setting "info" replaces fields of its `EngineInfo`."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.info = replace(self.info, **json.loads(config.model)["info"])
