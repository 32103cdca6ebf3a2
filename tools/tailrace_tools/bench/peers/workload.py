"""A dataset as the token ids and output lengths that every contender gets."""

import random
from dataclasses import dataclass

_BLOCK = 128  # The largest block of KV cache that any contender uses, in tokens.
_MAX_IN_FLIGHT = 256  # No contender runs more requests at once by default.


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    counts: list[int]

    @property
    def lengths(self) -> list[int]:
        """Of each request's prompt and output together."""
        return [len(prompt) + count for prompt, count in zip(self.prompts, self.counts, strict=True)]

    @property
    def cache_tokens(self) -> int:
        """A KV cache of this size never makes a request wait."""
        return sum((length // _BLOCK + 2) * _BLOCK for length in sorted(self.lengths)[-_MAX_IN_FLIGHT:])

    def warm_up(self) -> "Workload":
        """A few short requests. Their prompts are shuffled, so that they differ from those that are measured."""
        prompts = [random.Random(0).sample(prompt, len(prompt))[:64] for prompt in self.prompts[:4]]
        return Workload("warm-up", prompts, [min(count, 8) for count in self.counts[:4]])

    def first_token(self) -> "Workload":
        return Workload("launch", [self.warm_up().prompts[0][:8]], [1])
