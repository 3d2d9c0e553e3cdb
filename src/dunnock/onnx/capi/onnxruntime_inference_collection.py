"""Where ONNX Runtime has its sessions."""

from dunnock.onnx.binding import IOBinding, OrtValue
from dunnock.onnx.session import InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
