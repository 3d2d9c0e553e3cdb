"""What a scan's state and captured values mean, whatever the batch's size."""

import numpy as np
import pytest
from support import assert_close, sequences

import dunnock as dn


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("shape", [(3, 3), (1, 3)])
def test_a_shared_state_is_whole_in_every_sequence(batch, shape, rng):
    def run(start, xs):
        return dn.scan(lambda state, x: (state / 2 + x[:, None], x), start, xs, shared=True)[0]

    start, xs = rng.standard_normal(shape), rng.standard_normal((batch, 1, 3))
    assert_close(dn.jit(run, backend="numpy")(start, xs), start / 2 + xs)


def test_a_matrix_is_never_shared_unasked():
    def run(xs):
        return dn.scan(lambda state, x: (state / 2, x), dn.eye(3), xs)[0]

    assert_close(dn.jit(run, backend="numpy")(np.zeros((3, 1, 3))), np.eye(3) / 2)
    with pytest.raises(dn.ShapeError, match="shared=True"):
        dn.jit(run)(np.zeros((2, 1, 3)))
    with pytest.raises(dn.ShapeError, match="shared=True"):
        dn.Model(run, dn.Input(3, sequence=True))


def recurrence(library, decay, mixing):
    def step(h, x):
        mixed = (mixing @ h[..., None])[..., 0] + library.einsum("...ij,...i->...j", mixing, h)
        return decay * library.tanh(mixed) + library.concatenate([x, decay], -1)[..., :2], h

    return step


def test_a_step_reads_its_own_sequences_row_of_what_it_captures(rng):
    decay, mixing, xs = *(rng.standard_normal(s) for s in ((3, 2), (3, 2, 2))), (2, 0, 3)
    xs = sequences(rng, xs, 1)

    def run(decay, mixing, xs):
        return dn.scan(recurrence(dn, decay, mixing), dn.ones(2), xs)[0]

    expected = np.ones((3, 2))
    for n, sequence in enumerate(xs):
        for x in sequence:
            expected[n] = recurrence(np, decay[n], mixing[n])(expected[n], x)[0]
    assert_close(dn.jit(run)(decay, mixing, dn.Ragged(xs)), expected)
    inputs = {"decay": dn.Input(2), "mixing": dn.Input((2, 2)), "xs": dn.Input(1, sequence=True)}
    model = dn.Model(run, inputs, dtype="float64", backend="numpy")
    assert_close(model.predict({"decay": decay, "mixing": mixing, "xs": xs}), expected)


def test_outside_a_step_a_samples_row_must_be_spread():
    with pytest.raises(dn.ShapeError, match=r"dn\.spread"):
        dn.Model(lambda x: x + dn.last_step(x), dn.Input(3, sequence=True))


def test_the_gradient_of_several_results_asks_for_one_scalar():
    with pytest.raises((TypeError, ValueError), match="has_aux"):
        dn.value_and_grad(lambda w: (w.sum(), w))(np.ones((4, 4)))
