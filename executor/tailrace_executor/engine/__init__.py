"""The public interface for writing an engine, which is what computes tokens. Importing it loads no torch."""

from tailrace_executor.engine.api import (
    AdapterSource,
    BeamOptions,
    BlockMover,
    EditableLogits,
    Engine,
    EngineContext,
    EngineInfo,
    LogitsRows,
    PromptImage,
    Sampling,
    SequenceRequest,
    SequenceState,
    SleepPart,
    Steering,
    StepOutput,
    StepStats,
    Trainable,
    WeightTensor,
)
from tailrace_executor.engine.parallel.launcher import Launch
from tailrace_rpc.capabilities import Capability
from tailrace_rpc.logprobs import LogprobRows, logprob_rows

__all__ = [
    "AdapterSource",
    "BeamOptions",
    "BlockMover",
    "Capability",
    "EditableLogits",
    "Engine",
    "EngineContext",
    "EngineInfo",
    "Launch",
    "LogitsRows",
    "LogprobRows",
    "PromptImage",
    "Sampling",
    "SequenceRequest",
    "SequenceState",
    "SleepPart",
    "Steering",
    "StepOutput",
    "StepStats",
    "Trainable",
    "WeightTensor",
    "logprob_rows",
]
