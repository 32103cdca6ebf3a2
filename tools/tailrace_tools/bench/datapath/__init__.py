"""Benchmarks of moving tokens, logits and tensors between processes."""
