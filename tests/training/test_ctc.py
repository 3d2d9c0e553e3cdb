"""The CTC loss and its decoders."""

import itertools
from collections import Counter

import numpy as np
import pytest
from support import assert_close, assert_derivatives, peer, sequences

import dunnock as dn
from dunnock import decoding, nn


def ours(logits, labels, **options):
    """Each sample's loss, and the gradient of their sum."""

    def losses(logits, labels):
        gradient = dn.grad(lambda z: dn.losses.ctc(z, labels, **options).sum())(logits)
        return dn.losses.ctc(logits, labels, **options), gradient

    return dn.jit(losses)(dn.Ragged(logits), dn.Ragged(labels))


def pytorchs(logits, labels):
    torch = peer("torch")
    given = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in logits]
    log_p = torch.nn.utils.rnn.pad_sequence(given).log_softmax(-1)
    flat = torch.tensor([label for each in labels for label in each], dtype=torch.int64)
    lengths = [list(map(len, each)) for each in (logits, labels)]
    losses = torch.nn.functional.ctc_loss(log_p, flat, *lengths, reduction="none")
    losses.sum().backward()
    return losses.detach(), torch.cat([each.grad for each in given])


@pytest.mark.parametrize("longest", [3, 15, 16, 40])
def test_matches_pytorch(longest, vector_bits, rng):
    labels = [[], [2], [1, 1, 1], [3, 1, 3], [], rng.integers(1, 4, longest).tolist()]
    logits = [3 * each for each in sequences(rng, [4, 1, 5, 3, 1, 2 * longest], 4)]
    assert_close(ours(logits, labels), pytorchs(logits, labels))


def test_ten_thousand_steps_in_float32(rng):
    logits, labels = [rng.standard_normal((10_000, 9), np.float32)], [rng.integers(1, 9, 100)]
    (loss, gradient), expected = ours(logits, labels), pytorchs(logits, labels)
    assert_close(loss, expected[0])
    assert_close(gradient, expected[1], 2e-3)


def test_second_derivatives(rng):
    def loss(logits):
        labels = dn.as_sequences(dn.broadcast_to([1, 2, 2], (dn.lengths(logits).shape[0], 3)))
        return dn.losses.ctc(logits, labels)

    assert_derivatives(loss, dn.Ragged(sequences(rng, [4, 9], 3)), backend="native")


def test_empty_sequences_and_masked_classes():
    assert ours([np.zeros((0, 2)), np.zeros((3, 2))], [[], []])[0] == pytest.approx(
        [0, 3 * np.log(2)]
    )
    masked = np.array([[0, 0, -np.inf]] * 2)
    loss, gradient = ours([masked], [[1]])
    assert loss == pytest.approx(-np.log(0.75))
    assert np.isfinite(gradient.values).all()
    with pytest.raises(ValueError, match="no alignment"):
        ours([masked], [[2]])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[1], [2, 2, 1]], "need 4 steps.*in sample 1"),
        ([[1, 0], [2]], "0 is the blank.*sample 0 at step 1"),
        ([[1], [3]], "3 is not a whole number from 1 to 2, in sample 1"),
    ],
)
def test_bad_labels_name_their_sample(labels, message):
    with pytest.raises(ValueError, match=message):
        ours(np.zeros((2, 3, 3)), labels)


def test_impossible_samples_can_be_skipped_and_counted(rng):
    x, labels = sequences(rng, [5, 2, 4, 0], 2), [[1, 2], [1, 1], [2], [1]]
    model = dn.Model(nn.Sequential(nn.GRU(4), nn.Dense(3)), dn.Input(2, sequence=True), seed=0)
    strict = dn.Trainer(model.copy(), dn.losses.ctc, dn.optim.sgd(0.1))
    lenient = dn.Trainer(model, dn.losses.ctc(skip_impossible=True), dn.optim.sgd(0.1))
    assert lenient.step(x, labels) == pytest.approx(strict.step(x[::2], labels[::2]))
    assert_close(model.get_flat(), strict.model.get_flat())
    assert lenient.skipped == lenient.evaluate(x, labels)["skipped"] == 2
    assert lenient.fit(x, labels, epochs=2, batch_size=1, progress=False)["skipped"] == [2, 2]


def test_training_learns_to_transcribe(rng):
    labels = [rng.integers(1, 4, n) for n in rng.integers(0, 20, 128)]
    x = [np.eye(4)[np.stack([each, each, 0 * each], 1).ravel()] for each in labels]
    model = dn.Model(nn.Sequential(nn.GRU(8), nn.Dense(4)), dn.Input(4, sequence=True), seed=0)
    trainer = dn.Trainer(model, dn.losses.ctc, dn.optim.adam(0.05))
    assert trainer.evaluate(x, labels, metrics="label_error_rate")["label_error_rate"] > 0.3
    trainer.fit(x, labels, epochs=10, batch_size=8, progress=False)
    assert trainer.evaluate(x, labels, metrics="label_error_rate")["label_error_rate"] == 0


def test_best_path():
    logits = [np.eye(3)[[1, 1, 0, 1, 2, 2, 0]], np.zeros((0, 3)), np.eye(3)[[0, 0]]]
    assert decoding.best_path(logits) == [[1, 1, 2], [], []]


def test_a_wide_beam_finds_the_likeliest_labels(rng):
    differences = 0
    for logits in sequences(rng, [0, 1, *[5] * 20], 3):
        totals = Counter()
        for path in itertools.product(range(3), repeat=len(logits)):
            labels = tuple(label for label, _ in itertools.groupby(path) if label)
            totals[labels] += np.exp(logits[range(len(path)), path].sum())
        likeliest = list(totals.most_common(1)[0][0])
        assert decoding.beam_search([logits], width=64) == [likeliest]
        differences += decoding.best_path([logits]) != [likeliest]
    assert differences


def test_label_error_rate():
    assert [
        decoding.edit_distance(*pair) for pair in [("kitten", "sitting"), ("", "ab"), ("ab", "")]
    ] == [3, 2, 2]
    assert decoding.label_error_rate([[1, 2], [3], [5]], [[1, 2, 3], [4], []]) == 3 / 4
