"""Finds models in folders, buckets and the hub, and says what each version is."""
