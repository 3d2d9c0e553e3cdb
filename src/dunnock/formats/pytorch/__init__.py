"""PyTorch's modules, in and out. Only this folder imports PyTorch."""
