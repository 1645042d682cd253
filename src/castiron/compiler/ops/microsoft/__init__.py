"""ONNX Runtime's own operators, which mean what its kernels do."""
