"""The pools of ONNX, TFLite and Paddle files: checked against a target, and rewritten to fit it."""

from poolsmith.models.functions import check, legalize

__all__ = ["check", "legalize"]
