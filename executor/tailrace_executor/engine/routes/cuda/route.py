"""The fused route on CUDA. `forward` only queues work, so the host prepares the next step while this one runs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tailrace_executor.engine.devices import upload
from tailrace_executor.engine.lora.adapter_files import Factors
from tailrace_executor.engine.parallel.group import Group
from tailrace_executor.engine.routes.cuda import lora
from tailrace_executor.engine.routes.cuda.attention import run_tokens
from tailrace_executor.engine.routes.cuda.decoder import Decoder
from tailrace_executor.engine.routes.cuda.graphs import Graphs
from tailrace_executor.engine.routes.cuda.tables import Tables, cut_into_runs, join, split
from tailrace_executor.engine.routes.kv_cache import KvCache
from tailrace_executor.engine.routes.step_input import StepInput


class CudaRoute:
    """A `Route` for Llama-shaped models."""

    fused = True
    fills_logit_outputs = False
    takes_stand_ins = True

    def __init__(self, decoder: Decoder, group: Group | None, graphs: Graphs | None = None) -> None:
        self.decoder = decoder
        self._group = group
        self._graphs = graphs

    def with_graphs(self, graphs: Graphs) -> "CudaRoute":
        """Every step of the result must use the cache that the graphs were captured with."""
        return CudaRoute(self.decoder, self._group, graphs)

    def recapture(self, cache: KvCache) -> None:
        """The graphs have the addresses of the weights and of the cache built in."""
        if self._graphs:
            self._graphs.captured.clear()
            self._graphs.capture_all(partial(self.decoder.run, cache))

    def pack_adapter(self, factors: dict[str, Factors]) -> lora.PackedAdapter:
        return self.decoder.pack_adapter(factors)

    def forward(self, cache: KvCache, step: StepInput, progress: Callable[[], None]) -> Tensor:
        positions, axes = _rope_positions(step, cache.device)
        on_host = [
            step.tokens,
            positions,
            cache.slots(step.spans),
            step.logit_rows,
            lora.cut_into_tiles(step.adapter_rows),
            *cut_into_runs(step.spans, run_tokens(cache.shapes[0], cache.keys[0].dtype)),
        ]
        graph = self._graphs.load(on_host) if self._graphs and not step.images else None
        tables = graph.tables if graph else Tables(*split(upload(join(on_host), cache.device), on_host))
        if min(step.tokens) < 0:
            self._replace_stand_ins(tables.tokens, step.previous_tokens)
        if graph:
            normed = graph.replay()[: len(step.tokens)]
        else:
            normed = self.decoder.run(cache, tables, progress, step.images, axes)
        if step.hidden_states is not None:
            step.hidden_states.copy_(normed)
        # The head is outside the graph, so its logits are new memory, which can be copied out during the next step.
        return self.decoder.run_head(normed)

    def _replace_stand_ins(self, tokens: Tensor, previous: Tensor | None) -> None:
        if previous is None:  # Only rank 0 samples. With zeros from the others, the all-reduce is a broadcast.
            tokens.zero_()
        else:
            sampled = previous[tokens.bitwise_not().clamp_(min=0)]
            # A sequence whose logits were not finite has NO_TOKEN. It is about to fail, so any token will do.
            torch.where(tokens < 0, sampled.clamp_(min=0), tokens, out=tokens)
        if self._group:
            self._group.all_reduce(tokens)


def _rope_positions(step: StepInput, device: torch.device) -> tuple[list[int], Tensor | None]:
    """`Tables.positions`, and the `rope_positions` of `Decoder.run`."""
    if step.rope_positions is None:
        return step.positions(), None
    if not step.images:  # Text has the same position in every axis.
        return step.rope_positions[0].tolist(), None
    return list(range(len(step.tokens))), upload(step.rope_positions.numpy(), device)
