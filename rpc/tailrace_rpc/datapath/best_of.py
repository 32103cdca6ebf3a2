"""`best_of` without beam search. The worker generates that many outputs, with logprobs, and its client keeps the best.

Only here are the outputs whole, with their text and cut at their stop strings. The client is the SDK, or for a Generate
call the worker's Inference service.
"""

from functools import partial

from tailrace_rpc.datapath.ledger import OutputState, RequestState, new_output
from tailrace_rpc.logprobs import LogprobTable
from tailrace_rpc.sampling_options import sequence_count
from tailrace_rpc.v1.inference_pb2 import FINISH_REASON_CANCELLED, SamplingParams


def expect_candidates(state: RequestState, params: SamplingParams) -> None:
    """If the request's outputs are to be chosen among candidates, they stay empty until it ends."""
    if params.best_of > 1 and not params.use_beam_search:
        state.candidates = [new_output(params, on_update=[]) for _ in range(sequence_count(params))]
        if not params.HasField("logprobs"):
            for candidate in state.candidates:
                candidate.logprobs = LogprobTable(0)
        state.choose_outputs = partial(_choose_outputs, length_penalty=params.length_penalty)


def _choose_outputs(state: RequestState, length_penalty: float) -> None:
    def merit(candidate: OutputState) -> tuple[bool, float]:
        assert candidate.finish and candidate.logprobs is not None
        length = len(candidate.tokens)
        is_whole = candidate.finish.reason != FINISH_REASON_CANCELLED
        return is_whole, candidate.logprobs.total(length) / max(length, 1) ** length_penalty

    for output, best in zip(state.outputs, sorted(state.candidates, key=merit, reverse=True), strict=False):
        for own, given in ((output.logprobs, best.logprobs), (output.prompt_logprobs, best.prompt_logprobs)):
            if own is not None and given is not None:
                own.take_rows(given)
        output.logits, output.hidden_states = best.logits, best.hidden_states
        output.version_changes = best.version_changes
        # Readers take no lock, and go by the number of tokens, so all that describes those is in place first.
        output.tokens += best.tokens
        output.texts += best.texts
        output.finish = best.finish
