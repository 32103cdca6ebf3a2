"""Gives a step's logprobs to the sequences that asked for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_executor.engine.api import SequenceRequest, StepOutput
from tailrace_executor.engine.scheduling.sequence import Chunk
from tailrace_rpc.logprobs import LogprobRows, logprob_rows

_LOGITS_AT_A_TIME = 1 << 20  # On a CPU, so that temporary tensors stay in the processor's cache.


class Logprobs(NamedTuple):
    """On the CPU. In `ids` and `values`, column 0 is the actual token, and the likeliest tokens follow."""

    ids: Tensor
    values: Tensor
    ranks: Tensor  # Of the actual tokens; 1 is the likeliest.

    def select(self, rows: slice, top: int) -> LogprobRows:
        ids, values, ranks = (part.numpy()[rows] for part in self)
        return logprob_rows(ids[:, : top + 1], values[:, : top + 1], ranks)


def compute_logprobs(logits: Tensor, tokens: list[int], top: int) -> Logprobs:
    """For each row of logits, the logprob of its entry in `tokens` and of the `top` likeliest tokens."""
    actual = torch.tensor(tokens, device=logits.device)[:, None]
    ids = torch.cat([actual, logits.topk(top).indices], 1)
    values = logits.gather(1, ids)
    rows = len(logits) if logits.is_cuda else max(_LOGITS_AT_A_TIME // logits.shape[1], 1)
    pieces = list(zip(logits.split(rows), values[:, :1].split(rows), strict=True))
    ranks = torch.cat([(piece > actual_logit).sum(1, dtype=torch.int32) for piece, actual_logit in pieces]) + 1
    log_totals = torch.cat([piece.logsumexp(1, keepdim=True) for piece, _ in pieces])
    return Logprobs(ids.cpu(), (values - log_totals).cpu(), ranks.cpu())


def write_generation_logprobs(
    requests: list[SequenceRequest], logits: Tensor, tokens: list[int], output: StepOutput
) -> None:
    """`logits` has one row for each request, and `tokens` the token that was sampled from that row."""
    top_by_row = {row: request.logprobs for row, request in enumerate(requests) if request.logprobs is not None}
    if top_by_row:
        rows = list(top_by_row)
        logprobs = compute_logprobs(logits[rows], [_as_index(tokens[row]) for row in rows], max(top_by_row.values()))
        for index, (row, top) in enumerate(top_by_row.items()):
            output.logprobs[requests[row].id] = logprobs.select(slice(index, index + 1), top)


def write_prompt_logprobs(chunk: Chunk, logits: Tensor, sampled: dict[int, int], output: StepOutput) -> None:
    """`logits` has the rows of one prefill chunk, and `sampled` the step's new tokens by sequence id."""
    request = chunk.sequence.request
    if (top := request.prompt_logprobs) is not None:
        # A position's row scores the token that follows it. After the prompt's last comes the one just sampled.
        following = request.prompt[chunk.stop - chunk.logit_count + 1 : chunk.stop + 1]
        if chunk.samples:
            following.append(_as_index(sampled[request.id]))
        output.prompt_logprobs[request.id] = compute_logprobs(logits, following, top).select(slice(None), top)


def _as_index(token: int) -> int:
    """The sampler's NO_TOKEN is negative. Its sequence is about to fail, so any valid index will do."""
    return max(token, 0)
