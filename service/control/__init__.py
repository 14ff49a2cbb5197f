"""The HTTP routes that don't run a model."""
