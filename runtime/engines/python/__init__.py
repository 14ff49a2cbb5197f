"""A user's `handler.py` as an engine."""
