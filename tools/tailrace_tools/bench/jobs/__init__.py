"""Benchmarks of whole jobs: distillation, scoring, and serving LoRA adapters."""
