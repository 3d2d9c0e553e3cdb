"""Where ONNX Runtime has its exceptions, options and enums."""

from dunnock.onnx.descriptions import *  # noqa: F403
from dunnock.onnx.errors import *  # noqa: F403
from dunnock.onnx.options import *  # noqa: F403
from dunnock.onnx.providers import *  # noqa: F403
