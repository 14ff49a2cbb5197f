"""A user's `handler.py`: plain functions before and after a model, or in place of one."""
