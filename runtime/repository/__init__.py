"""Finds models on disk, decides which versions to serve, and lends out their pools."""
