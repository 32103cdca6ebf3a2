"""The generated stubs of the `tailrace.v1` protos."""

import sys

from tailrace_rpc.v1 import (
    control_pb2,
    control_pb2_grpc,
    inference_pb2,
    inference_pb2_grpc,
    telemetry_pb2,
    telemetry_pb2_grpc,
    transfer_pb2,
    transfer_pb2_grpc,
)

__all__ = [
    "control_pb2",
    "control_pb2_grpc",
    "inference_pb2",
    "inference_pb2_grpc",
    "telemetry_pb2",
    "telemetry_pb2_grpc",
    "transfer_pb2",
    "transfer_pb2_grpc",
]

# So that `from tailrace.v1.control_pb2 import ...` works too.
sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})
