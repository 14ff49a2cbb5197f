"""Tuning and training. Serving imports neither."""
