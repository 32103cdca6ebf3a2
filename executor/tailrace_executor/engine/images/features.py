"""Decides which image is encoded next, and keeps the features of those that have been.

A sequence waits in the scheduler's queue until it has the features of every image that the prefix cache does not cover.
It then holds them until it ends, since a preemption would need them again.
"""

from collections import OrderedDict

from torch import Tensor

from tailrace_executor.engine.api import PromptImage, SequenceRequest
from tailrace_executor.engine.images.encoder import Encoder
from tailrace_rpc.errors import RequestError, describe

_SPARE_BYTES = 256 << 20  # For the features that no sequence holds.

Key = tuple[str, bytes]  # The cache salt, which keeps tenants from timing each other's images, and the digest.


class Features:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._encoding: Key | None = None
        self._encoded: OrderedDict[Key, Tensor] = OrderedDict()  # Least recently used first.
        self._held: dict[int, set[Key]] = {}  # By sequence id, whether or not they are encoded yet.
        self._wanted: dict[int, dict[Key, PromptImage]] = {}  # By client: what it has asked for since the last slice.
        self._line: list[int] = []  # Clients take turns, an image each. The first is the one that was served last.

    @property
    def has_work(self) -> bool:
        return bool(self._wanted or self._encoding)

    def are_ready(self, request: SequenceRequest, start: int) -> bool:
        """Whether a sequence can be computed from position `start` on. If not, what it lacks will be encoded."""
        needed = {(request.cache_salt, each.digest): each for each in request.images if each.positions[-1] >= start}
        self._held[request.id] = set(needed)
        missing = {key: image for key, image in needed.items() if key not in self._encoded}
        if missing:
            self._wanted.setdefault(request.client, {}).update(missing)
        return not missing

    def of(self, request: SequenceRequest, image: PromptImage) -> Tensor:
        key = request.cache_salt, image.digest
        self._encoded.move_to_end(key)
        return self._encoded[key]

    def release(self, sequence_id: int) -> None:
        if self._held.pop(sequence_id, None):
            self._evict(_SPARE_BYTES)

    def clear(self) -> None:
        """Forgets the features that no sequence holds."""
        self._evict(0)

    def reset(self) -> None:
        """Forgets all features, for when the tower has changed. No sequence may be running."""
        self._stop()
        self._held.clear()
        self._wanted.clear()
        self.clear()

    def encode_slice(self) -> dict[int, RequestError]:
        """Returns an error for each sequence whose image has turned out not to fit the model."""
        wanted, self._wanted = self._wanted, {}
        if self._encoding and not self._holders(self._encoding):
            self._stop()
        if not self._encoding:
            self._start_next(wanted)
        if not (key := self._encoding):
            return {}
        try:
            if (features := self._encoder.run_slice()) is None:
                return {}
            self._check_length(features)
        except Exception as error:  # The tower has touched nothing that another request uses.
            self._stop()
            return dict.fromkeys(self._holders(key), RequestError(f"cannot encode an image: {describe(error)}"))
        self._encoded[key] = features
        self._stop()
        return {}

    def _start_next(self, wanted: dict[int, dict[Key, PromptImage]]) -> None:
        newcomers = [client for client in wanted if client not in self._line]
        self._line = [client for client in (*self._line[1:], *newcomers, *self._line[:1]) if client in wanted]
        for client in self._line:
            if key := next(filter(self._holders, wanted[client]), None):
                self._encoding = key
                self._encoder.start(wanted[client][key])
                return

    def _check_length(self, features: Tensor) -> None:
        assert self._encoder.image
        if (tokens := len(self._encoder.image.positions)) != features.shape[1]:
            raise ValueError(
                f"the processor gave it {tokens} tokens, and the vision tower {features.shape[1]} embeddings"
            )

    def _stop(self) -> None:
        self._encoder.stop()
        self._encoding = None

    def _holders(self, key: Key) -> list[int]:
        return [sequence_id for sequence_id, keys in self._held.items() if key in keys]

    def _evict(self, limit: int) -> None:
        held = set[Key]().union(*self._held.values())
        spare = [key for key in self._encoded if key not in held]
        excess = sum(self._encoded[key].nbytes for key in spare) - limit
        for key in spare:
            if excess > 0:
                excess -= self._encoded.pop(key).nbytes
