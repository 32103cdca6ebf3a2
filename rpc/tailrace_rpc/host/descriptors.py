"""The budget of file descriptors. gRPC and libzmq abort the process when they run out, so ask first."""

import os
import resource

from grpc import StatusCode

from tailrace_rpc.errors import RequestError

_NEEDED = 48  # About twice what a connection with its pipes, threads and arena takes.


def check_descriptors(who: str) -> None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = len(os.listdir("/proc/self/fd"))
    except OSError:
        used = limit
    if limit - used < _NEEDED:
        cause = f"{who} uses {used} of its {limit} file descriptors, and needs {_NEEDED} more; raise `ulimit -n`"
        raise RequestError(cause, StatusCode.RESOURCE_EXHAUSTED)


def raise_descriptor_limit() -> None:
    """Only for Tailrace's own processes. The usual soft limit of 1,024 allows about a hundred clients."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
