"""Tensors and their operations, a file per family.

A primitive keeps its shape rule, NumPy reference and derivative together. Everything else is
composed from primitives.
"""

# The families and `Tensor` refer to each other; loading the tensor first orders them.
from dunnock.ops import tensor as tensor
