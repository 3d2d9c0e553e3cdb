"""ONNX's operators as tensor code, a file for each family. PyTorch's are written in these."""
