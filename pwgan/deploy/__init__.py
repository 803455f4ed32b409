"""ONNX exports, and running them without torch."""
