"""ONNX Runtime, the default engine."""
