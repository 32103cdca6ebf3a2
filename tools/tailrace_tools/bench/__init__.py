"""Benchmarks. Each reports ratios between things measured in one run."""
