"""Mixtures of experts for the C kernels."""

from collections.abc import Iterable
from ctypes import addressof
from typing import Any

import torch
from torch import Tensor

from tailrace_executor.engine.model.experts import Clamp, CompactExperts, Expert
from tailrace_executor.engine.routes.kernels import structs
from tailrace_executor.engine.routes.kernels.library import address
from tailrace_executor.engine.routes.kernels.linear import Packer
from tailrace_executor.memory import release_free_memory


class PackedExperts(torch.nn.Module):
    """One layer's experts. It is called as `CompactExperts` is."""

    def __init__(self, packer: Packer, experts: Iterable[Expert], clamp: Clamp | None = None) -> None:
        super().__init__()
        self._packer = packer
        self._linears = [
            (packer.merge([each.gate_up], gated=True, order=each.order), packer.pack(*each.down)) for each in experts
        ]
        self._arrays = gate_ups, downs = [
            (structs.Linear * len(linears))(*(each.struct for each in linears))
            for linears in zip(*self._linears, strict=True)
        ]
        for (first, second), *views in zip(self._linears, gate_ups, downs, strict=True):
            first.struct, second.struct = views  # A weight update may change these structs.
        if clamp:
            for gate_up in gate_ups:
                gate_up.limit, gate_up.alpha = clamp
        prepared_bytes = max(map(packer.library.prepared_bytes, (*gate_ups, *downs)))
        self.struct = structs.Experts(addressof(gate_ups), addressof(downs), len(downs), prepared_bytes)
        self.size: int = downs[0].outputs
        self.expert_bytes = sum(each.nbytes for each in self._linears[0])

    @classmethod
    def of(cls, packer: Packer, experts: CompactExperts) -> "PackedExperts":
        return cls(packer, map(experts.expert, range(len(experts))), experts.clamp)

    def reserve(self, top_k: int) -> None:
        """Makes room in the packer's later workspaces for this many experts for each row."""
        self._packer.reserve(self._packer.library.experts_row_bytes(self.struct, top_k))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        rows, top_k = chosen.shape
        if x.shape != (rows, self.size) or weights.shape != chosen.shape:
            shapes = ", ".join(str(list(each.shape)) for each in (x, chosen, weights))
            raise TypeError(f"experts of {self.size} inputs were given an input, choices and weights of {shapes}")
        wide, chosen, weights = x.float().contiguous(), chosen.long().contiguous(), weights.float().contiguous()
        choices, y = structs.Choices(address(chosen), address(weights), rows, top_k), torch.empty_like(wide)
        self.reserve(top_k)
        workspace = self._packer.workspace(rows)
        self._packer.library.run_experts(self.struct, choices, wide.data_ptr(), workspace, y.data_ptr())
        return y.to(x.dtype)


def pack_experts(packer: Packer, model: Any) -> None:
    """Replaces each of the model's `CompactExperts`, for the stock route."""
    for name in [name for name, module in model.named_modules() if isinstance(module, CompactExperts)]:
        model.set_submodule(name, PackedExperts.of(packer, model.get_submodule(name)))
        release_free_memory()  # So that the model is never in memory twice.
