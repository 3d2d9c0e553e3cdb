"""The fused ops of the domain com.microsoft, which ONNX Runtime's optimiser leaves in files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dunnock.formats.importing.calls import Converter, Entry, OpCall
from dunnock.formats.importing.values import Value
from dunnock.formats.operators import convolution, products
from dunnock.formats.operators.arithmetic import UNARY
from dunnock.graph.types import require


def _activated(call: OpCall, y: Value, parameters: Sequence[float]) -> Any:
    """`parameters` are the activation's attributes, in ONNX's order."""
    name = call.get("activation", "Identity")
    others = {"Clip": ("min", "max"), "Identity": ()}
    require(name in UNARY or name in others, f"The activation {name} is not supported.")
    names = UNARY[name][1] if name in UNARY else others[name]
    attributes: dict[str, Any] = dict(zip(names, parameters, strict=False))
    return call.context.apply(name, y, **attributes)


def _convolution(call: OpCall) -> Any:
    y: Any = convolution.CONVERTERS["Conv"](call)
    y = call.context.apply("Add", y, call.value(3)) if call.has(3) else y
    return _activated(call, y, call.get("activation_params", []))


def _gemm(call: OpCall) -> Any:
    given = [call.get(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")]
    y: Any = products.CONVERTERS["Gemm"](call)
    return _activated(call, y, [number for number in given if number is not None])


def _matmul(call: OpCall) -> Any:
    def operand(index: int, side: str) -> Entry:
        x = call.value(index)
        order = list(range(x.ndim))
        if call.get(f"transBatch{side}", 0):
            order = [*order[1:-1], 0, order[-1]]
        if call.get(f"trans{side}", 0):
            order[-2:] = reversed(order[-2:])
        return x.transposed(order)

    y, alpha = call.context.apply("MatMul", operand(0, "A"), operand(1, "B")), call.get("alpha", 1)
    return y if alpha == 1 else call.context.apply("Mul", y, Value.constant(alpha, y.dtype))


def _biased_gelu(call: OpCall) -> Any:
    form = "tanh" if call.node.op_type == "FastGelu" else "none"
    x = call.context.apply("Add", *call.values) if call.has(1) else call.x
    return call.context.apply("Gelu", x, approximate=form)


def _skip_layer_norm(call: OpCall) -> list[Any]:
    """The result, the mean, the reciprocal of the standard deviation, and the sum."""
    terms = [call.value(index) for index in (0, 1, 4) if call.has(index)]
    total, epsilon = call.context.apply("Sum", *terms), call.get("epsilon", 1e-12)
    operands = total, call.entry(2), call.entry(3)
    return [*call.context.apply("LayerNormalization", *operands, epsilon=epsilon, outputs=3), total]


CONVERTERS: dict[str, Converter] = {
    "BiasGelu": _biased_gelu,
    "FastGelu": _biased_gelu,
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "QuickGelu": lambda call: call.context.apply("Swish", call.x, alpha=call.get("alpha", 1.702)),
    "SkipLayerNormalization": _skip_layer_norm,
}
