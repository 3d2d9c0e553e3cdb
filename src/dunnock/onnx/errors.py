"""ONNX Runtime's exceptions. Each is also what the rest of dunnock would raise in its place."""

from __future__ import annotations

from dunnock.formats.errors import FileFormatError
from dunnock.graph.types import ShapeError


class Fail(ValueError):
    """A run that failed, though its arguments fit the file."""


class InvalidArgument(ShapeError):
    """A feed, a name or an option that doesn't fit."""


class NoSuchFile(FileNotFoundError):
    """There is no file at the path."""


class InvalidProtobuf(FileFormatError):
    """The data isn't an ONNX file."""


class InvalidGraph(FileFormatError):
    """The file's graph is malformed, or has what we don't support."""


class NotImplemented(NotImplementedError):
    """A part of ONNX Runtime's interface that would change the results, and that we lack."""


# Nothing here raises the rest, but programs name them in their handlers.
class EngineError(Fail): ...


class EPFail(Fail): ...


class ModelLoaded(Fail): ...


class NoModel(Fail): ...


class RuntimeException(Fail): ...
