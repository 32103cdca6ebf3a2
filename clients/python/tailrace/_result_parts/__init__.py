"""What a `RequestOutput` is made of: its outputs, tensors and timings, and their plain forms."""
