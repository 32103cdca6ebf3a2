"""Postprocessing: turning tokens into text, and sending results to clients. Nothing here imports torch."""
