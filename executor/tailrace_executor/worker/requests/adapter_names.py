"""Finds the LoRA adapter that a request names, and decides whether its caller may use it."""

import os
from collections.abc import Mapping

from grpc import StatusCode

from tailrace_executor.engine import AdapterSource
from tailrace_rpc.errors import RequestError
from tailrace_rpc.v1.inference_pb2 import LoraRequest

_MAX_NAME_BYTES = 256  # The name goes into every KV event of the adapter's blocks.


def find_adapter(lora: LoraRequest, lora_dir: Mapping[str, str], *, admin: bool) -> AdapterSource:
    """Anyone may use the adapters in the worker's `lora_dir`. Only an admin may have it read another path."""
    name, path = lora.lora_name, lora.lora_path
    if not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise RequestError(f"lora_name must have from 1 to {_MAX_NAME_BYTES} bytes, not {len(name.encode())}")
    if name in lora_dir and (not path or os.path.abspath(path) == os.path.abspath(lora_dir[name])):
        return AdapterSource(name, lora_dir[name])
    if not path:
        raise RequestError(
            f"lora_request has no lora_path, and {name!r} is not in the worker's lora_dir: {sorted(lora_dir)}"
        )
    if not admin:
        cause = f"lora_path takes a signed call with the admin scope; by name alone there are {sorted(lora_dir)}"
        raise RequestError(cause, StatusCode.PERMISSION_DENIED)
    return AdapterSource(name, path)
