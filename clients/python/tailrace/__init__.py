"""Tailrace's Python SDK. Importing it loads neither torch nor transformers."""

from tailrace._batch import BatchError
from tailrace._info import WorkerInfo
from tailrace._llm import LLM
from tailrace._monitor import Monitor
from tailrace._params import KvCacheConfig, SamplingParams
from tailrace._results import CompletionOutput, Logprob, RequestOutput
from tailrace_rpc.errors import EngineDeadError, KeyFileError, LoadError, RequestError, TailraceError

__all__ = [
    "LLM",
    "BatchError",
    "CompletionOutput",
    "EngineDeadError",
    "KeyFileError",
    "KvCacheConfig",
    "LoadError",
    "Logprob",
    "Monitor",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "TailraceError",
    "WorkerInfo",
]
