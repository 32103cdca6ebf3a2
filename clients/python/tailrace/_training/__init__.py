"""The calls of a training loop: weight updates, pauses and sleep."""
