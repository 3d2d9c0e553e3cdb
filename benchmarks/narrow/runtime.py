"""ONNX Runtime's own quantiser, as its documentation recommends it."""

from pathlib import Path
from types import SimpleNamespace

import onnx
from onnxruntime import quantization


def quantized_by_runtime(path, batches):
    """The path of a static int8 file: uint8 activations, which suit x86, and weights by channel."""
    prepared, result = (Path(path).with_suffix(f".{step}.onnx") for step in ("prepared", "int8"))
    quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    name = onnx.load(prepared, load_external_data=False).graph.input[0].name
    feeds = ({name: batch} for batch in batches)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        prepared, result, reader, per_channel=True, activation_type=unsigned
    )
    return result
