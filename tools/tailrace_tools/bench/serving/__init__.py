"""Benchmarks of a worker under load: throughput, latency, routing, and the cost of watchers."""
