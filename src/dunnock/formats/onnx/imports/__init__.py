"""An ONNX file as a model: parsed, and then traced with the converters in `operators/`."""
