"""What a training loop does to a worker: weight updates, pauses and sleep."""
