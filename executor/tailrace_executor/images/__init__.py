"""The model's own image processor. The worker owns it, so an engine sees only arrays and token ids."""
