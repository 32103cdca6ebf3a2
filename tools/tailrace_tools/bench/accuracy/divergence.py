"""The KL divergence of a model's next-token distributions from those of transformers in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import AutoModelForCausalLM

from tailrace import LLM, SamplingParams
from tailrace_executor.hub import as_load_error, hub_options
from tailrace_rpc.v1.control_pb2 import WorkerConfig
from tailrace_tools.bench.gguf_file import load_rounded_weights

_ROWS_AT_ONCE = 64  # The sums are in float64, in which a whole window's logits would take gigabytes.


@dataclass(frozen=True)
class Divergence:
    mean_kl: float  # KL(reference || other) in nats, averaged over the positions.
    same_top_token: float  # The share of positions.


def compare_logits(reference: torch.Tensor, other: torch.Tensor) -> tuple[float, int]:
    """The sum of the rows' KL divergences, and the number of rows with the same top token."""
    total = 0.0
    for expected, given in zip(reference.split(_ROWS_AT_ONCE), other.split(_ROWS_AT_ONCE), strict=True):
        expected, given = expected.double().log_softmax(-1), given.double().log_softmax(-1)
        total += float(torch.where(expected.isneginf(), 0, expected.exp() * (expected - given)).sum())
    return total, int((reference.argmax(-1) == other.argmax(-1)).sum())


class Reference:
    """Float32's logits for some windows of tokens. They are kept in `folder`, so a long text takes no more memory."""

    def __init__(self, config: WorkerConfig, windows: Sequence[list[int]], folder: Path) -> None:
        self._config, self._windows = config, windows
        self._files = [folder / f"{number}.npy" for number in range(len(windows))]
        self.tokens = sum(map(len, windows))
        model = self._load_model()
        for window, file in zip(windows, self._files, strict=True):
            numpy.save(file, _forward(model, window).numpy())

    def divergence_of_worker(self, llm: LLM) -> Divergence:
        def context_logits(window: list[int]) -> torch.Tensor:
            (result,) = llm.generate([window], SamplingParams(max_tokens=1, return_context_logits=True), use_tqdm=False)
            assert result.context_logits is not None
            return result.context_logits

        return self._divergence(context_logits)

    def divergence_of_gguf(self, path: str) -> Divergence:
        """Of the file's weights alone, run in float32. An engine that also rounds activations diverges more."""
        model = self._load_model()
        load_rounded_weights(model, path)
        return self._divergence(partial(_forward, model))

    def _load_model(self) -> Any:
        with as_load_error("model", self._config.model):
            return AutoModelForCausalLM.from_pretrained(
                self._config.model,
                dtype=torch.float32,
                attn_implementation="eager",  # The others leave out soft-capping and attention sinks.
                **hub_options(self._config),
            ).eval()

    def _divergence(self, logits_of: Callable[[list[int]], torch.Tensor]) -> Divergence:
        sums = [
            compare_logits(torch.from_numpy(numpy.load(file, mmap_mode="c")), logits_of(window))
            for window, file in zip(self._windows, self._files, strict=True)
        ]
        kl, same = map(sum, zip(*sums, strict=True))
        return Divergence(kl / self.tokens, same / self.tokens)


@torch.inference_mode()
def _forward(model: Any, window: list[int]) -> torch.Tensor:
    logits: torch.Tensor = model(torch.tensor([window]), use_cache=False).logits[0]
    return logits
