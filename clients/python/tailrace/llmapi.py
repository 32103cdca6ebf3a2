"""The names that scripts import from `tensorrt_llm.llmapi`. Each is the same object as in `tailrace`."""

from tailrace._config import KvCacheConfig, LoraConfig
from tailrace._guided import GuidedDecodingParams
from tailrace._llm import LLM
from tailrace._params import AdditionalModelOutput, DisaggregatedParams, LoRARequest, SamplingParams
from tailrace._request_parts.processors import BatchedLogitsProcessor, LogitsProcessor
from tailrace._results import CompletionOutput, RequestOutput
from tailrace._speculation import DraftTargetDecodingConfig, NGramDecodingConfig
from tailrace_rpc.errors import RequestError

__all__ = [
    "LLM",
    "AdditionalModelOutput",
    "BatchedLogitsProcessor",
    "CompletionOutput",
    "DisaggregatedParams",
    "DraftTargetDecodingConfig",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "LogitsProcessor",
    "LoraConfig",
    "NGramDecodingConfig",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]
