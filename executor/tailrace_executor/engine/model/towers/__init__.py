"""The vision towers of models that take images."""
