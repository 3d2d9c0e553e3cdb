"""KANN's `.kan` files (Attractive Chaos, r557): a graph of numbered operations, and its values."""

from dunnock.formats.kann.exporter import write
from dunnock.formats.kann.importer import read

__all__ = ["read", "write"]
