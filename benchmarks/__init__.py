import pwgan  # noqa: F401  (switches ONNX Runtime's telemetry off before a benchmark imports it)
