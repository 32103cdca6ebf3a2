"""The code of the worker process. Only `engine`, for writing an engine, and `transfer.DataPlane` are public."""
