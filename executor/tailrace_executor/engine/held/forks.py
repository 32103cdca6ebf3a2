"""The results that a request's outputs share with their prompt. See `scheduling/shared_prompts.py` for the blocks."""

from collections.abc import Mapping

import torch

from tailrace_executor.engine.api import StepOutput
from tailrace_executor.engine.sampling.logprobs import Logprobs
from tailrace_executor.engine.sampling.sampled_step import SampledStep
from tailrace_executor.engine.sampling.step_logits import HeldRow, StepLogits
from tailrace_executor.engine.scheduling.sequence import Chunk, Sequence
from tailrace_executor.engine.scheduling.shared_prompts import SharedPrompt, SharedPrompts


def hold_for_forks(prompts: SharedPrompts, sampled: SampledStep, logits: StepLogits) -> None:
    """Keeps what the step has computed of each prompt that other outputs wait for."""
    for chunk in sampled.chunks if prompts else ():
        if shared := prompts.led_by(chunk.sequence):
            if chunk in sampled.prompt_logprobs:
                shared.logprobs.append(sampled.prompt_logprobs[chunk])
            if chunk.is_last:
                shared.last_logits = HeldRow(logits.of_chunk(chunk)[-1].clone(), logits.last_hidden(chunk))
                prompts.keep(chunk.sequence)


def start_forks(forks: Mapping[Sequence, SharedPrompt], output: StepOutput) -> dict[Chunk, HeldRow]:
    """Gives each fork its prompt's logprobs. Returns the chunks to sample, each with its logits."""
    on_host = {
        shared: Logprobs(*(torch.cat(parts).cpu() for parts in zip(*shared.logprobs, strict=True)))
        for shared in set(forks.values())
        if shared.logprobs
    }
    for sequence, shared in forks.items():
        request = sequence.request
        if shared in on_host and request.prompt_logprobs is not None:
            # The last position scores the first token of the output, which is each fork's own.
            rows = slice(sequence.prompt_length - 1 - request.prompt_logits_start)
            output.prompt_logprobs[request.id] = on_host[shared].select(rows, request.prompt_logprobs)
    return {Chunk.computed_before(sequence): shared.last_logits for sequence, shared in forks.items()}
