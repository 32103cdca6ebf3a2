"""A stock model: transformers' own modules for a checkpoint, with Tailrace's attention plugged into them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from tailrace_executor.engine.devices import upload
from tailrace_executor.engine.model.layers import Attend, Recurrence, Weights
from tailrace_executor.engine.model.matrices.compact import CompactLinear
from tailrace_executor.engine.model.mixers import Mixers


def _attention_hook(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """What each layer calls for attention. It passes the call on to the `attend` given to `StockModel.forward`.

    `mask` is not used: transformers builds none for an attention implementation that it does not know.
    """
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    attend: Attend = options["tailrace_attend"]
    output = attend(q, k, v, scaling, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
    return output[None], None


AttentionInterface.register("tailrace", _attention_hook)


def is_linear(module: object) -> bool:
    """GPT-2's `Conv1D` is a linear layer too. A subclass may compute something else, so it does not count."""
    return type(module) in (torch.nn.Linear, Conv1D, CompactLinear)


def is_transposed(linear: object) -> bool:
    """Whether its weight is [inputs, outputs]."""
    return type(linear) is Conv1D


def text_modules(model: Any) -> dict[str, Any]:
    """The modules that run for text, by each of their names. That leaves out a vision tower and its projector."""
    running = {each for part in (model.get_decoder(), model.get_output_embeddings()) for each in part.modules()}
    return {name: each for name, each in model.named_modules(remove_duplicate=False) if each in running}


def weights_of(linear: Any) -> Weights:
    linear = getattr(linear, "shard", linear)  # A `RowParallelLinear` wraps this rank's shard.
    if isinstance(linear, CompactLinear):
        return Weights(linear.matrix, linear.bias)
    return Weights(linear.weight.T if is_transposed(linear) else linear.weight, linear.bias)


class StockModel:
    """Wraps an `AutoModelForCausalLM`. Each call of `forward` brings the attention function for that step."""

    def __init__(self, module: Any, end_token_ids: Sequence[int]) -> None:
        self.module = module
        self.dtype: torch.dtype = module.dtype
        self.vocab_size: int = module.config.get_text_config().vocab_size
        # A small model often inherits an end token that is outside its vocabulary.
        self.end_token_ids = tuple(token for token in dict.fromkeys(end_token_ids) if 0 <= token < self.vocab_size)
        self.mixers = Mixers(module)
        # A vision tower keeps torch's attention.
        self._language_model = module.get_decoder() if hasattr(module.config, "vision_config") else module
        if self._language_model is not module:
            module.set_attn_implementation("sdpa")
        self._language_model.set_attn_implementation("tailrace")

    @property
    def device(self) -> torch.device:
        device: torch.device = self.module.device
        return device

    def forward(
        self,
        tokens: list[int],
        positions: ArrayLike,
        rows: list[int],
        attend: Attend,
        recurrences: Sequence[Recurrence] = (),
    ) -> Tensor:
        """Runs sequences that are packed end to end, and returns float32 logits for the given rows.

        `positions` has one for each token, or is [axis, token] for a RoPE with several axes.
        """
        with self.mixers.using(recurrences):
            output = self.module(
                input_ids=upload([tokens], self.device),
                position_ids=upload(np.expand_dims(positions, -2), self.device),
                logits_to_keep=upload(rows, self.device),
                use_cache=False,
                tailrace_attend=attend,
            )
        logits: Tensor = output.logits[0].float()
        return logits

    def reference_logits(self, sequences: list[list[int]]) -> Tensor:
        """All logits for sequences of equal length, as an ordinary batch with transformers' own attention and masks."""
        self._language_model.set_attn_implementation("eager")
        try:
            output = self.module(input_ids=torch.tensor(sequences, device=self.device), use_cache=False)
        finally:
            self._language_model.set_attn_implementation("tailrace")
        logits: Tensor = output.logits.float()
        return logits

    def replace_linears(self, make: Callable[[Weights], torch.nn.Module]) -> None:
        # Listing only the names lets each old layer's weights be freed as soon as it is replaced.
        for name in [name for name, module in text_modules(self.module).items() if is_linear(module)]:
            if is_linear(linear := self.module.get_submodule(name)):  # A shared parent has several names.
                self.module.set_submodule(name, make(weights_of(linear)))
