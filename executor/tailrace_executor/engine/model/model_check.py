"""Refuses models that would be silently wrong when packed, chunked and paged."""

import random

import torch
from torch import Tensor

from tailrace_executor.engine.model.checkpoint import Checkpoint, Model
from tailrace_executor.engine.routes.kv_cache import Forward, KvCache, LayerShape, Packed, Span
from tailrace_rpc.errors import EngineDeadError, describe

_PROBE_LENGTH = 12
_PROBE_BLOCK = 4


def check_config(checkpoint: Checkpoint, max_seq_len: int) -> None:
    """What can be refused before any weight is read."""
    if not checkpoint.has_attention_hook:
        raise checkpoint.refusal("its attention does not go through transformers' AttentionInterface")
    if others := sorted(set(checkpoint.layer_types) - {"full_attention", "sliding_attention"}):
        raise checkpoint.refusal(f"it has {' and '.join(others)} layers; only full and sliding attention can run")
    for rope in checkpoint.rope:
        kind = rope.get("rope_type", "default")
        if kind == "longrope" or "dynamic" in kind:
            fixed = rope.get("original_max_position_embeddings") if kind == "longrope" else None
            fixed = fixed or checkpoint.context_length or 0
            if max_seq_len > fixed:
                raise checkpoint.refusal(
                    f"past {fixed} tokens its {kind} RoPE depends on the longest sequence in the batch; "
                    f"pass max_seq_len={fixed}"
                )


def check_layers(checkpoint: Checkpoint, model: Model, max_seq_len: int) -> list[LayerShape]:
    """Runs the model, and returns what each layer asks of the attention function."""
    try:
        shapes = _watch_layers(model)
    except (RuntimeError, ValueError, TypeError, KeyError, IndexError) as error:
        raise checkpoint.refusal(f"it cannot run a packed batch ({describe(error)})") from error
    if len(shapes) != checkpoint.num_layers:
        raise checkpoint.refusal(f"{len(shapes)} of its {checkpoint.num_layers} layers called the attention function")
    if [min(shape.window or max_seq_len, max_seq_len) for shape in shapes] != _windows(checkpoint, max_seq_len):
        raise checkpoint.refusal("its sliding window lives in the attention mask, which a packed batch does not have")
    return shapes


def _windows(checkpoint: Checkpoint, max_seq_len: int) -> list[int]:
    window = min(checkpoint.sliding_window or max_seq_len, max_seq_len)
    return [window if kind == "sliding_attention" else max_seq_len for kind in checkpoint.layer_types]


def _watch_layers(model: Model) -> list[LayerShape]:
    shapes = []

    def watch(query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int | None, *_: object) -> Tensor:
        shapes.append(LayerShape(query.shape[1], key.shape[1], key.shape[2], value.shape[2], scaling, window))
        return value.new_zeros(*query.shape[:2], value.shape[2])

    model.forward([0], [0], [], watch)
    return shapes


class Probe:
    """The stock model's logits for two sequences, taken before anything in it is replaced."""

    def __init__(self, model: Model) -> None:
        pick = random.Random(0)
        self._sequences = [[pick.randrange(model.vocab_size) for _ in range(_PROBE_LENGTH)] for _ in range(2)]
        self._alone = model.forward_alone(self._sequences).flatten(0, 1).log_softmax(-1).cpu()
        # 16-bit rounding alone moves logits by a few percent, so there the probe finds only gross faults.
        self._tolerance = 1e-3 if model.dtype == torch.float32 else 0.25

    def problem(self, forward: Forward, model: Model, shapes: list[LayerShape]) -> str:
        """What is wrong with a way to run the model, if anything."""
        cache = KvCache(shapes, 6, _PROBE_BLOCK, model.dtype, model.device)
        try:
            error = float((self._run(forward, cache).log_softmax(-1).cpu() - self._alone).std() / self._alone.std())
        except EngineDeadError:
            raise
        except Exception as failure:
            return f"it cannot run a packed batch ({describe(failure)})"
        if error <= self._tolerance:
            return ""
        return f"its logits in a packed, chunked batch differ from separate runs, by {error:.2g} of their spread"

    def _run(self, forward: Forward, cache: KvCache) -> Tensor:
        """The sequences share two steps, each cut at a different place."""
        tables = [[4, 0, 2], [1, 5, 3]]
        pieces: list[list[Tensor]] = [[], []]
        for cuts in ([(0, 5), (0, _PROBE_LENGTH - 1)], [(5, _PROBE_LENGTH), (_PROBE_LENGTH - 1, _PROBE_LENGTH)]):
            spans = [Span(start, stop, table) for (start, stop), table in zip(cuts, tables, strict=True)]
            tokens = [token for cut, ids in zip(cuts, self._sequences, strict=True) for token in ids[slice(*cut)]]
            logits = forward(cache, Packed(tokens, spans, list(range(len(tokens)))), lambda: None)
            for own, piece in zip(pieces, logits.split([stop - start for start, stop in cuts]), strict=True):
                own.append(piece)
        return torch.cat(pieces[0] + pieces[1])
