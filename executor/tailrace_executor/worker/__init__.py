"""The worker process. The gRPC services run on a side thread, and the engine loop (`loop.py`) on the main one."""
