"""The limits of `best_of` and of beam search."""

import math

from tailrace_executor.engine import EngineInfo
from tailrace_rpc.errors import RequestError
from tailrace_rpc.limits import MAX_BEAM_WIDTH
from tailrace_rpc.sampling_options import SamplingOptions
from tailrace_rpc.v1.inference_pb2 import GenerateRequest


def check_beams_and_best_of(request: GenerateRequest, options: SamplingOptions, *, edits_logits: bool) -> None:
    if options.best_of is not None and options.best_of < options.n:
        raise RequestError(f"best_of must be at least n ({options.n}), not {options.best_of}")
    if options.use_beam_search:
        _check_beam_search(options, edits_logits)
    elif options.length_penalty and not options.ranks_samples:
        raise RequestError("length_penalty needs use_beam_search, or best_of above 1")
    elif options.ranks_samples:
        for name in ("postproc_params", "disaggregated_params"):
            if request.HasField(name):
                raise RequestError(f"best_of does not combine with {name}, unless use_beam_search is set")


def _check_beam_search(options: SamplingOptions, edits_logits: bool) -> None:
    if options.width > MAX_BEAM_WIDTH:
        name = "n" if options.best_of is None else "best_of"
        raise RequestError(f"with use_beam_search {name} must be at most {MAX_BEAM_WIDTH}, not {options.width}")
    conflicts = {
        "a temperature other than 0 or 1": options.temperature not in (None, 0, 1),
        "top_k": options.top_k,
        "top_p": options.top_p not in (None, 1),
        "min_p": options.min_p,
        "stop; use stop_token_ids": options.stop,
        "prompt_logprobs, or any other logprobs of the prompt": options.prompt_logprobs is not None,
        "return_generation_logits": options.return_generation_logits,
        "additional_model_outputs": options.additional_model_outputs,
        "logprobs_mode processed": options.logprobs_mode != "raw",
        "logits processors": edits_logits,
    }
    for name, is_set in conflicts.items():
        if is_set:
            raise RequestError(f"use_beam_search does not combine with {name}")


def fit_beams(model: EngineInfo, options: SamplingOptions, prompt_length: int, max_tokens: int) -> int:
    """The search's `max_tokens`. Its beams must fit the KV cache even if they share nothing but the prompt.

    A request that asks for more than the context holds has set no limit of its own, and gets as many as fit.
    """
    if not (size := model.tokens_per_block):
        return max_tokens
    blocks_each = (model.num_blocks - math.ceil(prompt_length / size)) // options.width
    # A beam's own blocks start at the prompt's last, if that is partly filled. Its last token takes no room.
    room = max(blocks_each * size - prompt_length % size, 0) + 1
    if room < max_tokens and options.max_tokens < model.max_seq_len:
        raise RequestError(
            f"the KV cache holds {model.num_blocks * size} tokens, which leaves {options.width} beams {room} each "
            f"after this prompt; lower max_tokens ({options.max_tokens}) or best_of",
        )
    return min(max_tokens, room)
