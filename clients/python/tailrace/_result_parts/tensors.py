"""Logits and logprobs as torch tensors. torch is imported when the first tensor is read."""

from typing import TYPE_CHECKING, NamedTuple

from tailrace_rpc.datapath.ledger import LogitsBuffer
from tailrace_rpc.logprobs import LogprobRows

if TYPE_CHECKING:
    import torch


def logits_tensor(buffer: LogitsBuffer, rows: int) -> "torch.Tensor":
    """A zero-copy tensor of the buffer's first `rows` rows. Its storage covers only those rows."""
    import torch

    tensor: torch.Tensor | None = buffer.tensor
    if tensor is None or len(tensor) != rows:
        dtype = getattr(torch, buffer.dtype)
        if not rows:
            return torch.empty(0, buffer.columns, dtype=dtype)
        memory = buffer.memory.view(rows * buffer.row_bytes)
        tensor = buffer.tensor = torch.frombuffer(memory, dtype=dtype).view(rows, buffer.columns)
    return tensor


class LogprobTensors(NamedTuple):
    """Logprobs as tensors, with one row for each position. No two of the tensors share memory.

    `token_ids`, `logprobs` and `ranks` have the shape [rows], and describe the actual tokens. `top_token_ids` and
    `top_logprobs` have the shape [rows, k], and describe the k likeliest tokens, likeliest first. Ids and ranks are
    int32, and logprobs are float32.
    """

    token_ids: "torch.Tensor"
    logprobs: "torch.Tensor"
    ranks: "torch.Tensor"
    top_token_ids: "torch.Tensor"
    top_logprobs: "torch.Tensor"


def logprob_tensors(rows: LogprobRows) -> LogprobTensors:
    import torch

    ids, values = rows["token_ids"], rows["values"]
    parts = (ids[:, 0], values[:, 0], rows["rank"], ids[:, 1:], values[:, 1:])
    return LogprobTensors(*(torch.from_numpy(part.copy()) for part in parts))
