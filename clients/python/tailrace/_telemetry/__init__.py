"""Reading a worker's stats and KV-cache events."""
