"""Which tokens run in the next step, and which KV blocks hold them. Nothing here imports torch."""
