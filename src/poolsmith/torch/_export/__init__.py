"""Pools as standard ONNX, through either of PyTorch's exporters."""
