"""What computes on a node: torch, which may hand work to ONNX Runtime, or ONNX Runtime alone."""
