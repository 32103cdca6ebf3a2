"""A step's tokens, logits and logprobs, from when sampling is queued on the device until the host has them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace_executor.engine.api import StepOutput
from tailrace_executor.engine.devices import upload
from tailrace_executor.engine.sampling.copier import Copier
from tailrace_executor.engine.sampling.logprobs import Logprobs, add_rows, compute_logprobs
from tailrace_executor.engine.sampling.sampler import Sampled
from tailrace_executor.engine.sampling.step_logits import StepLogits
from tailrace_executor.engine.scheduling.sequence import Chunk, Sequence
from tailrace_rpc.logprobs import LogprobRows


class _Share(NamedTuple):
    """One sequence's part of a `Logprobs`."""

    sequence: Sequence
    of_prompt: bool
    rows: slice
    top: int
    ends_prompt: bool = False


class SampledStep:
    """Making one does not wait for the device. Only `read` does, once."""

    def __init__(
        self, chunks: list[Chunk], logits: StepLogits, pick: Callable[[Tensor, list[Chunk]], Sampled], copier: Copier
    ) -> None:
        """`pick` samples a token from each row of logits, for the chunks that the rows belong to."""
        self.aborted: set[int] = set()  # The engine adds the ids of sequences that end meanwhile.
        self.prompt_logprobs: dict[Chunk, Logprobs] = {}  # On the device.
        self._chunks = chunks
        sampling = [chunk for chunk in chunks if chunk.samples]
        self._rows = {chunk.sequence: row for row, chunk in enumerate(sampling)}
        self._logprobs: list[tuple[Logprobs, list[_Share]]] = []
        self.tokens: Tensor | None = None  # On the device, one for each chunk that samples.
        last_rows = logits.computed
        if sampling:
            last_rows = logits.last_rows(sampling)
            self.tokens, scored = pick(last_rows, sampling)
            self._score_tokens(sampling, scored, self.tokens)
        for chunk in chunks:
            if (top := chunk.sequence.request.prompt_logprobs) is not None and chunk.has_prompt_logits:
                self._score_prompt(chunk, logits.of_chunk(chunk), top)
        results = [part for logprobs, _ in self._logprobs for part in logprobs]
        results += [] if self.tokens is None else [self.tokens]
        self._wait = copier.start(results, list(logits.to_deliver(chunks, last_rows)))

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for chunk in self._chunks if chunk.sequence.request.id not in self.aborted]

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Within this, each sequence that will go on ends with a stand-in for its token, so that it can be scheduled.

        The stand-in is `~i` for `tokens[i]`. It is never hashed, since a sequence's last token is in no cached block.
        """
        going_on = [(each, row) for each, row in self._sampled() if each.generated + 1 < each.request.max_tokens]
        for sequence, row in going_on:
            sequence.tokens.append(~row)
        try:
            yield
        finally:
            for sequence, _ in going_on:
                sequence.tokens.pop()

    def read(self, output: StepOutput) -> list[tuple[Sequence, int]]:
        """Waits for the device. Puts the logprobs in `output`, and returns each sequence's new token."""
        on_host = iter(self._wait())
        for _, shares in self._logprobs:
            logprobs = Logprobs(next(on_host), next(on_host), next(on_host))
            for share in shares:
                if share.sequence.request.id not in self.aborted:
                    _give(share, logprobs.select(share.rows, share.top), output)
        tokens = [] if self.tokens is None else next(on_host).tolist()
        return [(sequence, tokens[row]) for sequence, row in self._sampled()]

    def _sampled(self) -> Iterator[tuple[Sequence, int]]:
        return ((sequence, row) for sequence, row in self._rows.items() if sequence.request.id not in self.aborted)

    def _score_tokens(self, sampling: list[Chunk], logits: Tensor, tokens: Tensor) -> None:
        rows: list[int] = []
        shares: list[_Share] = []
        for row, chunk in enumerate(sampling):
            if (top := chunk.sequence.request.logprobs) is not None:
                shares.append(_Share(chunk.sequence, False, slice(len(rows), len(rows) + 1), top))
                rows.append(row)
        if rows:
            index = upload(rows, logits.device)
            logprobs = compute_logprobs(logits[index], tokens[index], max(share.top for share in shares))
            self._logprobs.append((logprobs, shares))

    def _score_prompt(self, chunk: Chunk, logits: Tensor, top: int) -> None:
        # A position's row scores the token that follows it. After the prompt's last comes the one just sampled.
        request = chunk.sequence.request
        following = upload(request.prompt[chunk.stop - chunk.logit_count + 1 : chunk.stop + 1], logits.device)
        if self.tokens is not None and (row := self._rows.get(chunk.sequence)) is not None:
            following = torch.cat([following, self.tokens[row : row + 1]])
        if len(following):  # A row that is held has no token yet, and is scored later.
            logprobs = self.prompt_logprobs[chunk] = compute_logprobs(logits[: len(following)], following, top)
            self._logprobs.append((logprobs, [_Share(chunk.sequence, True, slice(None), top, chunk.is_last)]))


def _give(share: _Share, rows: LogprobRows, output: StepOutput) -> None:
    """A prompt's rows wait for its last, since a weight update before that has them all computed again."""
    sequence = share.sequence
    if not share.of_prompt:
        add_rows(output.logprobs, sequence.request.id, rows)
        return
    sequence.prompt_logprobs.append(rows)
    if share.ends_prompt:
        add_rows(output.prompt_logprobs, sequence.request.id, np.concatenate(sequence.prompt_logprobs))
        sequence.prompt_logprobs.clear()
