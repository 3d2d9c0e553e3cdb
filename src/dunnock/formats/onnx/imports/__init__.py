"""An ONNX graph as tensor code, with a file of converters for each family of ops."""
