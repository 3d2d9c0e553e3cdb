"""What the ONNX and PyTorch importers share: values with their axes in any order, and weights."""
