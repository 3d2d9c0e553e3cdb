"""The modules inside ONNX Runtime that programs import from, under the same names."""

from dunnock.onnx.capi import _pybind_state as _pybind_state
from dunnock.onnx.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from dunnock.onnx.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
