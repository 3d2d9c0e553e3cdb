"""ONNX files, in and out."""

from dunnock.formats.onnx.exports.model import write
from dunnock.formats.onnx.imports.model import read

__all__ = ["read", "write"]
