"""Folders as transformers and sentence-transformers write them, and exporting their weights to ONNX."""
