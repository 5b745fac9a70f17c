"""Exporting a policy to ONNX and TensorRT, and running it from an export."""
