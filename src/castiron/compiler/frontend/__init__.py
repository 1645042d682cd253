"""ONNX in: reads a model, and walks its nodes through their lowerings."""
