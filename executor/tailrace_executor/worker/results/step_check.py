"""Catches an engine that ignores an option. Its caller would otherwise read what the memory held before."""

from collections.abc import Mapping

from grpc import StatusCode

from tailrace_executor.engine import Engine, StepOutput
from tailrace_executor.worker.state.attachment import Request
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import MAX_N


def fail_unanswered(step: StepOutput, running: Mapping[int, Request], engine: Engine) -> None:
    """Changes `step` so that each sequence whose first token lacks what was asked for has failed instead."""
    for number in list(step.prefilled):
        if not (option := _unanswered(step, number, request := running[number])):
            continue
        if number not in step.finished or request.plan.context_only:
            engine.abort(number)
        for table in (step.prefilled, step.finished, step.logprobs, step.prompt_logprobs):
            table.pop(number, None)
        step.tokens = [token for owner, token in zip(step.ids, step.tokens, strict=True) if owner != number]
        step.ids = [owner for owner in step.ids if owner != number]
        step.failed[number] = RequestError(f"this worker's engine ignores {option}", StatusCode.FAILED_PRECONDITION)


def _unanswered(step: StepOutput, number: int, request: Request) -> str | None:
    plan, index = request.plan, number % MAX_N
    if request.context_logits and not index and not request.context_logits.is_full:
        return "return_context_logits"
    if request.generation_logits and not request.generation_logits[index].filled_bytes:
        return "return_generation_logits"
    if plan.logprobs is not None and number not in step.logprobs:
        return "logprobs"
    if plan.prompt_logprobs is not None and number not in step.prompt_logprobs:
        return "prompt_logprobs"
    return None
