"""A blueprint as an ONNX graph, with a file of emitters for each family of ops."""
