"""One event loop for a process's gRPC calls and servers, since grpc.aio serves a single loop best."""

import asyncio
import os
import threading
from functools import cache

import grpc


def shared_loop() -> asyncio.AbstractEventLoop:
    return _start_loop(os.getpid())  # A forked child has its parent's loop, without the thread.


@cache
def _start_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tailrace-grpc", daemon=True).start()
    # Keeps grpc.aio up for good. It would shut down with its last object, and hang a forked child that collected that.
    loop.call_soon_threadsafe(grpc.aio.init_grpc_aio)
    return loop
