"""Moves tensors between processes and hosts. Importing it loads no torch."""

from tailrace_executor.transfer.plane import DataPlane

__all__ = ["DataPlane"]
