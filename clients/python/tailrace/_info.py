"""What `llm.info` returns."""

from dataclasses import dataclass, fields
from typing import Any

from tailrace_rpc.v1 import control_pb2


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """Describes the worker behind an `LLM`.

    `transport` is how results reach this client: "zmq" or "grpc". The other fields are those of the
    `tailrace.v1.WorkerInfo` and `TrainingState` messages, which document each. A change that another client makes to
    `weight_version`, `paused` or `sleeping` shows here with the next heartbeat, within about a second.
    """

    transport: str
    address: str
    pids: list[int]
    instance_id: str
    model: str
    revision: str
    tokenizer: str
    has_chat_template: bool
    engine: str
    dtype: str
    device: str
    kernels: str
    fused: bool
    tensor_parallel_size: int
    vocab_size: int
    hidden_size: int = 0
    tokens_per_block: int
    num_blocks: int
    kv_events_endpoint: str
    kv_events_replay_endpoint: str
    post_processors: list[str]
    adapters: list[str]
    versions: dict[str, str]
    limits: dict[str, Any]  # All are integers, except `stall_timeout`.
    capabilities: tuple[str, ...] = ()
    quantization: str = ""
    kv_cache_dtype: str = ""
    cuda_graphs: bool = False
    routed_workers: int = 0
    speculation: str = ""
    deterministic: bool = False
    weight_version: int = 0
    paused: bool = False
    sleeping: tuple[str, ...] = ()


def describe_worker(
    info: control_pb2.WorkerInfo, transport: str, pids: list[int], training: control_pb2.TrainingState
) -> WorkerInfo:
    values = {field.name: getattr(info, field.name, None) for field in fields(WorkerInfo)}
    limits = {name: getattr(info.limits, name) for name in info.limits.DESCRIPTOR.fields_by_name}
    values.update(transport=transport, pids=list(pids), versions=dict(info.versions), limits=limits)
    values.update(post_processors=list(info.post_processors), adapters=list(info.adapters))
    values.update(capabilities=tuple(info.capabilities), kv_cache_dtype=info.kv_cache_dtype or info.dtype)
    values.update(weight_version=training.weight_version, paused=training.paused, sleeping=tuple(training.sleeping))
    return WorkerInfo(**values)  # type: ignore[arg-type]
