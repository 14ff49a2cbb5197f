"""OpenVINO's own models, and ONNX ones, on its CPU plugin."""
