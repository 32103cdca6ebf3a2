"""Runs a vision tower in short slices of time, so that the steps of other sequences go on between the slices.

The tower runs in a greenlet, which it can leave before any layer, and on a CPU also within a large one. A second
thread would need a second team of OpenMP threads, and once there are more of those than cores, every kernel waits
longer for its team.
"""

import time

import greenlet
from torch import Tensor

from tailrace_executor.engine.api import PromptImage
from tailrace_executor.engine.model.towers.families import VisionTower

_SLICE_SECONDS = 0.03


class Encoder:
    """Encodes one image at a time."""

    def __init__(self, tower: VisionTower) -> None:
        self.image: PromptImage | None = None  # The one in progress.
        self._tower = tower
        self._job = greenlet.greenlet()
        self._deadline = 0.0
        tower.pause_with(self._pause_if_due)

    def start(self, image: PromptImage) -> None:
        self.image, self._job = image, greenlet.greenlet(lambda: self._tower.encode(image.inputs))

    def run_slice(self) -> Tensor | None:
        """Returns the features once they are whole. Call `stop` after that, or after an exception."""
        self._deadline = time.perf_counter() + _SLICE_SECONDS
        with self._tower.arithmetic():  # A thread's greenlets share this setting, so it must not span a pause.
            features: Tensor | None = self._job.switch()
        return features

    def stop(self) -> None:
        if self._job:  # It is paused.
            self._job.throw()
        self.image, self._job = None, greenlet.greenlet()

    def _pause_if_due(self) -> None:
        if time.perf_counter() >= self._deadline and self._job.parent:
            self._job.parent.switch(None)
