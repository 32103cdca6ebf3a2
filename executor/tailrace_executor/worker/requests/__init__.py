"""The way in: a request is validated, planned, and admitted to the engine."""
