"""The torch engine's view of the prompts that have images."""

from bisect import bisect_left
from itertools import groupby

import torch
from torch import Tensor

from tailrace_executor.engine.api import SequenceRequest
from tailrace_executor.engine.devices import upload
from tailrace_executor.engine.images.encoder import Encoder
from tailrace_executor.engine.images.features import Features
from tailrace_executor.engine.model.towers.families import VisionTower
from tailrace_executor.engine.routes.step_input import ImageRows, StepInput
from tailrace_executor.engine.scheduling.sequence import Chunk
from tailrace_rpc.errors import RequestError, describe


class ImagePrompts:
    def __init__(self, tower: VisionTower, device: torch.device) -> None:
        self.features = Features(Encoder(tower))
        self._tower = tower
        self._device = device
        self._rope_positions: dict[int, Tensor] = {}  # Of each prompt, by sequence id, where RoPE has several axes.

    def add(self, request: SequenceRequest) -> list[range]:
        """Returns the ranges of the prompt within which tokens attend both ways."""
        images = [(image.positions, image.inputs) for image in request.images]
        try:
            positions = self._tower.rope_positions(len(request.prompt), images)
        except (RuntimeError, KeyError, StopIteration) as error:
            raise RequestError(f"the prompt's image tokens do not match its images ({describe(error)})") from error
        if positions is not None:
            self._rope_positions[request.id] = positions
        if not self._tower.attends_both_ways:
            return []
        return _runs([position for image in request.images for position in image.positions])

    def forget(self, sequence_id: int) -> None:
        self.features.release(sequence_id)
        self._rope_positions.pop(sequence_id, None)

    def add_to_step(self, step: StepInput, chunks: list[Chunk]) -> StepInput:
        if not any(chunk.sequence.request.images for chunk in chunks):
            return step
        return step._replace(images=self._image_rows(chunks), rope_positions=self._step_positions(chunks))

    def _image_rows(self, chunks: list[Chunk]) -> ImageRows | None:
        rows: list[int] = []
        features: list[Tensor] = []
        first_row = 0
        for sequence, start, stop, _ in chunks:
            for image in sequence.request.images:
                within = slice(bisect_left(image.positions, start), bisect_left(image.positions, stop))
                if positions := image.positions[within]:
                    rows += [first_row + position - start for position in positions]
                    features.append(self.features.of(sequence.request, image)[:, within])
            first_row += stop - start + len(sequence.draft)
        return ImageRows(upload(rows, self._device), torch.cat(features, 1)) if rows else None

    def _step_positions(self, chunks: list[Chunk]) -> Tensor | None:
        if not self._rope_positions:
            return None
        parts = []
        for sequence, start, stop, _ in chunks:
            positions = torch.arange(start, stop + len(sequence.draft)).repeat(3, 1)
            if (of_prompt := self._rope_positions.get(sequence.request.id)) is not None:
                # An image takes fewer positions than tokens. The output goes on from the prompt's highest.
                positions += of_prompt.max() + 1 - sequence.prompt_length
                known = of_prompt[:, start:stop]
                positions[:, : known.shape[1]] = known
            parts.append(positions)
        return torch.cat(parts, 1)


def _runs(positions: list[int]) -> list[range]:
    """The ranges of consecutive positions."""
    runs = (list(run) for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]))
    return [range(run[0][1], run[-1][1] + 1) for run in runs]
