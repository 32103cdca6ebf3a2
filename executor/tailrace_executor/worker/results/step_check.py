"""Catches an engine that was asked for logits or logprobs and gave none.

Its caller would otherwise read whatever the shared memory held before. Validation has refused such requests
unless the engine has the capability, but a declaration can be wrong, and older engines make none.
"""

from collections.abc import Mapping

from grpc import StatusCode

from tailrace_executor.engine import Engine, StepOutput
from tailrace_executor.worker.state.attachment import Request
from tailrace_rpc.errors import RequestError
from tailrace_rpc.output_ids import index_of


def fail_unanswered(step: StepOutput, requests: Mapping[int, Request], engine: Engine) -> None:
    """Rewrites `step` so that each sequence whose first token lacks what was asked for has failed instead."""
    for sequence_id in list(step.prefilled):
        request = requests[sequence_id]
        if not (option := _unanswered_option(step, sequence_id, request)):
            continue
        # The engine still has a sequence that is unfinished, or that keeps its blocks for a transfer.
        if sequence_id not in step.finished or request.plan.context_only:
            engine.abort(sequence_id)
        for table in (step.prefilled, step.finished, step.logprobs, step.prompt_logprobs):
            table.pop(sequence_id, None)
        step.tokens = [token for owner, token in zip(step.ids, step.tokens, strict=True) if owner != sequence_id]
        step.ids = [owner for owner in step.ids if owner != sequence_id]
        cause = f"this worker's engine ignores {option}"
        step.failed[sequence_id] = RequestError(cause, StatusCode.FAILED_PRECONDITION)


def _unanswered_option(step: StepOutput, sequence_id: int, request: Request) -> str | None:
    plan, index = request.plan, index_of(sequence_id)
    if request.context_logits and index == 0 and not request.context_logits.is_full:
        return "return_context_logits"
    if request.generation_logits and not request.generation_logits[index].filled_bytes:
        return "return_generation_logits"
    if plan.logprobs is not None and sequence_id not in step.logprobs:
        return "logprobs"
    if plan.prompt_logprobs is not None and sequence_id not in step.prompt_logprobs:
        return "prompt_logprobs"
    return None
