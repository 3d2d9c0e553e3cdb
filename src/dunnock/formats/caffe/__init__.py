"""Caffe models: a net in protobuf's text format, weights in HDF5, and a scale file."""

from dunnock.formats.caffe.model import read, write

__all__ = ["read", "write"]
