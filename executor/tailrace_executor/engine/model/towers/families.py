"""The families that take images, and how to run the vision tower of each. The towers are transformers' own modules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_executor.engine.model.stock_model import text_modules
from tailrace_executor.engine.model.towers import pieces


class _Family(NamedTuple):
    inputs: tuple[str, ...] = ("pixel_values",)  # What its `get_image_features` takes of the processor's output.
    tile_dimension: int | None = None  # The dimension of the inputs whose entries the tower encodes independently.
    attends_both_ways: bool = False  # In the language model, an image's tokens see each other.
    has_rope_axes: bool = False  # RoPE takes a frame, a row and a column for each token, which Qwen calls M-RoPE.


_QWEN = _Family(("pixel_values", "image_grid_thw"), has_rope_axes=True)
FAMILIES = {
    "idefics3": _Family(("pixel_values", "pixel_attention_mask"), tile_dimension=1),
    "llava": _Family(("pixel_values", "image_sizes")),
    "gemma3": _Family(tile_dimension=0, attends_both_ways=True),
    "mistral3": _Family(("pixel_values", "image_sizes")),
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
}

ImageInputs = Mapping[str, NDArray[Any]]


class VisionTower:
    """The parts of a model that turn an image into embeddings. They outlive a route's packing of the other parts."""

    def __init__(self, module: Any, rounds_to_bfloat16: bool) -> None:
        """`rounds_to_bfloat16` runs a float32 tower's matrix products in bfloat16."""
        self._model = module.base_model
        self._family = FAMILIES[module.config.model_type]
        self._device = module.device
        self._rounds_to_bfloat16 = rounds_to_bfloat16
        self.image_token_id: int = module.config.image_token_id
        self.attends_both_ways = self._family.attends_both_ways
        for_text = set(text_modules(module).values())
        self._modules = [each for each in module.modules() if each not in for_text and each is not module]
        for each in self._modules:
            # These return a transposed view. Every residual sum would inherit its strides, and every norm copy it.
            if type(each).__name__ in ("Idefics3VisionEmbeddings", "SiglipVisionEmbeddings"):
                each.register_forward_hook(lambda module, inputs, output: output.contiguous())

    def pause_with(self, pause: Callable[[], None]) -> None:
        """`encode` will call it before each layer, and on a CPU also between the pieces of a large one."""
        for each in self._modules:
            if not each._modules:
                each.register_forward_pre_hook(lambda *_: pause())
        if self._device.type == "cpu":
            self._model.set_attn_implementation({"vision_config": pieces.ATTENTION})
            pieces.split_operations(self._modules, pause)

    def arithmetic(self) -> torch.autocast:
        """The context in which to run `encode`."""
        return torch.autocast("cpu", torch.bfloat16, enabled=self._rounds_to_bfloat16)

    def encode(self, inputs: ImageInputs) -> Tensor:
        """One image's features, as [depth, token, hidden size]. See `ImageRows` for the depth."""
        return torch.cat([self._encode_tile(tile) for tile in self._tiles(inputs)], 1)

    def rope_positions(self, length: int, images: Sequence[tuple[list[int], ImageInputs]]) -> Tensor | None:
        """For a prompt with images at the given positions, as [axis, position]. None if RoPE has only one axis."""
        if not self._family.has_rope_axes:
            return None
        is_image = torch.zeros(1, length, dtype=torch.int64)
        is_image[0, [position for positions, _ in images for position in positions]] = 1
        grids = torch.tensor(np.concatenate([inputs["image_grid_thw"] for _, inputs in images]))
        # It reads only the shape of the token ids.
        positions, _ = self._model.get_rope_index(is_image, mm_token_type_ids=is_image, image_grid_thw=grids)
        axes: Tensor = positions[:, 0]
        return axes

    def _tiles(self, inputs: ImageInputs) -> Iterator[dict[str, Tensor]]:
        """One at a time, tiles need less memory, and no single layer takes long."""
        arrays = {name: inputs[name] for name in self._family.inputs if name in inputs}
        dimension = self._family.tile_dimension
        for index in range(1 if dimension is None else arrays["pixel_values"].shape[dimension]):
            tile = arrays if dimension is None else {name: x.take([index], dimension) for name, x in arrays.items()}
            yield {name: torch.tensor(array, device=self._device) for name, array in tile.items()}

    def _encode_tile(self, tile: dict[str, Tensor]) -> Tensor:
        tile["pixel_values"] = tile["pixel_values"].to(self._model.dtype)
        output = self._model.get_image_features(**tile, return_dict=True)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        # Each is a tensor or a list of them, depending on the family.
        return torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]) for parts in depths])
