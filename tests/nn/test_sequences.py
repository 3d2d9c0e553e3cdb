"""Ragged batches, scans and recurrent layers."""

import pickle

import numpy as np
import pytest
from support import (
    assert_close,
    assert_derivatives,
    assert_identical,
    assert_matches_oracle,
    peer,
    sequences,
    with_derivatives,
)

import dunnock as dn
from benchmarks.sides.dunnock_side import Minimal
from dunnock import nn

LENGTHS = [4, 0, 9, 1, 9, 2, 7, 3]


def model_of(net, inputs=None, **options):
    """In float64, with no weight left at zero or one."""
    model = dn.Model(net, inputs or dn.Input(3, sequence=True), seed=0, dtype="float64", **options)
    model.set_flat(np.random.default_rng(0).normal(0, 0.4, model.get_flat().size))
    return model


@pytest.fixture
def x(rng):
    return dn.Ragged(sequences(rng, LENGTHS, 3))


def test_ragged():
    ragged = dn.Ragged([[[1, 2]], [], [[3, 4], [5, 6]]])
    assert (len(ragged), ragged.lengths.tolist()) == (3, [1, 0, 2])
    assert ragged.values.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert (ragged[1].shape, ragged[-1].tolist()) == ((0, 2), [[3, 4], [5, 6]])
    for chosen in (ragged[::-2], ragged[[2, 0]], pickle.loads(pickle.dumps(ragged[[2, 0]]))):
        assert [each.tolist() for each in chosen] == [[[3, 4], [5, 6]], [[1, 2]]]
    assert ragged[1:].lengths.tolist() == [0, 2]
    assert dn.Ragged(np.zeros((4, 5, 2))).lengths.tolist() == [5] * 4
    with pytest.raises(ValueError, match="sequence 1 have shape"):
        dn.Ragged([np.zeros((2, 3)), np.zeros((3, 2))])
    with pytest.raises(ValueError, match="add up"):
        dn.Ragged.from_values(np.zeros(3), [2, 2])


def test_scan_on_arrays():
    def total(state, x):
        return state + x, state

    final, before = dn.scan(total, 0.0, [[1.0, 2, 3], [], [5.0]])
    assert (final.tolist(), before.values.tolist()) == ([6, 0, 5], [0, 1, 3, 0])
    final, before = dn.scan(total, np.array([[10], [20]]), np.ones((2, 3, 1), int), reverse=True)
    assert (final.tolist(), before.values.ravel().tolist()) == (
        [[13], [23]],
        [12, 11, 10, 22, 21, 20],
    )
    padded = dn.jit(lambda x: dn.scan(total, 0.0, x)[1])(np.arange(6.0).reshape(2, 3))
    assert padded.tolist() == [[0, 0, 1], [0, 3, 7]]


def swapping(x, start, weight):
    """States that trade places, one that is only a counter, and an output from inside the step."""

    def step(state, x):
        gate = dn.sigmoid(state["a"] @ weight + x)
        turned = (gate * state["b"])[:, ::-1] + 0.1 * state["n"][:, None]
        return {"a": turned, "b": state["a"], "n": state["n"] + 1}, gate

    final, gates = dn.scan(step, {"a": start, "b": weight[0], "n": 0}, x)
    return final["a"], final["b"], gates


OPERATIONS = {
    "swapping": swapping,
    "summaries": lambda x, s, w: (
        dn.max_steps(x) * s,
        dn.mean_steps(x),
        dn.last_step(x),
        dn.first_step(x),
    ),
    "moves": lambda x, s, w: (dn.reverse_steps(x) * dn.spread(s, x), dn.padded(x, 5) @ w),
    "flipping state": lambda x, s, w: dn.scan(lambda h, x: (h[:, ::-1] * dn.cos(x), h), s, x),
    "gradient in a step": lambda x, s, w: dn.scan(
        lambda h, x: (h - 0.1 * dn.grad(lambda z: dn.tanh(z @ w + x).sum())(h),) * 2, s, x
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name, x, rng):
    arguments = x, rng.standard_normal((len(x), 3)), rng.standard_normal((3, 3))
    assert_derivatives(OPERATIONS[name], *arguments)
    assert_matches_oracle(with_derivatives(OPERATIONS[name]), arguments, arguments)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_cells_match_pytorch(kind, vector_bits, x, rng):
    torch = peer("torch")
    x, hidden = x[x.lengths > 0], 19
    theirs = getattr(torch.nn, kind)(3, hidden, bidirectional=True).double()
    layers = [getattr(nn, kind)(hidden, name=name) for name in ("ahead", "back")]

    def net(x):
        ahead, back = layers[0].scan(x), layers[1].scan(x, reverse=True)
        return {"outputs": dn.concatenate([ahead[0], back[0]], -1), "finals": (ahead[1], back[1])}

    def ours(take):
        """PyTorch's parameters or gradients, under our names."""
        found = {}
        for name, suffix in (("ahead", "_l0"), ("back", "_l0_reverse")):
            for part, side in (("from_input", "ih"), ("from_state", "hh")):
                found[f"{name}.cell.{part}.weight"] = take(
                    getattr(theirs, f"weight_{side}{suffix}")
                ).T
                found[f"{name}.cell.{part}.bias"] = take(getattr(theirs, f"bias_{side}{suffix}"))
        return {name: found[name].numpy() for name in model.get_weights()}

    model = model_of(net)
    if kind != "GRU":
        theirs.bias_hh_l0.data[:] = theirs.bias_hh_l0_reverse.data[:] = 0
    model.set_weights(ours(torch.detach))
    rnn = torch.nn.utils.rnn
    packed, finals = theirs(rnn.pack_sequence([torch.tensor(each) for each in x], False))
    outputs, finals = torch.cat(rnn.unpack_sequence(packed)), finals if kind == "LSTM" else [finals]
    expected = [outputs, *(state[direction] for direction in (0, 1) for state in finals)]
    assert_close(model.predict(x), [each.detach() for each in expected])

    def loss(output, _):
        states = dn.graph.tree.leaves(output["finals"])
        return dn.sum_steps(dn.sin(output["outputs"]).sum(-1)) + sum((s**2).sum(-1) for s in states)

    ((outputs.sin().sum() + sum((each**2).sum() for each in finals)) / len(x)).backward()
    gradient = np.concatenate([each.ravel() for each in ours(lambda p: p.grad).values()])
    assert_close(dn.Objective(model, loss).gradient(x)[1], gradient)


def test_the_other_gru_and_layer_norm_follow_their_equations(x):
    def sigmoid(z):
        return 1 / (1 + np.exp(-z))

    def project(name, v):
        z = v @ w[f"cell.{name}.weight"]
        normal = (z - z.mean()) / np.sqrt(z.var() + 1e-5)
        return normal * w[f"cell.{name}.norm.weight"] + w[f"cell.{name}.bias"]

    model = model_of(nn.GRU(5, reset_before=True, layer_norm=True, learn_initial=True))
    w = model.get_weights()
    h = w["initial"]
    for step, output in zip(x[2], model.predict(x)[2], strict=True):
        given = project("from_input", step)
        reset, update = np.split(sigmoid(given[:10] + project("from_state", h)), 2)
        h = update * h + (1 - update) * np.tanh(given[10:] + project("from_reset", reset * h))
        assert_close(output, h)


def test_initial_values():
    def weights(layer):
        return dn.Model(layer, dn.Input(3, sequence=True)).get_weights()

    assert weights(nn.LSTM(2))["cell.from_input.bias"].tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    identity = weights(nn.RNN(4, activation="relu", identity=True))["cell.from_state.weight"]
    assert (identity == np.eye(4)).all()


SHARED = nn.GRU(4)
NETS = {
    "own cell": nn.Bidirectional(
        nn.Recurrent(Minimal(7)), nn.LSTM(5, layer_norm=True, learn_initial=True)
    ),
    "shared directions": nn.Bidirectional(SHARED, SHARED),
    "reversed stack": nn.Reverse(nn.Sequential(nn.RNN(4), nn.Dense(3), nn.GRU(2))),
    "final": nn.Final(nn.Sequential(nn.GRU(4), nn.Bidirectional(nn.GRU(3), nn.RNN(2)))),
    "last": nn.Sequential(nn.GRU(4), nn.Last()),
    "pools": lambda x: dn.stack(
        [pool(SHARED(x)) for pool in (nn.MeanOverTime(), nn.SumOverTime(), nn.MaxOverTime())], 1
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_each_sequence_equals_itself_alone(name, x, always_shard):
    dn.set_threads(3)
    model = model_of(NETS[name])
    together = model.predict(x)
    assert_close(together, model_of(NETS[name], backend="numpy").predict(x))
    for number, sequence in enumerate(x):
        assert_close(together[number], model.predict_one(sequence))
    assert len(model.predict([])) == 0

    def squares(output, _):
        values = (output**2).sum(range(1, output.ndim))
        return values if name in ("final", "last", "pools") else dn.sum_steps(values)

    objective = dn.Objective(model, squares)
    alone = [objective.gradient([sequence])[1] for sequence in x]
    assert_close(objective.gradient(x)[1], np.mean(alone, axis=0))


def test_reverse_last_and_final_mean_what_they_say(x):
    def results(x):
        both = nn.Bidirectional(SHARED, SHARED)
        return SHARED(x), nn.Reverse(SHARED)(x), nn.Last()(both(x)), nn.Final(both)(x)

    model = model_of(results)
    ahead, back, last, final = model.predict_one(x[2])
    assert_close(back[::-1], model.predict_one(x[2][::-1])[0])
    assert_close((last, final), (np.r_[ahead[-1], back[-1]], np.r_[ahead[-1], back[0]]))


def test_state_carries_from_batch_to_batch(rng):
    lstm, x, zeros = nn.LSTM(4), rng.standard_normal((2, 9, 3)), np.zeros((2, 4))
    inputs = {"x": dn.Input(3, sequence=True), "h": dn.Input(4), "c": dn.Input(4)}
    model = model_of(lambda x, h, c: lstm.scan(x, (h, c)), inputs)
    whole, final = model.predict({"x": x, "h": zeros, "c": zeros})
    trainer = dn.Trainer(model, lambda output, _: output[0].sum(-1), dn.optim.sgd(0))
    _, (_, (h, c)) = trainer.step({"x": x[:, :5], "h": zeros, "c": zeros}, return_output=True)
    rest, state = model.predict({"x": x[:, 5:], "h": h, "c": c})
    assert_close((rest[1], state), (whole[1][5:], final))


def test_no_gradient_crosses_a_reset(rng):
    gru, x = nn.GRU(4, learn_initial=True), rng.standard_normal((7, 3))
    inputs = {"x": dn.Input(3, sequence=True), "flags": dn.Input((), dtype="bool", sequence=True)}
    model, flags = model_of(lambda x, flags: gru.scan(x, reset=flags)[1], inputs), np.arange(7) == 4
    objective = dn.Objective(model, lambda final, _: (final**2).sum(-1))
    after = objective.gradient({"x": [x[4:]], "flags": [np.zeros(3)]})
    assert_close(objective.gradient({"x": [x], "flags": [flags]}), after)
    with pytest.raises(ValueError, match=r"Expected 7 steps in input 'flags'.* got 6, in sample 0"):
        model.predict({"x": [x], "flags": [flags[1:]]})


def test_an_encoder_starts_a_decoder_of_other_lengths(rng):
    encoder, decoder = nn.Final(nn.GRU(16)), nn.GRU(16)

    def net(source, prompt):
        return nn.Dense(1)(decoder(prompt, encoder(source)))

    inputs = {"source": dn.Input(1, sequence=True), "prompt": dn.Input(1, sequence=True)}
    source, lengths = sequences(rng, rng.integers(1, 5, 300), 1), rng.integers(1, 4, 300)
    x = {"source": source, "prompt": [np.zeros((n, 1)) for n in lengths]}
    y = [np.full(n, each[0, 0]) for n, each in zip(lengths, source, strict=True)]
    trainer = dn.Trainer(dn.Model(net, inputs, seed=0), dn.losses.mse, dn.optim.adam(0.01))
    history = trainer.fit(x, y, epochs=25, similar_lengths=True, validation=0.1, progress=False)
    assert history["validation_loss"][-1] < 0.03


def test_a_cell_with_no_input_generates():
    class Doubling(nn.Cell):
        def step(self, h, x):
            assert x is None
            return 2 * h, h

    model = dn.Model(lambda start: nn.Recurrent(Doubling(1)).generate(start, 3), dn.Input(1))
    outputs, final = model.predict([[1], [5]])
    assert (outputs.values.ravel().tolist(), final.tolist()) == ([1, 2, 4, 5, 10, 20], [[8], [40]])
    assert model.predict_one([3])[0].tolist() == [[3], [6], [12]]


def test_dropout_inside_a_cell(always_shard):
    class Noisy(nn.Cell):
        def step(self, h, x):
            return h, nn.Dropout(0.5)(h + 1) * self.weight("gain", (), 1.0)

    class Fading(nn.Cell):
        def step(self, h, x):
            return (nn.GaussianNoise(1.0)(nn.Dropout(0.5)(h)),) * 2

    def outputs(threads, backend="native"):
        dn.set_threads(threads)
        net = nn.Bidirectional(nn.Recurrent(Noisy(200)), nn.Recurrent(Fading(200)))
        model = model_of(net, backend=backend)
        assert not model.predict(x).values[:, 200:].any()
        return dn.Trainer(model, lambda y, _: y.sum(-1), dn.optim.sgd(0)).step(
            x, return_output=True
        )[1]

    x = np.zeros((4, 5, 3))
    alone = outputs(1)
    masks = alone.values[:, :200] == 0
    assert len(np.unique(masks, axis=0)) == 20
    assert masks.mean() == pytest.approx(0.5, abs=0.03)
    assert_identical(outputs(3), alone)
    assert_close(outputs(1, "numpy"), alone)


def test_losses_per_step_and_per_sequence(x, rng):
    model = model_of(nn.Sequential(nn.RNN(4), nn.Dense(3)))
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.sgd(0))
    logits = model.predict(x)
    labels = [each.argmax(-1) for each in logits]
    labels[2][5] = (labels[2][5] + 1) % 3
    scores = trainer.evaluate(x, labels, metrics=["accuracy", "sequence_accuracy"], batch_size=3)
    assert (scores["accuracy"], scores["sequence_accuracy"]) == pytest.approx((34 / 35, 7 / 8))
    log_p = logits.values - np.log(np.exp(logits.values).sum(-1, keepdims=True))
    losses, weights = -log_p[np.arange(35), np.concatenate(labels)], rng.uniform(size=8)
    assert scores["loss"] == pytest.approx(losses.mean())
    weighted = trainer.step(x, labels, sample_weight=weights)
    assert weighted == pytest.approx((losses * weights.repeat(LENGTHS)).mean())

    labels[6][1] = 3
    with pytest.raises(ValueError, match="in sample 6 at step 1"):
        trainer.step(x, labels)
    with pytest.raises(ValueError, match=r"nn.Last\(\)"):
        trainer.step(x, np.zeros(8, int))
    with pytest.raises(ValueError, match="Expected 4 steps in the target"):
        trainer.step(x, labels[::-1])


def test_similar_lengths_are_batched_together(rng, updates):
    model = model_of(nn.Sequential(nn.RNN(2), nn.Last()), backend="numpy")
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0))
    # Each step holds its sequence's length.
    x = [np.full((length, 3), float(length)) for length in rng.permutation(64)]
    trainer.fit(x, np.zeros((64, 2)), batch_size=8, similar_lengths=True, progress=False)
    assert sorted(np.unique(steps).tolist() for _, steps, *_ in updates) == [
        list(range(max(start, 1), start + 8)) for start in range(0, 64, 8)
    ]


def test_standardisation_is_fitted_to_the_steps(x):
    shifted = [each * [1e-9, 5, 0] + [0, 100, 7] for each in x]
    values = dn.Model(nn.Standardize(shifted), dn.Input(3, sequence=True)).predict(shifted).values
    np.testing.assert_allclose([values.mean(0), values.std(0)], [[0, 0, 0], [1, 1, 0]], atol=1e-5)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h, x: (h - h.mean(0), h), "Each sequence runs alone"),
        (lambda h, x: (dn.concatenate([h, x], -1), h), "enters the step as"),
        (lambda h, x: h, r"must return \(next state, output\)"),
        (lambda h, x: (h + np.ones((5, 3)), h), "can't be broadcast"),
    ],
)
def test_a_bad_step_is_named(step, message):
    with pytest.raises(ValueError, match=message):
        dn.Model(lambda x: dn.scan(step, np.zeros(3), x), dn.Input(3, sequence=True))


def test_only_the_recurrence_stays_in_the_loop(x):
    trainer = dn.Trainer(
        model_of(nn.Recurrent(Minimal(8))), lambda y, _: y.sum(-1), dn.optim.sgd(0)
    )
    products = [kernel for kernel in trainer.profile(x, seconds=0).kernels if kernel.flops]
    assert [kernel.looped for kernel in products] == [False, True, True, False, False]


def test_final_finds_each_direction_however_it_is_wrapped(x):
    both = nn.Bidirectional(nn.GRU(2), nn.Sequential(nn.Dense(2), nn.RNN(1)), name="both")
    nested = nn.Sequential(nn.Sequential(both, nn.Dropout(0.5)), dn.tanh)

    def net(x):
        turned = nn.Final(nn.Reverse(nested))(dn.reverse_steps(x))
        return both(x), nn.Final(nested)(x), nn.Final(lambda x: dn.tanh(both(x)))(x), turned

    steps, *finals = model_of(net).predict_one(x[2])
    assert_close(finals, [np.tanh(np.r_[steps[-1, :2], steps[0, 2:]])] * 3)
    with pytest.raises(ValueError, match="can't tell the two directions apart"):
        model_of(nn.Final(nn.Sequential(both, nn.Conv1d(2, 2))))


def test_lists_and_arrays_are_sequences_in_compiled_functions():
    def total(w, xs):
        return dn.scan(lambda c, x: (c * w + x, c), 0.0, xs)[0].sum()

    for xs in ([np.ones(3), np.ones(2)], [[1.0, 1, 1], [1.0, 1]]):
        assert dn.grad(total)(0.5, xs) == 3
    assert dn.grad(lambda w: total(w, np.ones((2, 3))))(0.5) == 4
    model, x = model_of(nn.GRU(2)), np.ones((2, 4, 3))
    summed = dn.jit(lambda x: model(x).sum())
    assert summed(x) == pytest.approx(model.predict(x).values.sum()) == summed(list(x))


def test_running_statistics_on_a_cells_output(x):
    class Normalised(Minimal):
        def step(self, h, x):
            h, _ = super().step(h, x)
            return h, (h, nn.BatchNorm(momentum=1, name="norm")(h))

    model = model_of(nn.Recurrent(Normalised(2)))
    trainer = dn.Trainer(model, lambda ys, _: ys[1] ** 2, dn.optim.sgd(0))
    _, (states, _) = trainer.step(x, return_output=True)
    assert_close(model.get_weights()["norm.running_mean"], states.values.mean(0))


def test_a_target_with_a_row_for_each_sample_beside_a_sequence_output():
    model = dn.Model(nn.Dense(1, init=0, bias_init=1), dn.Input(1, sequence=True))
    objective = dn.Objective(model, lambda y, t: dn.mean_steps(y)[:, 0] * t.sum(-1))
    assert objective.value(np.ones((2, 4, 1)), np.array([[1.0, 0, 0], [0, 0, 0]])) == 0.5


def test_fit_passes_over_batches_with_no_steps(rng):
    x = sequences(rng, [0] * 4 + [3] * 12, 3)
    net = nn.Residual(nn.ZeroPad1d((2, 0)), nn.Conv1d(3, 3))
    trainer = dn.Trainer(model_of(net), dn.losses.mse, dn.optim.sgd(0.1))
    trainer.fit(x, x, epochs=2, batch_size=4, similar_lengths=True, progress=False)
    assert trainer.updates == 6


def test_final_knows_that_causal_attention_reads_forwards(x):
    attention = nn.Attention(1, causal=True)

    def net(x):
        return nn.Final(nn.Reverse(attention))(x), nn.Last()(attention(dn.reverse_steps(x)))

    assert_close(*model_of(net, backend="numpy").predict(x))
