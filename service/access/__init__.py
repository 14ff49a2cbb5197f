"""API keys, and the budget for the bytes that requests hold."""
