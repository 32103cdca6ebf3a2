"""The worker process: gRPC services on a side thread, the engine loop on the main one."""
