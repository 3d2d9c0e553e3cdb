"""Loaders, accumulation, callbacks, rates, metrics over a data set, and what a run shows."""

import copy
import io
import itertools
import sys

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, peer, sequences

import dunnock as dn
from dunnock import losses, nn
from dunnock.optim import adam, on_plateau, sgd, warm_up

QUIET = {"progress": False}


def trainer(optimizer=None, loss=losses.mse, net=None, backend="numpy", **options):
    model = dn.Model(net or mlp(4, 2), dn.Input(3), seed=0, backend=backend)
    return dn.Trainer(model, loss, optimizer or sgd(0.1), **options)


@pytest.fixture
def data(rng):
    return rng.standard_normal((20, 3), np.float32), rng.standard_normal((20, 2), np.float32)


def cut(arrays, *edges):
    return [tuple(x[a:b] for x in arrays) for a, b in itertools.pairwise(edges)]


@pytest.mark.parametrize("kind", ["list", "function", "torch"])
def test_a_loader_trains_validates_and_evaluates(kind, data):
    loader = batches = cut(data, 0, 12, 20)
    if kind == "function":
        loader = lambda rng: iter(batches)  # noqa: E731
    elif kind == "torch":
        torch = peer("torch")
        samples = torch.utils.data.TensorDataset(*map(torch.tensor, data))
        loader = torch.utils.data.DataLoader(samples, 12)
    ours, plain = trainer(), trainer()
    options = {"epochs": 2, "metrics": "absolute_error", **QUIET}
    expected = plain.fit(*data, batch_size=12, shuffle=False, validation=data, **options)
    history = ours.fit(loader, validation=loader, **options)
    assert_close(np.float32([*history.values()]), np.float32([*expected.values()]))
    assert ours.evaluate(loader) == pytest.approx(plain.evaluate(*data))


class Samples:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return np.ones(3), np.ones(2)


def test_mistakes_with_a_loader_are_named(data):
    batches, learner = cut(data, 0, 12, 20), trainer()
    for options, message in [
        ({"x": iter(batches), "epochs": 2}, "one epoch would use up"),
        ({"x": batches, "validation": iter(batches), "epochs": 2}, "one epoch would use up"),
        ({"x": batches, "batch_size": 4}, "no effect"),
        ({"x": batches, "validation": 0.2}, "a pair or a loader"),
        ({"x": iter(batches), "y": data[1]}, "yields the targets"),
        ({"x": [{"x": data[0]}]}, r"A batch is \(x, y\)"),
        ({"x": Samples()}, "Wrap it in a DataLoader"),
    ]:
        with pytest.raises(ValueError, match=message):
            learner.fit(**options, **QUIET)
    assert not learner.updates
    batches[1][0][3] = np.nan
    with pytest.raises(FloatingPointError, match=r"sample 3.\nIn batch 1 "):
        learner.fit(batches, **QUIET)


def two_masks(output, target):
    errors = (output - target) ** 2
    return {
        "first": losses.Masked(errors[:, 0], target[:, 0] > 0),
        "both": losses.Masked(errors, target < 0.5),
        "size": abs(output),
    }


@pytest.mark.parametrize(
    ("loss", "backend"), [(losses.mse, "native"), (losses.mse, "cuda"), (two_masks, "native")]
)
def test_accumulating_unequal_batches_equals_one_large_batch(loss, backend, data, rng):
    arrays = *data, rng.random(20)
    options = {"clip_norm": 0.5, "penalty": losses.l2(0.1)}
    ours = trainer(sgd(0.1, momentum=0.9), loss, backend=backend, **options)
    whole, seen, expected = trainer(sgd(0.1, momentum=0.9), loss, **options), [], []
    batches = cut(arrays, 0, 1, 1, 9, 13, 20)
    history = ours.fit(batches, epochs=2, accumulate=3, on_step=lambda *x: seen.append(x), **QUIET)
    plain = whole.fit(
        cut(arrays, 0, 9, 20), epochs=2, on_step=lambda *x: expected.append(x), **QUIET
    )
    assert_close(ours.model.get_flat(), whole.model.get_flat())
    assert_close(np.float32(seen), np.float32(expected))
    assert_close(np.float32([*history.values()]), np.float32([*plain.values()]))
    assert (ours.updates, ours.skipped) == (4, whole.skipped)


def test_accumulated_sequences_count_by_their_steps(rng):
    x, y = sequences(rng, [9, 1, 2, 0, 3], 3), sequences(rng, [9, 1, 2, 0, 3], 2)
    model = dn.Model(nn.GRU(2), dn.Input(3, sequence=True), backend="numpy")
    ours, whole = (dn.Trainer(each, losses.mse, sgd(0.1)) for each in (model, model.copy()))
    ours.fit(x, y, batch_size=2, accumulate=5, **QUIET)
    whole.step(x, y)
    assert_close(model.get_flat(), whole.model.get_flat())


def test_every_accumulated_batch_reaches_the_statistics_or_none_does(data):
    x, learner = data[0], trainer(net=nn.BatchNorm(), backend="native")
    batches, expected = cut((x, x), 0, 5, 12, 20), 0
    before = learner.model.get_weights()
    with pytest.raises(FloatingPointError):
        learner.fit([*batches, (x * np.nan, x)], accumulate=4, **QUIET)
    assert_identical(learner.model.get_weights(), before)
    learner.fit(batches, accumulate=4, **QUIET)
    for batch, _ in batches:
        expected = 0.9 * expected + 0.1 * batch.mean(0)
    assert_close(learner.model.get_weights()["running_mean"], expected)


def rate_of(optimizer):
    """An optimizer that moves every weight by its rate."""
    return dn.optim.Optimizer(optimizer, lambda direction, step: dn.ones_like(direction))


def test_the_rate_falls_on_each_plateau_of_its_own_trainer(data):
    shared = rate_of(lambda updates: 2 * warm_up(on_plateau(0.5, patience=2), 1)(updates))
    for _ in range(2):
        learner = trainer(shared, lambda output, target: 0 * output + 1, nn.Dense(2, init=0.0))
        places = [0]

        def note(*_, learner=learner, places=places):
            places.append(learner.model.get_flat()[0])

        learner.fit(*data, epochs=6, validation=data, on_step=note, **QUIET)
        learner.fit(*data, on_step=note, **QUIET)
        learner.reset()
        learner.fit(*data, on_step=note, **QUIET)
        assert (-np.diff(places)).tolist() == [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 1]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_stopped_run_with_a_plateau_and_terms_resumes_bit_for_bit(accumulate, data, tmp_path):
    def run(name, stop=None):
        net = nn.Sequential(nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(2))
        learner = trainer(adam(on_plateau(0.3, patience=1)), two_masks, net, "native")
        options = {"epochs": 8, "batch_size": 4, "validation": 0.2, "accumulate": accumulate}
        options |= {"on_step": lambda updates, loss: updates == stop, "checkpoint": tmp_path / name}
        return learner, learner.fit(*data, **options, **QUIET)

    whole, expected = run("whole")
    stopped, history = run("parts", stop=22 // accumulate)
    assert (stopped.updates, history.epochs) == (22 // accumulate, 5)
    assert "rate=0.3," not in repr(stopped).split("updates")[1]
    resumed, history = run("parts")
    assert history == expected and repr(copy.deepcopy(resumed)) == repr(whole)
    assert_identical(resumed.model.get_weights(), whole.model.get_weights())


def test_an_assigned_rate_takes_effect_at_the_next_step(data):
    optimizer = rate_of(1.0)
    learner = trainer(optimizer, net=nn.Dense(2, init=0.0), backend="native")
    twin, places = copy.deepcopy(learner), [0]
    for rate in (1, 1, 1, 0.5, lambda updates: updates, 0):
        optimizer.rate = rate
        learner.step(*data)
        places.append(learner.model.get_flat()[0])
    assert (-np.diff(places)).tolist() == [1, 1, 1, 0.5, 4, 0] and twin.optimizer.rate == 1
    for wrong in (-1, np.nan, "0.1", [1, 2]):
        with pytest.raises(ValueError, match="rate"):
            optimizer.rate = wrong
    settings = [(optimizer, "lr"), (optimizer, "momentum"), (optimizer, "rules"), (learner, "loss")]
    for owner, name in [*settings, (learner, "clip_norm"), (learner, "rate")]:
        with pytest.raises(AttributeError, match="no effect"):
            setattr(owner, name, 0.5)


def test_one_trainer_has_one_loss(data):
    x, y, coefficient = *data, [1.0]
    learner = trainer(
        sgd(0),
        lambda output, target: coefficient[0] * losses.mse(output, target),
        penalty=lambda weights: coefficient[0] * weights["0.weight"] ** 2,
    )
    first, coefficient[0] = learner.step(x, y), 10.0
    found = (
        learner.evaluate(x, y)["loss"],
        learner.gradient(x, y)[0],
        learner.fit(x, y, **QUIET)["loss"][0],
    )
    assert found == pytest.approx([first] * 3)
    with pytest.raises(ValueError, match="loss has changed"):
        learner.step(x, y.astype(int))


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_the_best_weights_return_however_a_run_ends(error, data):
    learner, seen = trainer(), []

    def on_epoch(epoch, _):
        seen.append(learner.model.get_flat())
        if epoch == 3:
            raise error

    with pytest.raises(error):
        options = {
            "validation": (data[0], learner.model.predict(data[0])),
            "patience": 5,
            "on_epoch": on_epoch,
        }
        learner.fit(*data, epochs=9, **options, **QUIET)
    assert learner.history.best_epoch < 3
    assert_identical(learner.model.get_flat(), seen[learner.history.best_epoch - 1])


def test_a_bad_validation_sample_is_named_by_its_place_in_the_data(data):
    learner = trainer(loss=losses.cross_entropy)
    for row in range(20):
        with pytest.raises(ValueError, match=rf"sample {row}\."):
            learner.fit(data[0], 2 * (np.arange(20) == row), validation=0.5, **QUIET)


@pytest.mark.parametrize("classes", [1, 3])
def test_metrics_over_the_whole_data_and_with_weights(classes, rng):
    scores = peer("sklearn.metrics")
    x, y, w = rng.integers(0, 2, (60, 3)), rng.integers(0, max(classes, 2), 60), rng.random(60)
    loss = losses.sigmoid_cross_entropy if classes == 1 else losses.cross_entropy
    learner = trainer(loss=loss, net=nn.Dense(classes))
    z = learner.model.predict(x).astype(float)
    p = z[:, 0] if classes == 1 else np.exp(z) / np.exp(z).sum(1, keepdims=True)
    chosen = p > 0 if classes == 1 else p.argmax(1)
    metrics = ["auc", "accuracy", "weighted_auc", dn.metrics.Weighted("accuracy")]
    metrics.append(dn.metrics.OnDataSet(lambda outputs, targets: np.median(outputs)))
    found = learner.evaluate(x, y, sample_weight=w, metrics=metrics, batch_size=7)
    for prefix, weights in (("", None), ("weighted_", w)):
        area = scores.roc_auc_score(y, p, sample_weight=weights, multi_class="ovr")
        assert found[prefix + "auc"] == pytest.approx(area)
        right = scores.accuracy_score(y, chosen, sample_weight=weights)
        assert found[prefix + "accuracy"] == pytest.approx(right)
    assert found["<lambda>"] == pytest.approx(np.median(z))


def test_the_auc_of_a_model_that_ends_in_a_softmax(rng):
    x, y = 3 * rng.standard_normal((200, 3)), rng.integers(0, 3, 200)
    model = dn.Model(nn.Sequential(nn.Dense(3), dn.softmax), dn.Input(3), seed=0, backend="numpy")
    found = dn.Trainer(model, losses.cross_entropy, dn.optim.adam()).evaluate(x, y, metrics="auc")
    area = peer("sklearn.metrics").roc_auc_score(y, model.predict(x), multi_class="ovr")
    assert found["auc"] == pytest.approx(area)


def test_a_metric_that_combines_samples_sees_them_all(data, monkeypatch):
    monkeypatch.setattr("dunnock.runtime.function._CHUNK_ELEMENTS", 100)
    learner = trainer()
    found = learner.evaluate(*data, metrics={"worst": lambda o, t: abs(o - t).max()})
    assert found["worst"] == pytest.approx(abs(learner.model.predict(data[0]) - data[1]).max())


def test_a_tuple_of_outputs_takes_a_tuple_of_targets(data):
    (x, y), labels = data, np.arange(20) % 2

    def loss(outputs, targets):
        return losses.mse(outputs[0], targets[0]) + losses.cross_entropy(outputs[1], targets[1])

    ours, keyed = (
        trainer(None, loss, lambda x: (nn.Dense(2)(x), nn.Dense(2)(x)), "native") for _ in range(2)
    )
    for learner, target in ((ours, (y, labels)), (keyed, {0: y, 1: labels})):
        learner.fit(x, target, batch_size=2, validation=0.2, **QUIET)
    assert_identical(ours.model.get_flat(), keyed.model.get_flat())
    assert ours.evaluate([[x[:2], [y[:2], labels[:2]]]]) == ours.evaluate(
        x[:2], (y[:2], labels[:2])
    )


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [io.StringIO, Terminal, Notebook])
def test_a_run_shows_one_bar_or_a_few_lines(stream, data, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # An old tqdm cuts its bar to this width.
    monkeypatch.setattr(sys, "stderr", shown := stream())
    trainer(backend="native").fit(*data, epochs=200, batch_size=10, validation=data)
    text, last = shown.getvalue(), shown.getvalue().splitlines()[-1]
    assert "Epoch 200/200" in last and "validation_loss=" in last
    if stream is io.StringIO:
        assert "\r" not in text and text.count("\n") < 10
    else:
        assert text.count("\n") == 1 and "400/400" in last


def test_trainers_optimizers_and_histories_print_their_settings(data):
    learner = trainer(
        adam(1e-3, weight_decay=0.1).scaled(2), losses.huber(delta=2), penalty=losses.l1(0.5)
    )
    learner.optimizer.rate = on_plateau(0.5)
    assert repr(learner.optimizer) == (
        "adam(on_plateau(rate=0.5, factor=0.5, patience=2), weight_decay=0.1).scaled(2)"
    )
    learner.optimizer.rate = 0.01
    lines = repr(learner.fit(*data, epochs=30, **QUIET)).splitlines()
    assert lines[0].split() == ["epoch", "loss"] and len(lines) <= 14 and "..." in lines
    for part in (
        "huber(delta=2)",
        "adam(0.01,",
        "l1(0.5, '*weight')",
        "updates=30",
        "26 trainable",
    ):
        assert part in repr(learner)


def test_any_class_may_be_the_blank(rng):
    x, labels = sequences(rng, [9, 4, 6], 4), [[1, 1, 3], [2], [3, 1]]
    usual = dn.jit(losses.ctc)(dn.Ragged(x), dn.Ragged(labels))
    for blank, order in ((-1, [1, 2, 3, 0]), (2, [3, 1, 0, 2])):
        moved, place = [each[:, order] for each in x], np.argsort(order)
        targets = [place[each] for each in labels]
        assert_close(dn.jit(losses.ctc(blank=blank))(dn.Ragged(moved), dn.Ragged(targets)), usual)
        for decode in (dn.decoding.best_path, dn.decoding.beam_search):
            assert decode(moved, blank=blank) == [place[each].tolist() for each in decode(x)]
    model = dn.Model(nn.Dense(4, init=np.eye(4)), dn.Input(4, sequence=True), backend="numpy")
    learner = dn.Trainer(model, losses.ctc(blank=2), sgd(0))
    rate = dn.decoding.label_error_rate(dn.decoding.best_path(x), labels)
    assert learner.evaluate(moved, targets, metrics="label_error_rate")["label_error_rate"] == rate
    with pytest.raises(ValueError, match=r"takes for the blank"):
        learner.evaluate(moved, targets, metrics=dn.metrics.label_error_rate())
    with pytest.raises(ValueError, match=r"label 2 is the blank, in sample 1"):
        learner.step(moved, labels)
