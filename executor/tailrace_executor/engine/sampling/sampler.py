"""Batched sampling, on [sequences, vocabulary] float32 logits.

Order, as in transformers: penalties and bans, temperature, top-k, top-p, min-p. Tokens tied with the
last one kept are kept too.
"""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from tailrace_executor.engine.api import SequenceRequest

NO_TOKEN = -1  # For a row with a NaN, or with nothing left to choose.


class SamplerState:
    """What one sequence's choices depend on. Its random numbers are its own, whatever the batch."""

    def __init__(self, request: SequenceRequest) -> None:
        self.options = options = request.sampling
        self.greedy = options.temperature == 0 or options.top_k == 1
        self.penalizes = bool(options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty)
        # Times in the output. Tokens of the prompt are here too, with 0, for the repetition penalty.
        self.counts = Counter(dict.fromkeys(request.prompt, 0) if options.repetition_penalty != 1 else {})
        self._end_token_ids = tuple(request.end_token_ids)
        self._generated = 0
        self._first_token = request.first_token
        if not self.greedy:
            self.random = np.random.default_rng(None if options.seed is None else [request.index, options.seed])

    @property
    def banned(self) -> tuple[int, ...]:
        too_early = self._generated < self.options.min_tokens
        return self.options.bad_token_ids + (self._end_token_ids if too_early else ())

    def take(self, token: int) -> int:
        """A first token that another worker chose stands. It is drawn all the same, so that a seed stays in step."""
        if not self._generated and self._first_token is not None:
            token = self._first_token
        self._generated += 1
        if self.penalizes:
            self.counts[token] += 1
        return token


def sample(logits: Tensor, states: list[SamplerState]) -> list[int]:
    """One token for each row. `logits` is left as it is."""
    if any(state.penalizes or state.banned for state in states):
        logits = _penalize(logits.clone(), states)
    best, tokens = logits.max(-1)
    usable = best.isfinite()
    if drawing := [row for row, state in enumerate(states) if not state.greedy]:
        chosen = [states[row] for row in drawing]
        temperature = _column(logits, [min(max(state.options.temperature, 1e-30), 1e30) for state in chosen])
        # Weights are probabilities scaled so that the likeliest token has 1.
        weights = logits[drawing].sub_(best[drawing, None]).div_(temperature).exp_().nan_to_num_(0.0)
        tokens[drawing] = _draw(_truncate(weights, chosen), chosen)
    picked: list[int] = tokens.where(usable, NO_TOKEN).tolist()
    return [state.take(token) for state, token in zip(states, picked, strict=True)]


def _column(like: Tensor, values: list[float]) -> Tensor:
    return like.new_tensor(values)[:, None]


def _pairs(device: torch.device, tokens_by_row: list[list[int]]) -> tuple[Tensor, Tensor]:
    rows = np.repeat(np.arange(len(tokens_by_row)), [len(tokens) for tokens in tokens_by_row])
    columns = np.concatenate([np.array(tokens, np.int64) for tokens in tokens_by_row])
    return torch.from_numpy(rows).to(device), torch.from_numpy(columns).to(device)


def _penalize(logits: Tensor, states: list[SamplerState]) -> Tensor:
    rows, columns = _pairs(logits.device, [list(state.counts) for state in states])
    counts = logits.new_tensor([count for state in states for count in state.counts.values()])
    options = [state.options for state in states]
    penalties = logits.new_tensor([(o.repetition_penalty, o.presence_penalty, o.frequency_penalty) for o in options])
    repetition, presence, frequency = penalties[rows].unbind(1)
    seen = logits[rows, columns]
    seen = torch.where(seen > 0, seen / repetition, seen * repetition)
    logits[rows, columns] = seen - presence * (counts > 0) - frequency * counts
    logits[_pairs(logits.device, [list(state.banned) for state in states])] = -torch.inf
    return logits


def _truncate(weights: Tensor, states: list[SamplerState]) -> Tensor:
    """Zeroes what top-k, top-p and min-p leave out. Each comes down to a least weight for the row."""
    vocabulary = weights.shape[1]
    options = [state.options for state in states]
    if rows := [row for row, o in enumerate(options) if 0 < o.top_k < vocabulary]:
        ks = [options[row].top_k for row in rows]
        part = weights[rows]
        least = part.topk(max(ks)).values.gather(1, torch.tensor(ks, device=weights.device)[:, None] - 1)
        weights[rows] = part.masked_fill_(part < least, 0)
    least = _column(weights, [o.min_p for o in options])
    if rows := [row for row, o in enumerate(options) if o.top_p < 1]:
        nucleus = _least_in_nucleus(weights[rows], _column(weights, [options[row].top_p for row in rows]))
        least[rows] = least[rows].maximum(nucleus)
    return weights.masked_fill_(weights < least, 0) if least.any() else weights


def _least_in_nucleus(weights: Tensor, top_p: Tensor, count: int = 128) -> Tensor:
    """Sorts only the likeliest few, and more of them only for the rows that need it."""
    count = min(count, weights.shape[1])
    top = weights.topk(count).values
    short = top.cumsum(1) < top_p * weights.sum(1, keepdim=True)
    least = top.gather(1, short.sum(1, keepdim=True).clamp_(max=count - 1))
    if count < weights.shape[1] and (again := short[:, -1]).any():
        least[again] = _least_in_nucleus(weights[again], top_p[again], count * 16)
    return least


def _draw(weights: Tensor, states: list[SamplerState]) -> Tensor:
    """Picks a bucket of tokens, then a token in it, each by a race of exponential clocks.

    A race changes its winner only at a near-tie, so the rounding that differs between batches does not
    move it, as it would move a cumulative sum. Two levels need 2 * sqrt(vocabulary) random numbers.
    """
    side = math.isqrt(weights.shape[1] - 1) + 1
    buckets = torch.nn.functional.pad(weights, (0, side * side - weights.shape[1])).view(-1, side, side)
    clocks = np.stack([state.random.standard_exponential((2, side), np.float32) for state in states])
    first, second = torch.from_numpy(clocks).to(weights.device).clamp_(min=1e-20).unbind(1)
    bucket = (buckets.sum(2) / first).argmax(1)
    within = (buckets[torch.arange(len(states)), bucket] / second).argmax(1)
    return bucket * side + within
