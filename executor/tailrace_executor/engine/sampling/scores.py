"""Gives a step's logits and logprobs to the sequences that asked for them."""

import torch
from torch import Tensor

from tailrace_executor.engine.api import LogitsRows, SequenceRequest, StepOutput
from tailrace_executor.engine.scheduling.scheduler import Chunk
from tailrace_rpc.logprobs import LogprobRows, logprob_rows

_PIECE = 1 << 20


def score(logits: Tensor, tokens: list[int], top: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: the actual token then the `top` likeliest, their logprobs, and the actual token's rank."""
    actual = torch.tensor(tokens, device=logits.device)[:, None]
    ids = torch.cat([actual, logits.topk(top).indices], 1)
    values = logits.gather(1, ids)
    # A few rows at a time, so that what is made on the way stays in the processor's cache.
    rows = len(logits) if logits.is_cuda else max(_PIECE // logits.shape[1], 1)
    pieces = list(zip(logits.split(rows), values[:, :1].split(rows), strict=True))
    ranks = torch.cat([(piece > own).sum(1, dtype=torch.int32) for piece, own in pieces]) + 1
    totals = torch.cat([piece.logsumexp(1, keepdim=True) for piece, _ in pieces])
    return ids.cpu(), (values - totals).cpu(), ranks.cpu()


def _rows(scored: tuple[Tensor, Tensor, Tensor], rows: slice, top: int) -> LogprobRows:
    ids, values, ranks = (part.numpy()[rows] for part in scored)
    return logprob_rows(ids[:, : top + 1], values[:, : top + 1], ranks)


def _write(destination: LogitsRows, logits: Tensor) -> None:
    memory = destination.next_rows(len(logits))
    torch.frombuffer(memory, dtype=getattr(torch, destination.dtype)).view_as(logits).copy_(logits)


def hand_out_generation(requests: list[SequenceRequest], logits: Tensor, tokens: list[int], output: StepOutput) -> None:
    for row, request in enumerate(requests):
        if request.generation_logits is not None:
            _write(request.generation_logits, logits[row : row + 1])
    if tops := {row: request.logprobs for row, request in enumerate(requests) if request.logprobs is not None}:
        scored = score(logits[list(tops)], [max(tokens[row], 0) for row in tops], max(tops.values()))
        for index, (row, top) in enumerate(tops.items()):
            output.logprobs[requests[row].id] = _rows(scored, slice(index, index + 1), top)


def hand_out_context(chunk: Chunk, logits: Tensor, sampled: dict[int, int], output: StepOutput) -> None:
    request = chunk.sequence.request
    if request.context_logits is not None:
        _write(request.context_logits, logits)
    if (top := request.prompt_logprobs) is not None:
        # A row scores the token after it: for the prompt's last row, the one just sampled.
        following = request.prompt[chunk.stop - chunk.rows + 1 : chunk.stop + 1]
        following += [max(sampled[request.id], 0)] if chunk.samples else []
        output.prompt_logprobs[request.id] = _rows(score(logits, following, top), slice(None), top)
