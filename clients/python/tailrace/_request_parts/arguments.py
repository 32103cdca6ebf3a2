"""Adds advice to the TypeError for an unknown argument: a "did you mean", or our name for one of vLLM's."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

# Each table maps a name that Tailrace does not take to what to do instead.
Advice = Mapping[str, str]


def _missing(feature: str, *names: str) -> Advice:
    return dict.fromkeys(names, f"Tailrace has no {feature}")


FOR_LLM: Advice = {
    "max_model_len": "use max_seq_len",
    "max_num_seqs": "use max_batch_size",
    "max_num_batched_tokens": "use max_num_tokens",
    "gpu_memory_utilization": "use kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=...), "
    "which is a share of the memory that the model and its largest step leave free",
    "enable_prefix_caching": "use kv_cache_config=KvCacheConfig(enable_block_reuse=...), which is on by default",
    "block_size": "use kv_cache_config=KvCacheConfig(tokens_per_block=...)",
    "num_gpu_blocks_override": "use kv_cache_config=KvCacheConfig(max_tokens=...), which counts tokens",
    "kv_cache_memory_bytes": "use kv_cache_config=KvCacheConfig(max_tokens=...), which counts tokens",
    **{name: f"use lora_config=LoraConfig({name}=...)" for name in ("max_lora_rank", "max_loras", "max_cpu_loras")},
    "lora_modules": "use lora_config=LoraConfig(lora_dir=...)",
    "kv_events_config": "use kv_events_endpoint",
    "disable_log_stats": "use enable_iter_perf_stats, which has the opposite sense",
    "download_dir": "set the environment variable HF_HUB_CACHE",
    "torch_dtype": "use dtype",
    "seed": "use SamplingParams(seed=...) on each request",
    "generation_config": "use SamplingParams; the sampling defaults in generation_config.json are never applied",
    "async_scheduling": "leave it out; steps overlap on CUDA, unless disable_overlap_scheduler is set",
    "free_gpu_memory_fraction": "use kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=...)",
    "cuda_graph_config": "leave it out; decoding has a graph for each batch size, unless enforce_eager is set",
    "swap_space": "leave it out; a preempted request is computed again",
    "max_logprobs": "leave it out; the limit is fixed, and is in llm.info.limits",
    "tokenizer_mode": "leave it out; Tailrace always uses the fast tokenizer",
    "distributed_executor_backend": "leave it out; the worker starts its own ranks",
    "quant_config": 'use quantization="int8" or "int4"; a quantized checkpoint needs no option',
    "load_format": "leave it out; Tailrace tells the format from the files, and a GGUF file can be the model",
    "enable_sleep_mode": "leave it out; sleep() needs no option",
    "mm_processor_kwargs": "pass it with each request: to chat, or in a prompt's dict",
    "limit_mm_per_prompt": "leave it out; the limit is fixed, and is in llm.info.limits",
    "allowed_local_media_path": "leave it out; this process reads an image's path, and the worker opens nothing",
    "kv_cache_dtype": "use kv_cache_config=KvCacheConfig(dtype=...)",
}
FOR_SLEEP: Advice = {"level": "leave it out, or use tags=['kv_cache']; sleep always keeps the weights' values"}
FOR_SPECULATION: Advice = {
    **dict.fromkeys(("speculative_model_dir", "model"), "use speculative_model"),
    "num_speculative_tokens": "use max_draft_len",
    "prompt_lookup_max": "use max_matching_ngram_size",
    "method": 'use decoding_type, which is "NGram" or "DraftTarget"',
    "use_rejection_sampling": "leave it out; Tailrace gives the very tokens that it would give without speculation",
    **dict.fromkeys(
        ("acceptance_rate_window_size", "acceptance_rate_threshold"),
        "leave it out; drafts always follow the measured acceptance, down to none",
    ),
}
FOR_CONNECT: Advice = {
    **dict.fromkeys(("url", "base_url", "host", "port"), 'use address="HOST:PORT"'),
    "api_key": "use key_file",
    "timeout": "use wait, or reconnect_timeout",
    "model": "a running worker has its model already; to start one, call LLM(model)",
}
FOR_KV_CACHE: Advice = {
    "gpu_memory_utilization": "use free_gpu_memory_fraction",
    "enable_prefix_caching": "use enable_block_reuse",
    "block_size": "use tokens_per_block",
    "num_gpu_blocks_override": "use max_tokens, which counts tokens",
}
FOR_LORA: Advice = {"lora_modules": "use lora_dir"}
FOR_SAMPLING: Advice = {
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens"), "use max_tokens"),
    "min_new_tokens": "use min_tokens",
    "num_return_sequences": "use n",
    "do_sample": "use temperature; sampling is greedy without it",
    "random_seed": "use seed",
    "top_logprobs": "use logprobs",
    "eos_token_id": "use end_id",
    "bad_words": "use bad",
    "spaces_between_special_tokens": "leave it out; Tailrace adds no spaces between special tokens",
    "output_kind": "leave it out; each step of a stream has both text and text_diff",
    "logits_processors": "use logits_processor, whose arguments are those of tailrace.LogitsProcessor",
    "structured_outputs": "use guided_decoding=GuidedDecodingParams(...)",
    **dict.fromkeys(("beam_width", "num_beams"), "use best_of, with use_beam_search=True"),
    **_missing("diverse beam search", "beam_search_diversity_rate"),
    **_missing("beam search of varying width", "beam_width_array"),
}
_FOR_REQUESTS: Advice = {
    "params": "use sampling_params",
    "request_id": "leave it out; the result has its own request_id, and an abort() method",
    "stream": "use streaming=True, with generate_async or chat_async",
    "streaming": "call generate_async or chat_async to stream",
    **{name: f"use SamplingParams({name}=...)" for name in ("max_tokens", "temperature", "top_p", "top_k", "stop")},
    "max_new_tokens": "use SamplingParams(max_tokens=...)",
    **_missing("request priorities", "priority"),
}
FOR_GENERATE: Advice = {
    **_FOR_REQUESTS,
    **dict.fromkeys(("prompts", "prompt"), "use inputs"),
    "multi_modal_data": 'put it in the input: {"prompt": ..., "multi_modal_data": ...}',
    "prompt_token_ids": "use inputs, which takes token ids too",
    "messages": "call chat or chat_async, or pass conversations as the inputs of generate_iter",
}
FOR_CHAT: Advice = {
    **_FOR_REQUESTS,
    **dict.fromkeys(("inputs", "prompts", "conversation"), "use messages"),
    "continue_final_message": 'use chat_template_kwargs={"continue_final_message": ...}',
    "chat_template": "a request cannot bring a template; give LLM a tokenizer that has it",
}


def explain_unknown(advice: Advice, name: str = "") -> Callable[[F], F]:
    """Decorates a function. Its signature stays as it is, and arguments are looked at only after a TypeError."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except TypeError:
                known = inspect.signature(function).parameters.keys() - {"self", "cls"}
                unknown = [_describe(given, known, advice) for given in kwargs if given not in known]
                if not unknown:
                    raise
            raise TypeError(f"{name or function.__qualname__}() got {', and '.join(unknown)}")

        return cast(F, call)

    return decorate


def explain_unknown_fields(advice: Advice) -> Callable[[C], C]:
    """Like `explain_unknown`, for a dataclass's constructor."""

    def decorate(kind: Any) -> Any:
        kind.__init__ = explain_unknown(advice)(kind.__init__)
        return kind

    return decorate


def _describe(name: str, known: Collection[str], advice: Advice) -> str:
    hint = advice.get(name)
    if hint is None and (close := difflib.get_close_matches(name, [*known, *advice], n=1, cutoff=0.7)):
        hint = f"did you mean {close[0]!r}?"
        if close[0] not in known:
            hint = f"if you meant {close[0]!r}: {advice[close[0]]}"
    return f"an unexpected keyword argument {name!r}" + (f" ({hint})" if hint else "")
