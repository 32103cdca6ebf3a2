"""The options of speculative decoding, for `LLM(speculative_config=...)`. The worker checks their ranges."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from tailrace._params import write_fields
from tailrace._request_parts.arguments import FOR_SPECULATION, explain_unknown_fields
from tailrace_rpc.auth.keys import StrPath
from tailrace_rpc.v1.control_pb2 import SpeculativeConfig


@dataclass(kw_only=True, slots=True)
class _DecodingConfig:
    max_draft_len: int | None = None
    max_concurrency: int | None = None
    draft_len_schedule: Mapping[int, int] | None = None


@explain_unknown_fields(FOR_SPECULATION)
@dataclass(kw_only=True, slots=True)
class NGramDecodingConfig(_DecodingConfig):
    """Drafts are looked up in each request's own prompt and output. None takes the worker's default.

    Attributes:
        max_draft_len: The longest draft. The worker picks each draft's length from its measured acceptance and cost.
        max_concurrency: Make no drafts while more sequences than this are decoding.
        draft_len_schedule: Fixed lengths instead. `{4: 8, 16: 2}` is 8 for batches up to 4, 2 up to 16, and then none.
        max_matching_ngram_size: The longest run of tokens that is looked up.
        is_use_oldest: Draft from the first place where a run came, and not from the latest.
        is_keep_all, is_public_pool: They have no effect, and are here so that scripts for TensorRT-LLM run.
    """

    decoding_type: ClassVar[str] = "NGram"
    max_matching_ngram_size: int | None = None
    is_use_oldest: bool = False
    is_keep_all: bool = True
    is_public_pool: bool = False


@explain_unknown_fields(FOR_SPECULATION)
@dataclass(kw_only=True, slots=True)
class DraftTargetDecodingConfig(_DecodingConfig):
    """Drafts come from a smaller model with the same tokenizer. See `NGramDecodingConfig` for the first three fields.

    Attributes:
        speculative_model: A Hugging Face name, a folder or a GGUF file.
        quantization: "int8" or "int4" quantizes that model as it loads, on a CPU.
    """

    decoding_type: ClassVar[str] = "DraftTarget"
    speculative_model: StrPath | None = None
    quantization: str | None = None


def write_speculative_config(config: Any, message: SpeculativeConfig) -> None:
    """`config` is one of the two classes, or a dict with the fields of either, and perhaps its `decoding_type`."""
    if isinstance(config, NGramDecodingConfig | DraftTargetDecodingConfig):
        values = asdict(config) | {"decoding_type": config.decoding_type}
    elif isinstance(config, Mapping):
        values = dict(config)
    else:
        raise TypeError(
            "speculative_config must be a tailrace.NGramDecodingConfig, a DraftTargetDecodingConfig or a dict, "
            f"not {type(config).__name__}"
        )
    values = {name: value for name, value in values.items() if name not in ("is_keep_all", "is_public_pool")}
    for name in values.keys() - message.DESCRIPTOR.fields_by_name.keys():
        advice = FOR_SPECULATION.get(name, "see tailrace.NGramDecodingConfig and DraftTargetDecodingConfig")
        raise TypeError(f"speculative_config has the unexpected key {name!r} ({advice})")
    if isinstance(values.get("speculative_model"), os.PathLike):
        values["speculative_model"] = os.fspath(values["speculative_model"])
    if isinstance(schedule := values.get("draft_len_schedule"), Mapping):  # From JSON, the keys are text.
        values["draft_len_schedule"] = {int(key) if str(key).isdecimal() else key: schedule[key] for key in schedule}
    message.SetInParent()
    write_fields(message, values)
