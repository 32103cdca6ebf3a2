"""The `tailrace` command and its benchmarks."""
