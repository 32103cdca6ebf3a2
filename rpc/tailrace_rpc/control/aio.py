"""One event loop for a process's gRPC calls and servers, since grpc.aio serves a single loop best."""

import asyncio
import os
import threading
from functools import cache

import grpc

from tailrace_rpc.errors import TailraceError


def shared_loop() -> asyncio.AbstractEventLoop:
    pid, loop = _start_loop()
    if pid != os.getpid():  # Neither the loop's thread nor grpc.aio's own is here, and the latter cannot be restarted.
        raise TailraceError(
            "this process was forked after its parent had used results over gRPC or a DataPlane, "
            'so neither can work here; start it with multiprocessing\'s "spawn" or "forkserver"'
        )
    return loop


@cache
def _start_loop() -> tuple[int, asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tailrace-grpc", daemon=True).start()
    # Keeps grpc.aio up for good. It would shut down with its last object, and hang a forked child that collected that.
    loop.call_soon_threadsafe(grpc.aio.init_grpc_aio)
    return os.getpid(), loop
