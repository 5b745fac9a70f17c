"""Exporting a policy to ONNX and TensorRT, and running a policy from its export."""
