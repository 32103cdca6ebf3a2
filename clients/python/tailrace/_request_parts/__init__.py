"""What a request is built with: advice on wrong arguments and shapes of input, and logits processors."""
