"""Gives a step's logits and logprobs to the sequences that asked for them."""

import torch
from torch import Tensor

from tailrace_executor.engine.api import LogitsRows, SequenceRequest, StepOutput
from tailrace_executor.engine.sampler import as_logprobs, score
from tailrace_executor.engine.scheduler import Chunk


def _write(destination: LogitsRows, logits: Tensor) -> None:
    torch.frombuffer(destination.next_rows(len(logits)), dtype=torch.float32).view_as(logits).copy_(logits)


def hand_out_generation(requests: list[SequenceRequest], logits: Tensor, tokens: list[int], output: StepOutput) -> None:
    for row, request in enumerate(requests):
        if request.generation_logits is not None:
            _write(request.generation_logits, logits[row : row + 1])
    if tops := {row: request.logprobs for row, request in enumerate(requests) if request.logprobs is not None}:
        scored = score(logits[list(tops)], [max(tokens[row], 0) for row in tops], max(tops.values()))
        for index, (row, top) in enumerate(tops.items()):
            output.logprobs[requests[row].id] = as_logprobs(scored, slice(index, index + 1), top)


def hand_out_context(chunk: Chunk, logits: Tensor, sampled: dict[int, int], output: StepOutput) -> None:
    request = chunk.sequence.request
    if request.context_logits is not None:
        _write(request.context_logits, logits)
    if (top := request.prompt_logprobs) is not None:
        # A row scores the token after it: for the prompt's last row, the one just sampled.
        following = request.prompt[chunk.stop - chunk.rows + 1 : chunk.stop + 1]
        following += [max(sampled[request.id], 0)] if chunk.samples else []
        output.prompt_logprobs[request.id] = as_logprobs(score(logits, following, top), slice(None), top)
