"""Algebraic simplification, constant folding and common subexpression elimination."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.compiler.passes.lowered import PutRows, Repeat, TakeRows
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Op, Placeholder
from dunnock.graph.rewrite import rebuild
from dunnock.ops import leaves, shapes
from dunnock.ops.elementwise import Elementwise, Pointwise
from dunnock.ops.leaves import Constant, Count, Iota
from dunnock.ops.match import is_mark, scalar_value
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.reductions import Reduce
from dunnock.ops.shapes import Broadcast, Concatenate, Reshape, Slice, Transpose
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold

_LARGEST_FOLDED = 4096

Rule = Callable[[Tensor, list[Tensor]], Tensor | None]


def simplify(graph: Graph) -> Graph:
    """Apply the rules below until none fits, and compute equal nodes once."""
    shared: dict[tuple[Op, tuple[Node, ...]], Node] = {}
    simplest: set[Node] = set()

    def settle(node: Node) -> Node:
        if node in simplest or isinstance(node.op, Placeholder):
            return node
        node = node.with_inputs(map(settle, node.inputs))
        key = node.op, node.inputs
        if key not in shared:
            x, operands = Tensor(node), [Tensor(operand) for operand in node.inputs]
            better = next((new for rule in _RULES if (new := rule(x, operands)) is not None), None)
            shared[key] = node if better is None else settle(better.node)
            simplest.add(shared[key])
        return shared[key]

    return rebuild(graph, lambda node, operands: settle(node.with_inputs(operands)))


def _operand(x: Tensor) -> Tensor:
    return Tensor(x.node.inputs[0])


def _unbroadcast(x: Tensor) -> Tensor:
    return Tensor(shapes.unbroadcast(x.node))


def _drop_identities(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """x + 0, x * 1, and views or reductions that change nothing -> x"""
    if is_mark(x.node) or x.node.op == Elementwise("stop_gradient"):
        return operands[0]
    match x.node.op:
        case Elementwise("add" | "subtract" | "multiply" | "divide" as function):
            neutral = int(function in ("multiply", "divide"))
            if scalar_value(operands[1].node) == neutral:
                return operands[0]
            if function in ("add", "multiply") and scalar_value(operands[0].node) == neutral:
                return operands[1]
        case Reshape() | Broadcast() | Slice() | Reduce() if x.shape == operands[0].shape:
            return operands[0]
        case Concatenate() if len(operands) == 1:
            return operands[0]
    return None


def _fold_constants(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    op = x.node.op
    if isinstance(op, Count | Iota):
        known = isinstance(op.rows, int)
    else:
        known = (
            bool(operands)
            and all(isinstance(shapes.unbroadcast(each).op, Constant) for each in x.node.inputs)
            and all(not t.rows and t.type.row_size <= _LARGEST_FOLDED for t in [x, *operands])
            and not isinstance(op, Broadcast | Repeat)
        )
    if not known:
        return None
    return leaves.constant(evaluate(Graph((), (x.node,)), Batch(0), ())[0], x.dtype)


def _merge_views(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """reshape(reshape(x)) -> reshape(x); any view of one repeated value -> a broadcast of it"""
    op = x.node.op
    if not isinstance(op, View):
        return None
    inner = operands[0].node.op
    if isinstance(op, Reshape | Broadcast) and type(inner) is type(op):
        return op(_operand(operands[0]))
    if isinstance(op, Transpose) and isinstance(inner, Transpose):
        return shapes.transpose(_operand(operands[0]), [inner.axes[axis] for axis in op.axes])
    base = _unbroadcast(operands[0])
    if isinstance(inner, Broadcast) and not base.rows and base.type.row_size == 1:
        return shapes.broadcast_to(base.reshape(()), x.shape)
    return None


def _compute_before_broadcast(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """f(broadcast(a), broadcast(b)) -> broadcast(f(a, b))"""
    if not isinstance(x.node.op, Pointwise):
        return None
    bases = [_unbroadcast(operand) for operand in operands]
    given = [base.shape for base in bases]
    if x.shape in given or (shape := shapes.broadcast_shapes(*given)) == x.shape:
        return None
    smaller = x.node.op(*(shapes.broadcast_to(base, shape) for base in bases))
    return shapes.broadcast_to(smaller, x.shape)


def _slice_of_piece(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """concatenate(a, b)[within b] -> b[...]"""
    op = x.node.op
    if isinstance(op, Slice) and operands[0].node.op == Concatenate(op.axis):
        start = 0
        for piece in operands[0].node.inputs:
            stop = start + piece.shape[op.axis]
            if op.stop <= stop:
                inside = Slice(op.axis, op.start - start, op.stop - start)
                return inside(Tensor(piece)) if start <= op.start else None
            start = stop
    return None


def _pad_before_reshape(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """pad(reshape(x)) -> reshape(pad(x)), so that `x` is written straight into the padded buffer"""
    op = x.node.op
    inner = [each for each in operands if _unbroadcast(each).shape]
    if not isinstance(op, Concatenate) or len(inner) != 1:
        return None
    if not isinstance(inner[0].node.op, Reshape):
        return None
    source, leading = _operand(inner[0]), op.axis + 1
    if source.shape[:leading] != inner[0].shape[:leading]:
        return None
    pieces = (
        source
        if each is inner[0]
        else shapes.broadcast_to(_unbroadcast(each), each.shape[:leading] + source.shape[leading:])
        for each in operands
    )
    return Reshape(x.shape)(op(*pieces))


def _fold_each_matmul(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """fold(a @ b + c @ d) -> fold(a @ b) + fold(c @ d), so that no windows are stored"""
    op = x.node.op
    folds = isinstance(op, Fold) or (isinstance(op, PutRows) and op.window and op.combine == "add")
    if not folds or isinstance(operands[0].node.op, Contract) or not adds_matmuls(operands[0].node):
        return None
    first, second = (Node(op, term, *x.node.inputs[1:]) for term in operands[0].node.inputs)
    return Tensor(first) + Tensor(second)


def _read_windows_in_place(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """transpose(windows along time) @ w -> one contraction, which needn't store the windows"""
    op = x.node.op
    if type(op) is not Contract or not x.is_float:
        return None
    view = operands[0].node
    if not isinstance(view.op, Transpose) or not isinstance(take := view.inputs[0].op, TakeRows):
        return None
    letters = "".join(letter for _, letter in sorted(zip(view.op.axes, op.left, strict=True)))
    plain = Contract(letters, op.right, op.result)
    return plain(_operand(operands[0]), operands[1]) if take.window else None


def adds_matmuls(node: Node) -> bool:
    adds = node.op == Elementwise("add") and all(map(adds_matmuls, node.inputs))
    return adds or isinstance(node.op, Contract)


def column_letter(contract: Contract, left: Node, right: Node) -> str | None:
    """The result's axis along which a matmul kernel would run its vectors, if it has one."""
    extents = contract.extents(left, right)
    letter = next((c for c in reversed(contract.result) if extents[c] != 1), None)
    if letter is None or not isinstance(extents[letter], int) or 0 in extents.values():
        return None
    if letter not in contract.left or letter not in contract.right:
        return letter
    # Channel by channel, as in a depthwise convolution: vectors of both operands are multiplied.
    terms = [
        "".join(c for c in term if extents[c] != 1) for term in (contract.left, contract.right)
    ]
    sums = any(c not in contract.result for c in terms[0])
    one_has_rows = sum(map(bool, own_letters(contract, left, right))) == 1
    return letter if sums and one_has_rows and terms[0][-1] == terms[1][-1] == letter else None


def own_letters(contract: Contract, left: Node, right: Node) -> tuple[set[str], set[str]]:
    """The axes that only the left operand has, and only the right, apart from those of extent 1."""
    letters = {c for c, extent in contract.extents(left, right).items() if extent != 1}
    return letters - set(contract.right), letters - set(contract.left)


def _drop_single_filter(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """Squeeze a depthwise product's filter axis of 1, whose reshape would block epilogue fusion."""
    op = x.node.op
    if type(op) is not Contract or x.shape[-1:] != (1,):
        return None
    last, column = op.result[-1], str(column_letter(op, *x.node.inputs))
    if column not in op.left or column not in op.right:
        return None
    terms = op.left, op.right, op.result
    pairs = zip(operands, terms, strict=False)
    squeezed = (shapes.squeeze(y, term.index(last)) if last in term else y for y, term in pairs)
    return Contract(*(term.replace(last, "") for term in terms))(*squeezed).reshape(x.shape)


def _multiply_and_sum(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """A dot product, which has no columns to tile, or an outer product -> sum(a * b)"""
    op = x.node.op
    if not isinstance(op, Contract):
        return None
    extents = op.extents(*x.node.inputs)
    depth = [extent for letter, extent in extents.items() if letter not in op.result]
    is_outer = type(op) is Contract and x.is_float and set(depth) <= {1}
    return op.term_by_term(*operands) if is_outer or not column_letter(op, *x.node.inputs) else None


_RULES: tuple[Rule, ...] = (
    _drop_identities,
    _merge_views,
    _compute_before_broadcast,
    _fold_constants,
    _slice_of_piece,
    _pad_before_reshape,
    _fold_each_matmul,
    _read_windows_in_place,
    _drop_single_filter,
    _multiply_and_sum,
)
