import pickle

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, sequences

import dunnock as dn
from dunnock import nn
from dunnock.training.hessian_free.conjugate_gradients import minimise_quadratic
from dunnock.training.hessian_free.newton_step import newton_step


@pytest.fixture
def data(rng):
    x = rng.uniform(-2, 2, (200, 2))
    return x, np.sin(x[:, :1] * x[:, 1:])


def trainer(width=12, **options):
    model = dn.Model(mlp(width, 1), dn.Input(2), seed=0)
    return dn.HessianFree(model, dn.losses.mse, **{"cg_iterations": 20} | options)


def test_conjugate_gradients_solve_and_record(rng):
    root, gradient, start = rng.standard_normal((8, 8)), *rng.standard_normal((2, 8))
    matrix = root @ root.T + np.eye(8)
    iterates = minimise_quadratic(matrix.__matmul__, gradient, start, 100)
    assert [each.number for each in iterates[:6]] == [1, 2, 3, 4, 6, 8]
    assert_close(iterates[-1].point, -np.linalg.solve(matrix, gradient), 1e-9)
    for each in iterates:
        assert each.value == pytest.approx(each.point @ (gradient + matrix @ each.point / 2))


def test_conjugate_gradients_stop_when_they_gain_little(rng):
    diagonal, gradient = np.geomspace(1e-3, 1, 2000), rng.standard_normal(2000)
    last = minimise_quadratic(diagonal.__mul__, gradient, 0 * gradient, 1000)[-1]
    assert last.number < 100
    assert last.value == pytest.approx(-(gradient**2 / diagonal).sum() / 2, rel=0.01)


@pytest.mark.parametrize(("true", "factor"), [(1, 1 / 1.5), (2, 1), (3, 1.5), (100, 1.5)])
def test_damping_follows_how_well_the_fall_was_foretold(true, factor):
    def loss(move):
        return float(move[0] + true * move[0] ** 2 / 2)

    step = newton_step(0, np.ones(1), lambda v: v, loss, 0.5, np.zeros(1), 10)
    assert step.damping == pytest.approx(0.5 * factor)
    assert loss(step.move) < 0


def test_an_earlier_iterate_is_taken_when_it_is_better():
    def loss(move):
        return float(move.sum() + move @ move / 2)

    believed = np.array([1, 1, 0.01])
    step = newton_step(0, np.ones(3), believed.__mul__, loss, 1e-9, np.zeros(3), 10)
    assert_close(step.move, np.full(3, -3 / believed.sum()), 1e-6)
    assert_close(step.solution, -1 / believed, 1e-6)


def test_the_last_solution_is_the_next_start():
    asked, ones = [], np.ones(2)
    newton_step(0, ones, lambda v: asked.append(v) or v, np.sum, 1, -ones, 5)
    assert_close(asked[0], -0.95 * ones)


@pytest.mark.parametrize(("curvature", "after"), [(1, np.nan), (1, 1.0), (-5, -1.0)])
def test_no_move_is_made_unless_one_helps(curvature, after):
    step = newton_step(0, np.ones(2), lambda v: curvature * v, lambda _: after, 1, np.zeros(2), 5)
    assert not step.move.any()
    assert step.damping == 1.5


def test_one_step_solves_ridge_regression(data):
    x, y = data
    model = dn.Model(nn.Dense(1, bias=False), dn.Input(2), seed=0, dtype="float64")
    before = np.mean((model.predict(x) - y) ** 2) + 0.1 * (model.get_flat() ** 2).sum()
    solver = dn.HessianFree(model, dn.losses.mse, damping=1e-12, penalty=dn.losses.l2(0.1))
    assert solver.step(x, y) == pytest.approx(before)
    expected = np.linalg.solve(x.T @ x / 200 + 0.1 * np.eye(2), x.T @ y / 200)
    assert_close(model.get_flat(), expected[:, 0], 1e-8)


def test_the_loss_falls_at_every_step(data, capsys):
    history = trainer(curvature_samples=120).fit(*data, epochs=60)
    assert (np.diff(history["loss"]) <= 0).all()
    assert history["loss"][-1] < history["loss"][0] / 50
    assert min(history["damping"]) < history["damping"][0] == 1
    assert max(history["cg_iterations"]) == 20
    assert "Epoch 60/60" in capsys.readouterr().err


def test_a_recurrent_net_learns_ctc_from_a_function(rng, capsys):
    x, y = sequences(rng, [7, 5, 9, 6], 3), [[1, 2], [2], [1, 1], [2, 1]]
    model = dn.Model(nn.Sequential(nn.RNN(8), nn.Dense(3)), dn.Input(3, sequence=True), seed=0)
    history = dn.HessianFree(model, dn.losses.ctc).fit(
        lambda rng: [(x, y)] * 5, epochs=4, metrics=["label_error_rate"], progress=False
    )
    assert history["label_error_rate"][0] > history["label_error_rate"][-1] == 0
    assert capsys.readouterr() == ("", "")


def test_patience_restores_the_best_weights(data, rng):
    x, y = data
    held_out, solver = (x[20:], y[20:]), trainer()
    history = solver.fit(
        x[:20], y[:20] + rng.standard_normal((20, 1)), epochs=None, validation=held_out, patience=3
    )
    assert history.epochs == history.best_epoch + 3
    assert solver.evaluate(*held_out)["loss"] == min(history["validation_loss"])


def test_an_interrupted_run_resumes_bit_for_bit(data, tmp_path, monkeypatch):
    options = {"epochs": 3, "batch_size": 70, "validation": 0.1, "progress": False}
    whole, broken, resumed = (trainer(curvature_samples=40) for _ in range(3))
    expected = whole.fit(*data, **options)
    propose = broken._propose

    def interrupting(batch):
        assert len(batch[0]) == 60
        if broken.updates == 4:
            raise KeyboardInterrupt
        return propose(batch)

    monkeypatch.setattr(broken, "_propose", interrupting)
    options["checkpoint"] = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        broken.fit(*data, **options)
    with pytest.raises(ValueError, match="middle of an epoch"):
        resumed.fit(*data, **options | {"batch_size": 20})
    assert resumed.fit(*data, **options) == expected
    assert_identical(resumed.model.get_flat(), whole.model.get_flat())

    copied = pickle.loads(pickle.dumps(resumed))
    assert [copied.step(*data) for _ in range(2)] == [whole.step(*data) for _ in range(2)]


def test_a_run_with_a_negative_metric_resumes_within_an_epoch(data, tmp_path):
    options = {"batch_size": 100, "progress": False, "checkpoint": tmp_path / "run"}
    options["metrics"] = {"gain": lambda output, target: -dn.losses.mse(output, target)}

    def fit(**more):
        model = dn.Model(nn.Dense(1), dn.Input(2), seed=0, backend="numpy")
        return dn.HessianFree(model, dn.losses.mse).fit(*data, **options | more)

    assert not fit(on_step=lambda updates, loss: True).epochs
    assert fit() == fit(checkpoint=None)


def test_mistakes_change_nothing(data, tmp_path):
    x, y = data
    solver = trainer()
    weights = solver.model.get_flat()
    with pytest.raises(FloatingPointError):
        solver.step(x, y * np.nan)
    trainer(5).checkpoint(tmp_path / "other")
    with pytest.raises(dn.FileFormatError, match="another model"):
        solver.restore(tmp_path / "other")
    with pytest.raises(FileNotFoundError):
        solver.fit(x, y, checkpoint=tmp_path / "absent" / "run")
    assert_identical(solver.model.get_flat(), weights)
    assert (solver.updates, solver.damping) == (0, 1)
    for option in ("damping", "cg_iterations", "curvature_samples"):
        with pytest.raises(ValueError, match=option):
            trainer(**{option: 0})
