"""Products with a loss's curvature, as tensor code. Each gives `(gradient, product)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dunnock.autodiff.modes import forward, gradients, independent, reverse
from dunnock.graph import tree
from dunnock.graph.rewrite import substitute
from dunnock.network.logits import squashing_of
from dunnock.ops.primitive import or_zeros
from dunnock.ops.tensor import Tensor
from dunnock.training.problem import Outcome

Pair = tuple[list[Tensor], list[Tensor]]
Product = Callable[[Outcome, Sequence[Tensor], Sequence[Tensor]], Pair]


def hessian(outcome: Outcome, weights: Sequence[Tensor], direction: Sequence[Tensor]) -> Pair:
    """`H v`, by forward mode over the gradient (Pearlmutter, 1994)."""
    gradient = gradients(outcome.loss, weights)
    return gradient, list(map(or_zeros, forward(gradient, weights, direction), weights))


def gauss_newton(outcome: Outcome, weights: Sequence[Tensor], direction: Sequence[Tensor]) -> Pair:
    """`J' H J v`, where J is the network's Jacobian and H the Hessian of all that follows it.

    The graph is cut at the outputs, and at the weights that a penalty reads, which thereby keeps
    its whole Hessian. It is cut at the outputs' logits too, which a cross-entropy reads instead.
    """
    outputs = [y for y in tree.leaves(outcome.network.normalised) if y.is_float]
    outputs += [Tensor(found.logits) for y in outputs if (found := squashing_of(y.node))]
    copies = {x.node: independent(x).node for x in [*outputs, *weights]}
    before, after = list(map(Tensor, copies)), list(map(Tensor, copies.values()))
    cotangents = gradients(Tensor(*substitute([outcome.loss.node], copies)), after)
    moved = forward(cotangents, after, forward(before, weights, direction))
    gradient, product = (
        list(map(or_zeros, reverse(before, weights, each), weights)) for each in (cotangents, moved)
    )
    return gradient, product
