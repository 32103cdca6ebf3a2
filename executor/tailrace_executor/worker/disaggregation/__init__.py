"""Split prefill and decode: a context worker computes a prompt, and a generation worker pulls its KV blocks."""
