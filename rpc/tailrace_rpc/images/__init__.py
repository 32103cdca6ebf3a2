"""Images as requests carry them, and reading them as pixels."""
