"""The gRPC services. They run on the gRPC thread, and reach the engine loop through `LoopCalls`."""
