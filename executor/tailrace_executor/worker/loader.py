"""Loads the engine and the tokenizer that a WorkerConfig names, and works out the limits in force."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tailrace_executor.engine import Capability, Engine, EngineContext
from tailrace_executor.imports import import_object
from tailrace_executor.memory import available_memory
from tailrace_executor.worker.capabilities import capabilities_of
from tailrace_rpc import limits
from tailrace_rpc.errors import LoadError, describe
from tailrace_rpc.v1.control_pb2 import Limits, WorkerConfig, WorkerInfo

if TYPE_CHECKING:
    from tailrace_executor.images.processor import ImageProcessor
    from tailrace_executor.tokenizer import Tokenizer

logger = logging.getLogger("tailrace.worker")


@dataclass(frozen=True)
class LoadedModel:
    config: WorkerConfig
    engine: Engine
    capabilities: frozenset[Capability]
    tokenizer: "Tokenizer | None"
    postprocess_tokenizer: "Tokenizer | None"  # Turns output tokens into text. Usually the same as `tokenizer`.
    info: WorkerInfo  # Only the fields that describe the model. `Lifecycle.info` adds those of the process.
    image_processor: "ImageProcessor | None" = None
    image_processor_error: str = ""  # Why there is none, although the engine takes images.


def load(config: WorkerConfig, context: EngineContext, undo: ExitStack) -> LoadedModel:
    """`config` has its defaults filled in. `undo` is unwound if this or any later part of the load fails."""
    context.report("importing the engine")
    engine: Engine = import_object("engine", config.engine)(config, context)
    undo.callback(close_engine, engine)
    if len(engine.info.other_pids) + 1 != config.tensor_parallel_size:
        raise LoadError(f"the engine {config.engine!r} does not support tensor_parallel_size")
    if config.quantization in ("int8", "int4") and engine.info.quantization != config.quantization:
        raise LoadError(f"the engine {config.engine!r} does not support quantization={config.quantization!r}")
    if getattr(engine.info, "speculation", "") != config.speculative_config.decoding_type:
        raise LoadError(f"the engine {config.engine!r} does not support speculative_config")
    deterministic = getattr(engine.info, "deterministic", False)
    if config.deterministic and not deterministic:
        raise LoadError(f"the engine {config.engine!r} does not support deterministic")
    capabilities = capabilities_of(engine)
    tokenizer = None
    if not config.skip_tokenizer_init:
        tokenizer = _load_tokenizer(config.tokenizer or config.model, config, context)
    postprocess_tokenizer = tokenizer
    if config.postprocess_tokenizer_dir:
        postprocess_tokenizer = _load_tokenizer(config.postprocess_tokenizer_dir, config, context)
    max_pixel_bytes = config.max_pixel_bytes or available_memory() // 8
    image_processor, image_processor_error = None, ""
    if Capability.IMAGES in capabilities:
        try:
            image_processor = _load_image_processor(config, engine, max_pixel_bytes // 4, context)
        except Exception as error:  # Processors raise whatever they like, and text still works.
            image_processor_error = describe(error)
            logger.info("images will be refused: %s", image_processor_error)

    model = engine.info
    info = WorkerInfo(
        model=config.model,
        revision=config.revision,
        tokenizer=tokenizer.source if tokenizer else "",
        has_chat_template=bool(tokenizer and tokenizer.has_chat_template),
        chat_format=tokenizer.chat_format if tokenizer else None,
        engine=config.engine,
        post_processors=sorted(config.post_processors),
        adapters=sorted(config.lora_config.lora_dir),
        capabilities=sorted(capabilities),
        tracing=bool(config.trace),
        versions=model.versions,
        dtype=model.dtype,
        quantization=model.quantization,
        kv_cache_dtype=model.kv_cache_dtype or model.dtype,
        device=model.device,
        kernels=model.kernels,
        fused=model.fused,
        cuda_graphs=model.cuda_graphs,
        speculation=config.speculative_config.decoding_type,
        deterministic=deterministic,
        tensor_parallel_size=config.tensor_parallel_size,
        vocab_size=model.vocab_size,
        hidden_size=getattr(model, "hidden_size", 0),
        tokens_per_block=model.tokens_per_block,
        num_blocks=model.num_blocks,
        enable_block_reuse=config.kv_cache_config.enable_block_reuse,
        limits=Limits(
            max_batch_size=config.max_batch_size,
            max_num_tokens=model.max_num_tokens,
            max_seq_len=model.max_seq_len,
            max_input_len=min(config.max_input_len or model.max_seq_len, model.max_seq_len),
            max_queued_requests=config.max_queued_requests,
            max_queued_outputs=config.max_queued_outputs,
            max_queued_tokens=config.max_queued_tokens,
            max_total_queued_requests=config.max_total_queued_requests,
            max_total_queued_outputs=config.max_total_queued_outputs,
            max_total_queued_tokens=config.max_total_queued_tokens,
            max_request_bytes=limits.MAX_REQUEST_BYTES,
            max_stop_strings=limits.MAX_STOP_STRINGS,
            max_stop_bytes=limits.MAX_STOP_BYTES,
            max_n=limits.MAX_N,
            max_logprobs=limits.MAX_LOGPROBS,
            max_frame_bytes=limits.MAX_FRAME_BYTES,
            max_logits_bytes=config.max_logits_bytes or available_memory() // 4,
            max_unread_bytes=config.max_unread_bytes,
            stall_timeout=config.stall_timeout,
            max_loras=config.lora_config.max_loras,
            max_images=limits.MAX_IMAGES,
            max_image_bytes=limits.MAX_IMAGE_BYTES,
            max_image_pixels=limits.MAX_IMAGE_PIXELS,
            max_pixel_bytes=max_pixel_bytes,
        ),
    )
    return LoadedModel(
        config, engine, capabilities, tokenizer, postprocess_tokenizer, info, image_processor, image_processor_error
    )


def close_engine(engine: Engine) -> None:
    if close := getattr(engine, "close", None):
        close()


def _load_tokenizer(source: str, config: WorkerConfig, context: EngineContext) -> "Tokenizer":
    context.report("loading the tokenizer")
    from tailrace_executor.tokenizer import Tokenizer  # It imports transformers, which takes seconds.

    return Tokenizer(source, config)


def _load_image_processor(
    config: WorkerConfig, engine: Engine, cache_bytes: int, context: EngineContext
) -> "ImageProcessor":
    if config.skip_tokenizer_init:
        raise LoadError("they need a tokenizer, and skip_tokenizer_init is set")
    context.report("loading the image processor")
    from tailrace_executor.hub import hub_options
    from tailrace_executor.images.loading import load_processor
    from tailrace_executor.images.processor import ImageProcessor

    assert engine.info.image_token_id is not None
    return ImageProcessor(load_processor(config.model, **hub_options(config)), engine.info.image_token_id, cache_bytes)
