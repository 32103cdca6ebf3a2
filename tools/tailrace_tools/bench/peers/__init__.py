"""Tailrace against other engines, and against what the hardware allows."""
