"""What the worker records for others to read: stats, KV-cache events and the timeline."""
