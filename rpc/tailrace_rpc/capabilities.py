"""What a request may need of an engine. An engine declares its own in `EngineInfo.capabilities`."""

from enum import StrEnum


class Capability(StrEnum):
    """The worker refuses a request that needs a capability which its engine has not declared."""

    # Random sampling, by the `temperature`, `top_k`, `top_p`, `min_p` and `seed` of `SequenceRequest.sampling`.
    SAMPLING = "sampling"
    # Its `repetition_penalty`, `presence_penalty` and `frequency_penalty`.
    PENALTIES = "penalties"
    # Its `bad_token_ids`, and `min_tokens`, which bans the end tokens for a while.
    BANNED_TOKENS = "banned_tokens"
    # These four are the fields of `SequenceRequest` with the same names.
    LOGPROBS = "logprobs"
    PROMPT_LOGPROBS = "prompt_logprobs"
    CONTEXT_LOGITS = "context_logits"
    GENERATION_LOGITS = "generation_logits"
    # Grammars, biases, allowed tokens, bad strings and n-gram bans, all by `SequenceRequest.steering`.
    STEERING = "steering"
    # `SequenceRequest.sampling.logprobs_mode`.
    PROCESSED_LOGPROBS = "processed_logprobs"
    # `SequenceRequest.beam_search`.
    BEAM_SEARCH = "beam_search"
    # Logits processors, by `SequenceRequest.editable_logits`.
    LOGITS_EDITS = "logits_edits"
    # Images in prompts, by `SequenceRequest.images`. The engine sets `EngineInfo.image_token_id`.
    IMAGES = "images"
    # `SequenceRequest.context_hidden_states` and `generation_hidden_states`. The engine sets `EngineInfo.hidden_size`.
    HIDDEN_STATES = "hidden_states"
    # Weight updates and sleep. The engine is `Trainable`.
    WEIGHT_UPDATES = "weight_updates"
    # LoRA, by `SequenceRequest.adapter`.
    ADAPTERS = "adapters"
    # Split prefill and decode. The engine is a `BlockMover`, and sets `EngineInfo.fingerprint`.
    KV_TRANSFER = "kv_transfer"
