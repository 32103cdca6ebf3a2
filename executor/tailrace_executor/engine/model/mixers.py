"""The recurrent layers of hybrid models, rewritten for a packed batch.

transformers' modules take one row of a batch for one sequence. Each function here computes the same from the module's
own weights and norms, and leaves to a `Recurrence` all that looks at earlier tokens. The probe compares the two.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from tailrace_executor.engine.model.layers import Recurrence, ScanInput, StateShape

_L2_EPSILON = 1e-6


def _short_convolution(mixer: Any, x: Tensor, recurrence: Recurrence) -> Tensor:
    """LFM2: a convolution between two gates."""
    gate_in, gate_out, x = mixer.in_proj(x).chunk(3, -1)
    y: Tensor = mixer.out_proj(gate_out * recurrence.convolve(gate_in * x, mixer.conv.weight, mixer.conv.bias))
    return y


def _mamba2(mixer: Any, x: Tensor, recurrence: Recurrence) -> Tensor:
    """Granite. Mamba's C, B and x are the scan's query, key and value, and its time step is the gain."""
    gate, mixed, step = mixer.in_proj(x).split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)
    key_width = mixer.n_groups * mixer.ssm_state_size
    value, key, query = _convolve(mixer, mixed, recurrence).split([mixer.intermediate_size, key_width, key_width], -1)
    query, key = (each.unflatten(1, (mixer.n_groups, -1)) for each in (query, key))
    value = value.unflatten(1, (mixer.num_heads, -1))
    step = softplus(step.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    scanned = recurrence.scan(ScanInput(query, key, value, -mixer.A_log.float().exp() * step, step, subtracts=False))
    y: Tensor = mixer.out_proj(mixer.norm((scanned + mixer.D[:, None] * value).flatten(1), gate).to(x.dtype))
    return y


def _qwen3_5(mixer: Any, x: Tensor, recurrence: Recurrence) -> Tensor:
    parts = mixer.in_proj_qkv(x), mixer.in_proj_z(x), mixer.in_proj_b(x), mixer.in_proj_a(x)
    return _gated_delta_net(mixer, *parts, recurrence)


def _qwen3_next(mixer: Any, x: Tensor, recurrence: Recurrence) -> Tensor:
    """The same, but its projections are merged, with their outputs interleaved by head."""
    parts = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(x)[None], mixer.in_proj_ba(x)[None])
    *qkv, gate, gain, decay = (part[0].flatten(1) for part in parts)
    return _gated_delta_net(mixer, torch.cat(qkv, 1), gate, gain, decay, recurrence)


def _gated_delta_net(
    mixer: Any, qkv: Tensor, gate: Tensor, gain: Tensor, decay: Tensor, recurrence: Recurrence
) -> Tensor:
    query, key, value = _convolve(mixer, qkv, recurrence).split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    query, key = (_unit_vectors(each.unflatten(1, (-1, mixer.head_k_dim))) for each in (query, key))
    scanned = recurrence.scan(
        ScanInput(
            query=query * mixer.head_k_dim**-0.5,
            key=key,
            value=value.unflatten(1, (-1, mixer.head_v_dim)),
            log_decay=-mixer.A_log.float().exp() * softplus(decay.float() + mixer.dt_bias),
            gain=gain.float().sigmoid(),
            subtracts=True,
        )
    )
    normed = mixer.norm(scanned.to(gate.dtype).flatten(0, 1), gate.reshape(-1, mixer.head_v_dim))
    y: Tensor = mixer.out_proj(normed.view(len(gate), -1))
    return y


def _convolve(mixer: Any, x: Tensor, recurrence: Recurrence) -> Tensor:
    y: Tensor = ACT2FN[mixer.activation](recurrence.convolve(x, mixer.conv1d.weight, mixer.conv1d.bias))
    return y.float()


def _unit_vectors(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()


def _history(convolution: torch.nn.Conv1d) -> tuple[int, int]:
    return convolution.kernel_size[0] - 1, convolution.in_channels


def _delta_net_state(mixer: Any) -> StateShape:
    return StateShape(_history(mixer.conv1d), (mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim))


def _mamba2_state(mixer: Any) -> StateShape:
    return StateShape(_history(mixer.conv1d), (mixer.num_heads, mixer.ssm_state_size, mixer.head_dim))


class _Kind(NamedTuple):
    forward: Callable[[Any, Tensor, Recurrence], Tensor]
    state_shape: Callable[[Any], StateShape]


_KINDS = {  # By the name of transformers' class.
    "Lfm2ShortConv": _Kind(_short_convolution, lambda mixer: StateShape(_history(mixer.conv))),
    "GraniteMoeHybridMambaLayer": _Kind(_mamba2, _mamba2_state),
    "Qwen3_5GatedDeltaNet": _Kind(_qwen3_5, _delta_net_state),
    "Qwen3_5MoeGatedDeltaNet": _Kind(_qwen3_5, _delta_net_state),
    "Qwen3NextGatedDeltaNet": _Kind(_qwen3_next, _delta_net_state),
}


class Mixers:
    """A model's recurrent layers, in order. Most models have none."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._layers = [(each, _KINDS[name]) for each in model.modules() if (name := type(each).__name__) in _KINDS]
        self.shapes = [kind.state_shape(mixer) for mixer, kind in self._layers]
        for mixer, _ in self._layers:  # A convolution has few weights, and the probe's float32 math cannot widen them.
            for child in mixer.children():
                if isinstance(child, torch.nn.Conv1d):
                    child.float()

    @contextmanager
    def using(self, recurrences: Sequence[Recurrence]) -> Iterator[None]:
        """Within this, the layers run on a packed batch, each with its own `Recurrence`. With none, nothing changes."""
        for (mixer, kind), recurrence in zip(self._layers, recurrences, strict=bool(recurrences)):
            mixer.forward = partial(_forward, kind, mixer, recurrence)
        try:
            yield
        finally:
            for mixer, _ in self._layers:
                vars(mixer).pop("forward", None)


def _forward(kind: _Kind, mixer: Any, recurrence: Recurrence, hidden_states: Tensor, **_: object) -> Tensor:
    return kind.forward(mixer, hidden_states[0], recurrence)[None]
