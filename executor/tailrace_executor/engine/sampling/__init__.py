"""From a step's logits to tokens, and to the logits and logprobs that requests asked for."""
