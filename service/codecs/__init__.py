"""Bytes to tensors and back: one module for each dialect, over shared readers and writers."""
