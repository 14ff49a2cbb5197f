"""Loads, lends out, replaces and frees the versions of every served model."""
