"""What a GPU decides as a graph is lowered and planned."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.compiler.cuda.col2im import gather_folds
from dunnock.compiler.cuda.gpu import Gpu
from dunnock.compiler.fusion import left_operand
from dunnock.compiler.low_precision.integers import sum_of_products
from dunnock.compiler.passes.rules import rewrite_ops
from dunnock.compiler.passes.simplify import column_letter
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Type
from dunnock.ops.products import Contract
from dunnock.ops.quantization import IntegerContract
from dunnock.ops.tensor import Tensor

_LONGEST_EPILOGUE = 512  # The epilogue is a separate loop, so costs the matmul no registers.


@dataclass(frozen=True)
class _Int8Matmul(Contract):
    """An `IntegerContract` that a matmul computes, whose right operand is the weights."""

    name = "int8_matmul"
    narrowed_to = "int8"

    def infer(self, left: Type, right: Type) -> Type:
        return IntegerContract(self.left, self.right, self.result).infer(left, right)


class GpuPolicy(Policy):
    fuses_widely = True

    def __init__(self, gpu: Gpu) -> None:
        self.has_bfloat16 = gpu.has_bfloat16

    def choose_algorithms(self, graph: Graph) -> Graph:
        return gather_folds(graph)

    def lower_integer_products(self, graph: Graph) -> Graph:
        return rewrite_ops(graph, IntegerContract, _integer_product)

    def longest_epilogue(self, matmul: Node) -> int:
        return _LONGEST_EPILOGUE


def _integer_product(node: Node) -> Node | None:
    if not isinstance(op := node.op, IntegerContract):
        return None
    product = Node(matmul := _Int8Matmul(op.left, op.right, op.result), *node.inputs)
    if column_letter(matmul, *node.inputs) and left_operand(product) == 0:
        return product
    return sum_of_products(op, *map(Tensor, node.inputs)).node
