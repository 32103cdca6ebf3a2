"""The ways to run the model for one step. Each is a `Route`."""
