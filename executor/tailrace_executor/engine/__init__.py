"""The seam between the worker and whatever computes tokens. Importing it loads no torch."""

from tailrace_executor.engine.api import (
    BlockMover,
    Engine,
    EngineContext,
    EngineInfo,
    LogitsRows,
    Sampling,
    SequenceRequest,
    SequenceState,
    StepOutput,
    StepStats,
)

__all__ = [
    "BlockMover",
    "Engine",
    "EngineContext",
    "EngineInfo",
    "LogitsRows",
    "Sampling",
    "SequenceRequest",
    "SequenceState",
    "StepOutput",
    "StepStats",
]
