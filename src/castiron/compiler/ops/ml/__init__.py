"""The domain ai.onnx.ml, and the operators of com.microsoft that its converters write."""
