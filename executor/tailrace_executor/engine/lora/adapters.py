"""The loaded adapters. They load on threads of their own, so the engine goes on meanwhile.

A sequence holds its adapter from when it nears the head of the queue until it ends, preempted or not.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from tailrace_executor.engine.api import AdapterSource
from tailrace_executor.engine.lora.adapter_files import Base, Factors, read_adapter, version_of
from tailrace_executor.engine.scheduling.scheduler import Readiness, Sequence
from tailrace_rpc.errors import RequestError, describe
from tailrace_rpc.v1.control_pb2 import LoraConfig


class _Loaded(NamedTuple):
    digest: str
    weights: Any  # In the form that the model's route takes.


class _Entry:
    def __init__(self, key: tuple[str, object]) -> None:
        self.key = key
        self.loading: Future[_Loaded] = Future()
        self.users = 0


class Adapters:
    def __init__(
        self, config: LoraConfig, base: Base, pack: Callable[[dict[str, Factors]], Any], wake: Callable[[], None]
    ) -> None:
        self.failed: dict[int, RequestError] = {}  # By sequence id, until each is released.
        self._config = config
        self._base = base
        self._pack = pack
        self._wake = wake
        self._entries: OrderedDict[tuple[str, object], _Entry] = OrderedDict()  # Least recently used first.
        self._held: dict[int, _Entry] = {}

    def prepare(self, sequence: Sequence) -> Readiness:
        number, source = sequence.request.id, sequence.request.adapter
        if source is None:
            return Readiness.READY
        if number not in self._held and not self._hold(number, source):
            return Readiness.NO_ROOM
        if not (loading := self._held[number].loading).done():
            return Readiness.NOT_YET
        if error := loading.exception():
            cause = describe(error).removeprefix("ValueError: ")
            self.failed[number] = RequestError(f"cannot use the adapter {source.name!r} at {source.path}: {cause}")
            return Readiness.NOT_YET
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
        key = (source.path, version_of(source.path))
        if (old := self._entries.get(key)) and not old.users and old.loading.done() and old.loading.exception():
            del self._entries[key]  # The cause may have passed.
        busy = [each for each in self._entries.values() if each.users or not each.loading.done()]
        if (entry := self._entries.get(key)) not in busy and len(busy) >= self._config.max_loras:
            return False
        if entry is None:
            if len(self._entries) >= self._config.max_cpu_loras:
                del self._entries[next(each.key for each in self._entries.values() if each not in busy)]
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
