"""Refuses models that would be silently wrong when packed, chunked and paged."""

import random

import torch
from torch import Tensor

from tailrace_executor.engine.attention import KvCache, LayerShape, PagedAttention, Span
from tailrace_executor.engine.hf import Checkpoint, Model
from tailrace_rpc.errors import describe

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


def check_model(checkpoint: Checkpoint, model: Model, max_seq_len: int) -> list[LayerShape]:
    """Runs the model, and returns what each layer needs of the cache."""
    try:
        shapes, windows = _watch_layers(model)
        if len(shapes) != checkpoint.num_layers:
            problem = f"{len(shapes)} of its {checkpoint.num_layers} layers called the attention function"
        elif [min(window or max_seq_len, max_seq_len) for window in windows] != _windows(checkpoint, max_seq_len):
            problem = "its sliding window lives in the attention mask, which a packed batch does not have"
        else:
            problem = _compare_with_separate_runs(model, shapes)
    except (RuntimeError, ValueError, TypeError, KeyError, IndexError) as error:
        raise checkpoint.refusal(f"it cannot run a packed batch ({describe(error)})") from error
    if problem:
        raise checkpoint.refusal(problem)
    return shapes


def _windows(checkpoint: Checkpoint, max_seq_len: int) -> list[int]:
    window = min(checkpoint.sliding_window or max_seq_len, max_seq_len)
    return [window if kind == "sliding_attention" else max_seq_len for kind in checkpoint.layer_types]


def _watch_layers(model: Model) -> tuple[list[LayerShape], list[int | None]]:
    shapes, windows = [], []

    def watch(query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int | None, *_: object) -> Tensor:
        shapes.append(LayerShape(key.shape[1], key.shape[2], value.shape[2]))
        windows.append(window)
        return value.new_zeros(*query.shape[:2], value.shape[2])

    model.forward([0], [0], [0], watch)
    return shapes, windows


def _compare_with_separate_runs(model: Model, shapes: list[LayerShape]) -> str:
    """Two sequences share two steps, each cut at a different place."""
    pick = random.Random(0)
    sequences = [[pick.randrange(model.vocab_size) for _ in range(_PROBE_LENGTH)] for _ in range(2)]
    tables = [[4, 0, 2], [1, 5, 3]]
    cache = KvCache(shapes, 6, _PROBE_BLOCK, model.dtype, model.device)
    pieces: list[list[Tensor]] = [[], []]
    for cuts in ([(0, 5), (0, _PROBE_LENGTH - 1)], [(5, _PROBE_LENGTH), (_PROBE_LENGTH - 1, _PROBE_LENGTH)]):
        spans = [Span(start, stop, table) for (start, stop), table in zip(cuts, tables, strict=True)]
        tokens = [token for (start, stop), ids in zip(cuts, sequences, strict=True) for token in ids[start:stop]]
        positions = [position for start, stop in cuts for position in range(start, stop)]
        logits = model.forward(tokens, positions, list(range(len(tokens))), PagedAttention(cache, spans))
        for own, piece in zip(pieces, logits.split([stop - start for start, stop in cuts]), strict=True):
            own.append(piece)
    packed = torch.cat(pieces[0] + pieces[1]).log_softmax(-1)
    alone = torch.cat([model.forward_alone(ids) for ids in sequences]).log_softmax(-1)
    error = float((packed - alone).std() / alone.std())
    # 16-bit rounding alone moves logits by a few percent, so there the probe finds only gross faults.
    if error <= (1e-3 if model.dtype == torch.float32 else 0.25):
        return ""
    return f"its logits in a packed, chunked batch differ from separate runs, by {error:.2g} of their spread"
