"""Which adapter a request means, and whether its caller may have it."""

import os

from grpc import StatusCode

from tailrace_executor.engine import AdapterSource
from tailrace_executor.worker.loader import Loaded
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.inference_pb2 import GenerateRequest

_MAX_NAME_BYTES = 256  # It goes into every KV event.


def find_adapter(loaded: Loaded, request: GenerateRequest, *, admin: bool) -> AdapterSource | None:
    if not request.HasField("lora_request"):
        return None
    conflicts = {
        "enable_lora=False": not loaded.config.enable_lora,
        "disaggregated_params": request.HasField("disaggregated_params"),
        "tensor_parallel_size above 1": loaded.config.tensor_parallel_size > 1,
        "this worker's engine": not loaded.engine.info.takes_adapters,
    }
    for what in filter(conflicts.get, conflicts):
        raise RequestError(f"lora_request does not combine with {what}", StatusCode.FAILED_PRECONDITION)
    name, path, given = (
        request.lora_request.lora_name,
        request.lora_request.lora_path,
        loaded.config.lora_config.lora_dir,
    )
    if not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise RequestError(f"lora_name must have from 1 to {_MAX_NAME_BYTES} bytes, not {len(name.encode())}")
    if name in given and (not path or os.path.abspath(path) == os.path.abspath(given[name])):
        return AdapterSource(name, given[name])
    if not path:
        raise RequestError(
            f"lora_request has no lora_path, and {name!r} is not in the worker's lora_dir: {sorted(given)}"
        )
    if not admin:
        cause = f"lora_path takes a signed call with the admin scope; by name alone there are {sorted(given)}"
        raise RequestError(cause, StatusCode.PERMISSION_DENIED)
    return AdapterSource(name, path)
