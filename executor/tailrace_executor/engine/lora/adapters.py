"""An LRU cache of loaded LoRA adapters. Each loads on a thread of its own, so steps go on meanwhile.

A sequence holds its adapter from when the scheduler first considers it until it ends, even while preempted.
At most `max_loras` adapters are held or loading, and at most `max_cpu_loras` are in memory.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from tailrace_executor.engine.api import AdapterSource
from tailrace_executor.engine.lora.adapter_files import BaseModel, Factors, file_version, read_adapter
from tailrace_executor.engine.scheduling.scheduler import Readiness
from tailrace_executor.engine.scheduling.sequence import Sequence
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.v1.control_pb2 import LoraConfig


class _Loaded(NamedTuple):
    digest: str
    weights: Any  # From `Route.pack_adapter`.


class _Entry:
    def __init__(self, key: tuple[str, object]) -> None:
        self.key = key  # The path and its `file_version`, so that rewritten files load afresh.
        self.loading: Future[_Loaded] = Future()
        self.users = 0


class Adapters:
    def __init__(
        self, config: LoraConfig, base: BaseModel, pack: Callable[[dict[str, Factors]], Any], wake: Callable[[], None]
    ) -> None:
        self.failed: dict[int, RequestError] = {}  # Sequences whose adapter did not load, for the engine to fail.
        self._config = config
        self._base = base
        self._pack = pack
        self._wake = wake
        self._entries: OrderedDict[tuple[str, object], _Entry] = OrderedDict()  # Least recently used first.
        self._held: dict[int, _Entry] = {}  # By sequence id.

    def prepare(self, sequence: Sequence) -> Readiness:
        """The scheduler calls this each step for a waiting sequence, which starts only once the answer is READY."""
        sequence_id, source = sequence.request.id, sequence.request.adapter
        if source is None:
            return Readiness.READY
        if sequence_id not in self._held and not self._hold(sequence_id, source):
            return Readiness.NO_SLOT
        if not (loading := self._held[sequence_id].loading).done():
            return Readiness.LOADING
        if error := loading.exception():
            cause = describe(error).removeprefix("ValueError: ")
            self.failed[sequence_id] = RequestError(f"cannot use the adapter {source.name!r} at {source.path}: {cause}")
            return Readiness.FAILED
        sequence.table.adapter = f"{source.name}@{loading.result().digest[:32]}"
        return Readiness.READY

    def weights(self, sequence_id: int) -> Any:
        entry = self._held.get(sequence_id)
        return entry and entry.loading.result().weights

    def release(self, sequence_id: int) -> None:
        self.failed.pop(sequence_id, None)
        if entry := self._held.pop(sequence_id, None):
            entry.users -= 1
            self._entries.move_to_end(entry.key)

    def _hold(self, sequence_id: int, source: AdapterSource) -> bool:
        """Starts to load the adapter if it is not cached. Returns False when `max_loras` others are in use."""
        key = (source.path, file_version(source.path))
        if (old := self._entries.get(key)) and not old.users and old.loading.done() and old.loading.exception():
            del self._entries[key]  # Try a failed load again: its cause may have passed.
        busy = [each for each in self._entries.values() if each.users or not each.loading.done()]
        entry = self._entries.get(key)
        if entry not in busy and len(busy) >= self._config.max_loras:
            return False
        if entry is None:
            if len(self._entries) >= self._config.max_cpu_loras:
                least_recent = next(each for each in self._entries.values() if each not in busy)
                del self._entries[least_recent.key]
            entry = self._entries[key] = _Entry(key)
            threading.Thread(target=self._load, args=(source.path, entry), name="tailrace-adapter", daemon=True).start()
        entry.users += 1
        self._held[sequence_id] = entry
        return True

    def _load(self, path: str, entry: _Entry) -> None:
        try:
            digest, factors = read_adapter(path, self._base)
            entry.loading.set_result(_Loaded(digest, self._pack(factors)))
        except Exception as error:
            entry.loading.set_exception(error)
        self._wake()
