"""The way out: a step's output is sorted by client, and handed to a postprocessor that sends it."""
