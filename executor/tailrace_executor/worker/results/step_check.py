"""Catches an engine that gives a token without the logits, hidden states or logprobs that were asked for.

The caller would otherwise read whatever the shared memory held before, or rows that belong to other tokens. Validation
refuses such requests unless the engine has the capability, but a declaration can be wrong, and older engines make none.
"""

from dataclasses import dataclass

import numpy as np
from grpc import StatusCode

from tailrace_executor.engine import Engine, SequenceRequest, StepOutput
from tailrace_rpc.errors import RequestError
from tailrace_rpc.logprobs import LogprobRows, row_type


@dataclass(slots=True)
class _Tally:
    """What the engine has given so far for one sequence."""

    sequence: SequenceRequest
    tokens: int = 0
    logprob_rows: int = 0
    prompt_logprob_rows: int = 0


class StepCheck:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tallies: dict[int, _Tally] = {}  # By sequence id, of only those that asked for more than tokens.

    def watch(self, sequence: SequenceRequest) -> None:
        wants_logprobs = sequence.logprobs is not None or sequence.prompt_logprobs is not None
        wants_hidden_states = sequence.context_hidden_states or sequence.generation_hidden_states
        if wants_logprobs or wants_hidden_states or sequence.context_logits or sequence.generation_logits:
            self._tallies[sequence.id] = _Tally(sequence)

    def forget(self, sequence_id: int) -> None:
        self._tallies.pop(sequence_id, None)

    def fail_unanswered(self, step: StepOutput) -> None:
        """Rewrites `step` so that each sequence whose tokens lack what was asked for has failed instead."""
        if not self._tallies:
            return
        for sequence_id in step.ids:
            if tally := self._tallies.get(sequence_id):
                if not tally.tokens:  # The client needs this to know its context logits.
                    step.prefilled.setdefault(sequence_id, 0)
                tally.tokens += 1
        for sequence_id in self._tallies.keys() & {*step.ids, *step.logprobs, *step.prompt_logprobs, *step.prefilled}:
            tally = self._tallies[sequence_id]
            if fault := _malformed(tally, step) or _missing(tally, step):
                self._fail(tally.sequence, step, f"this worker's engine {fault}")

    def _fail(self, sequence: SequenceRequest, step: StepOutput, cause: str) -> None:
        # The engine still has a sequence that is unfinished, or that keeps its blocks for a transfer.
        if sequence.id not in step.failed and (sequence.id not in step.finished or sequence.keep_blocks):
            self._engine.abort(sequence.id)
        for table in (step.prefilled, step.finished, step.logprobs, step.prompt_logprobs):
            table.pop(sequence.id, None)
        step.tokens = [token for owner, token in zip(step.ids, step.tokens, strict=True) if owner != sequence.id]
        step.ids = [owner for owner in step.ids if owner != sequence.id]
        step.failed.setdefault(sequence.id, RequestError(cause, StatusCode.FAILED_PRECONDITION))


def _malformed(tally: _Tally, step: StepOutput) -> str | None:
    """Counts the step's rows of logprobs, and says what is wrong with them, if anything."""
    sequence = tally.sequence
    if (rows := step.logprobs.get(sequence.id)) is not None:
        if not _has_width(rows, sequence.logprobs):
            return f"gave rows that do not fit logprobs={sequence.logprobs}"
        tally.logprob_rows += len(rows)
    if (rows := step.prompt_logprobs.get(sequence.id)) is not None:
        if not _has_width(rows, sequence.prompt_logprobs):
            return f"gave rows that do not fit prompt_logprobs={sequence.prompt_logprobs}"
        tally.prompt_logprob_rows += len(rows)
        if tally.prompt_logprob_rows > _prompt_rows(sequence):
            return f"gave {tally.prompt_logprob_rows} rows of prompt_logprobs for {_prompt_rows(sequence)} positions"
    return None


def _missing(tally: _Tally, step: StepOutput) -> str | None:
    sequence = tally.sequence
    counts: list[tuple[str, int | None, int]] = []  # Each option, with the rows that it has and those that it needs.
    if sequence.id in step.prefilled:
        for option, region in (
            ("return_context_logits", sequence.context_logits),
            ("additional_model_outputs with gather_context", sequence.context_hidden_states),
        ):
            if region:
                counts.append((option, region.count_written(), _prompt_rows(sequence)))
        if sequence.prompt_logprobs is not None:
            counts.append(("prompt_logprobs", tally.prompt_logprob_rows, _prompt_rows(sequence)))
    for option, region in (
        ("return_generation_logits", sequence.generation_logits),
        ("additional_model_outputs", sequence.generation_hidden_states),
    ):
        if region:
            # An engine that overlaps its steps has taken the next token's row already, and is still writing it.
            counts.append((option, region.count_written(due=tally.tokens), tally.tokens))
    if sequence.logprobs is not None:
        counts.append(("logprobs", tally.logprob_rows, tally.tokens))
    for option, given, needed in counts:
        if given is None:
            return f"took rows for {option}, and left them unwritten"
        if given < needed:
            return f"gave only {given} of {needed} rows for {option}" if given else f"ignores {option}"
    return None


def _prompt_rows(sequence: SequenceRequest) -> int:
    return len(sequence.prompt) - sequence.prompt_logits_start


def _has_width(rows: LogprobRows, top: int | None) -> bool:
    """Rows that were not asked for are harmless, since the client drops them."""
    return top is None or (isinstance(rows, np.ndarray) and rows.dtype == row_type(top))
