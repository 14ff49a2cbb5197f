"""Finds the best way to run one model on this machine."""
