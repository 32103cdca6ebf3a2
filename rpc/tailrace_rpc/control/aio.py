"""One event loop for a process's gRPC calls and servers, since grpc.aio serves a single loop best."""

import asyncio
import os
import threading
from functools import cache

import grpc

from tailrace_rpc.errors import TailraceError


def shared_loop() -> asyncio.AbstractEventLoop:
    pid, loop = _start_loop()
    # A forked child has neither the loop's thread nor grpc.aio's polling thread, which cannot be restarted.
    if pid != os.getpid():
        raise TailraceError(
            "this process was forked after its parent had used results over gRPC or a DataPlane, "
            'so neither can work here; start it with multiprocessing\'s "spawn" or "forkserver"'
        )
    return loop


@cache
def _start_loop() -> tuple[int, asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tailrace-grpc", daemon=True).start()
    # Keep grpc.aio initialized for the life of the process. Otherwise it shuts down when its last object is
    # collected, and if that happens in a forked child, the child hangs.
    loop.call_soon_threadsafe(grpc.aio.init_grpc_aio)
    return os.getpid(), loop
