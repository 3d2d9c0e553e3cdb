"""What a trace assumed of the batch size and the lengths, as checks in the model's graph."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.formats.rows import broadcast_rows
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import Array, Samples, Steps, require
from dunnock.network.blueprint import Blueprint
from dunnock.ops import arithmetic, control, elementary, leaves, sequences
from dunnock.ops.tensor import Tensor
from dunnock.system.extras import optional

_ranges = optional("torch.utils._sympy.value_ranges", extra="torch")
sympy = optional("sympy", extra="torch")  # PyTorch requires it.

BATCH = "the batch size"
_FOLDS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("CleanDiv", "FloorDiv"), operator.floordiv),
    **dict.fromkeys(("FloatPow", "Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), lambda a, b: a.astype("float64") / b),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Add": operator.add,
    "And": operator.and_,
    "Equality": arithmetic.equal,
    "GreaterThan": operator.ge,
    "LessThan": operator.le,
    "Max": arithmetic.maximum,
    "Min": arithmetic.minimum,
    "Mul": operator.mul,
    "Or": operator.or_,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    "Unequality": arithmetic.not_equal,
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "CeilToInt": arithmetic.ceil,
    "FloorToInt": arithmetic.floor,
    "Not": arithmetic.logical_not,
    "ToFloat": lambda x: x.astype("float64"),
    "TruncToInt": elementary.trunc,
}
# The sizes at which a formula is tested, where interval arithmetic can't decide it.
_TRIED = np.concatenate([np.arange(2, 2**12), 3 ** np.arange(8, 19)])


def _computed(formula: Any, sizes: Mapping[str, Tensor]) -> Tensor:
    if formula.is_Symbol:
        return sizes[formula.name].astype("int64")
    if formula.is_Integer:
        return leaves.constant(int(formula), "int64")
    if formula.is_Number:
        return leaves.constant(float(formula), "float64")
    kind, operands = type(formula).__name__, [_computed(x, sizes) for x in formula.args]
    require(kind in _UNARY or kind in _FOLDS, f"It depends on {formula}, which can't be checked.")
    return _UNARY[kind](*operands) if kind in _UNARY else functools.reduce(_FOLDS[kind], operands)


@dataclasses.dataclass(frozen=True)
class Condition:
    formula: Any  # In SymPy. Its symbols are named `BATCH`, or for the length of an input.
    training: bool  # The mode whose trace assumed it.

    @property
    def sizes(self) -> list[str]:
        return sorted(symbol.name for symbol in self.formula.free_symbols)

    def holds(self, sizes: Mapping[str, int | Array]) -> bool:
        y = _computed(
            self.formula, {name: leaves.constant(n, "int64") for name, n in sizes.items()}
        )
        return bool(evaluate(Graph((), (y.node,)), Batch(0), ())[0].all())

    @property
    def holds_above_one(self) -> bool:
        if isinstance(self.formula, sympy.Eq):  # Intervals can't show an identity.
            return self.holds({name: np.roll(_TRIED, 7 * n) for n, name in enumerate(self.sizes)})
        ranges = dict.fromkeys(self.formula.free_symbols, _ranges.ValueRanges(2, _ranges.int_oo))
        return bool(_ranges.bound_sympy(self.formula, ranges).lower == sympy.true)

    @property
    def is_upper_limit(self) -> bool:
        if not self.formula.is_Relational:
            return False
        test = self.formula.canonical
        return bool(test.rel_op in ("<", "<=") and test.lhs.is_Symbol and test.rhs.is_Number)


def conditions_of(
    tests: Iterable[Any], guards: Iterable[Any], names: Mapping[Any, str], training: bool
) -> list[Condition]:
    """The `tests` that branches and slices made, and PyTorch's equality guards, which fix a size.

    Its other guards choose among its kernels, or are limits that our own ops check.
    """
    symbols = {old: sympy.Symbol(name, integer=True, positive=True) for old, name in names.items()}
    formulas = [*tests, *(guard for guard in guards if isinstance(guard, sympy.Eq))]
    renamed = (x.xreplace(symbols) for x in formulas if x.free_symbols <= symbols.keys())
    return [Condition(x, training) for x in dict.fromkeys(renamed) if x.free_symbols]


def with_checks(
    blueprint: Blueprint,
    conditions: Sequence[Condition],
    lengths: Sequence[str | None],
    exempt: Collection[str],
) -> Blueprint:
    """The blueprint, made to raise for sizes that would take another branch of the module's code.

    `lengths` names each input's length. The `exempt` sizes may be 1, whatever the code tests.
    """
    inputs = [*map(Tensor, blueprint.input_nodes)]
    sizes = {name: sequences.lengths(x) for name, x in zip(lengths, inputs, strict=True) if name}
    sizes[BATCH] = leaves.Count(Samples())()
    for formula in dict.fromkeys(each.formula for each in conditions):
        modes = [each.training for each in conditions if each.formula == formula]
        condition = Condition(formula, modes[0])
        excused = [name for name in condition.sizes if name in exempt]
        holds_at_one = all(
            condition.holds(dict.fromkeys(condition.sizes, _TRIED) | {name: 1})
            for name in condition.sizes
            if name not in exempt
        )
        if condition.holds_above_one and holds_at_one:
            continue
        message = (
            f"The module was traced on the condition {formula}, and its code does something else "
            "for this input. Import it again with an example of this size"
        )
        for number, x in enumerate(inputs):
            if condition.is_upper_limit and condition.sizes != [BATCH]:
                if condition.sizes != [lengths[number]]:
                    continue
                # A test of each step's position needs no length, so the model still streams.
                valid = _computed(formula, {condition.sizes[0]: sequences.times(x) + 1})
            else:
                valid = _computed(formula, sizes)
                valid = functools.reduce(operator.or_, (sizes[n] == 1 for n in excused), valid)
                valid = broadcast_rows(
                    broadcast_rows(valid), x.rows if isinstance(x.rows, Steps) else None
                )
            if len(modes) == 1:
                valid = control.by_mode(*((valid, True) if modes[0] else (True, valid)))
            inputs[number] = control.check(x, sequences.per_row(valid, x), message)
    checked = {old: new.node for old, new in zip(blueprint.input_nodes, inputs, strict=True)}
    if all(old is new for old, new in checked.items()):
        return blueprint
    graph = blueprint.graph
    return dataclasses.replace(blueprint, graph=graph.with_roots(substitute(graph.roots, checked)))
