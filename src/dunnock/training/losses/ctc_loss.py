"""Connectionist temporal classification (Graves et al., 2006), as tensor code."""

from __future__ import annotations

import numbers

from dunnock.graph.types import require
from dunnock.network.logits import logits_of
from dunnock.ops import control, indexing, leaves, scan, sequences, shapes
from dunnock.ops.activations import log_softmax, softplus
from dunnock.ops.arithmetic import clip, maximum, stop_gradient, where
from dunnock.ops.tensor import Tensor
from dunnock.training.losses.masking import masked_finite
from dunnock.training.losses.scores import configurable

# The logarithm of zero. It is finite, so that no derivative computes infinity minus infinity.
_NEVER = -1e30


def blank_class(blank: int, classes: int) -> int:
    """The blank's class, which a negative number counts from the last."""
    if not isinstance(blank, numbers.Integral) or not -classes <= blank < classes:
        raise ValueError(f"The blank is one of the {classes} classes, not {blank!r}.")
    return int(blank) % classes


@configurable
def ctc(output: Tensor, target: Tensor, *, blank: int = 0, skip_impossible: bool = False) -> Tensor:
    """The negative log-probability of each sequence of labels, given logits for every step.

    The class `blank` is no label; -1 is the last. The loss is not divided by any length. A sample
    with too few steps for its labels raises or, with `skip_impossible`, is left out and counted.
    """
    sequences.layout_of(output, "ctc")
    sequences.layout_of(target, "ctc's target")
    require(output.ndim == 2 and target.ndim == 1, f"ctc can't take {output} and {target}.")
    blank = blank_class(blank, output.shape[-1])
    what = f"label ({blank} is the blank)"
    ids = indexing.as_ids(target, output.shape[-1], what, lowest=int(blank == 0))
    if blank:
        ids = control.check(ids, ids != blank, "The label {} is the blank")
    labels, count = sequences.padded(ids), sequences.lengths(target)
    real = leaves.iota(labels.shape[1]) < count[:, None]
    repeated = real & (labels == _shifted(labels, blank))

    log_p = clip(log_softmax(logits_of(output)[0]), _NEVER)
    emitted = indexing.Take(1)(log_p, sequences.spread(labels, output))
    blanks = where(leaves.iota(labels.shape[1]) == 0, leaves.asarray(0, output.dtype), _NEVER)
    loss = -_log_probability(
        (blanks, leaves.full_like(blanks, _NEVER)),
        log_p[:, blank : blank + 1],
        emitted + sequences.spread(where(real, 0, leaves.asarray(_NEVER, output.dtype)), output),
        sequences.spread(repeated, output),
        count,
    )

    # Two equal labels in a row need a blank between them.
    needed = count + repeated.sum(-1)
    possible = needed <= sequences.lengths(output)
    if skip_impossible:
        return masked_finite(loss, possible & ~(loss > -_NEVER / 2))
    message = "CTC has no alignment: the labels need {} steps, which is more than the sequence has"
    loss = loss + 0 * control.check(needed, possible, message)
    message = "CTC has no alignment: every path has a class whose logit is -inf"
    return control.check(loss, ~(loss > -_NEVER / 2), message)


def _log_probability(
    start: tuple[Tensor, Tensor], blank: Tensor, emitted: Tensor, repeated: Tensor, count: Tensor
) -> Tensor:
    """The forward algorithm. Place i of the lattice has label i and the blank before it."""

    def step(state: tuple[Tensor, Tensor], _: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        in_blank, in_label = state
        entering = _log_sum(in_blank, _shifted(in_label, _NEVER))
        in_label = _log_sum(in_label, where(repeated, in_blank, entering)) + emitted
        in_blank = entering + blank
        # Subtracting each step's maximum keeps float32 accurate on long sequences.
        peak = stop_gradient(maximum(in_blank, in_label).max(-1, keepdims=True))
        return (clip(in_blank - peak, _NEVER), clip(in_label - peak, _NEVER)), peak

    (in_blank, in_label), peaks = scan.scan(step, start, emitted)
    ended = _log_sum(in_blank, _shifted(in_label, _NEVER))
    return indexing.Take(1)(ended, count) + sequences.sum_steps(peaks)[:, 0]


def _shifted(x: Tensor, first: float) -> Tensor:
    return shapes.pad_axis(x[:, :-1], 1, 1, 0, first)


def _log_sum(a: Tensor, b: Tensor) -> Tensor:
    return where(a > b, a, b) + softplus(where(a > b, b - a, a - b))
