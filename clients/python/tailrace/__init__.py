"""Tailrace's Python SDK. Importing it loads neither torch nor transformers."""

from tailrace import llmapi as llmapi
from tailrace._batch import BatchError
from tailrace._config import KvCacheConfig, LoraConfig
from tailrace._guided import GuidedDecodingParams
from tailrace._info import WorkerInfo
from tailrace._llm import LLM
from tailrace._params import (
    AdditionalModelOutput,
    DisaggregatedParams,
    LogprobMode,
    LoRARequest,
    PostprocParams,
    SamplingParams,
)
from tailrace._request_parts.processors import BatchedLogitsProcessor, LogitsProcessor
from tailrace._results import CompletionOutput, LogprobTensors, RequestOutput, Timings
from tailrace._speculation import DraftTargetDecodingConfig, NGramDecodingConfig
from tailrace._telemetry.monitor import Monitor
from tailrace.inputs import default_multimodal_input_loader
from tailrace_rpc import VERSION as __version__
from tailrace_rpc.errors import EngineDeadError, KeyFileError, LoadError, RequestError, TailraceError
from tailrace_rpc.logprobs import Logprob
from tailrace_rpc.postproc import PostprocOutput, PostprocState

__all__ = [
    "LLM",
    "AdditionalModelOutput",
    "BatchError",
    "BatchedLogitsProcessor",
    "CompletionOutput",
    "DisaggregatedParams",
    "DraftTargetDecodingConfig",
    "EngineDeadError",
    "GuidedDecodingParams",
    "KeyFileError",
    "KvCacheConfig",
    "LoRARequest",
    "LoadError",
    "LogitsProcessor",
    "Logprob",
    "LogprobMode",
    "LogprobTensors",
    "LoraConfig",
    "Monitor",
    "NGramDecodingConfig",
    "PostprocOutput",
    "PostprocParams",
    "PostprocState",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "TailraceError",
    "Timings",
    "WorkerInfo",
    "__version__",
    "default_multimodal_input_loader",
]

for _error in (BatchError, EngineDeadError, KeyFileError, LoadError, RequestError, TailraceError):
    _error.__module__ = __name__  # Tracebacks then show the public name.
