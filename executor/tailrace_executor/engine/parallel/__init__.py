"""Tensor parallelism: starting the ranks, splitting the model over them, and their messages."""
