"""ONNX Runtime's interface, so that a program written for it changes one import.

It needs the `onnx` extra.
"""

from dunnock.formats.onnx.session import (
    InferenceSession,
    ModelMetadata,
    NodeArg,
    SessionOptions,
    get_available_providers,
)
from dunnock.system.pickling import publish

__all__ = ["InferenceSession", "SessionOptions", "get_available_providers"]

publish("dunnock.onnx", globals(), NodeArg, ModelMetadata)
