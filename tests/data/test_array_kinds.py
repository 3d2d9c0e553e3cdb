"""Every kind of array, through every entry point, gives what a clean copy gives."""

import tempfile
import warnings

import numpy as np
import pytest
from support import arrays, assert_identical, mlp, peer

import dunnock as dn
from dunnock import nn


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def mapped(x):
    with tempfile.TemporaryFile() as file:
        file.write(x.tobytes())
        file.flush()
        return np.memmap(file, x.dtype, "r", shape=x.shape)


def matrix(x):
    with warnings.catch_warnings(action="ignore"):
        return np.matrix(x) if x.ndim == 2 else x


def table(x):
    pandas = peer("pandas")
    return x if x.ndim > 2 else (pandas.DataFrame if x.ndim == 2 else pandas.Series)(x)


def retyped(floats, integers):
    return lambda x: x.astype(floats if x.dtype.kind == "f" else integers)


SAME_TYPE = {
    "fortran": np.asfortranarray,
    "negative strides": lambda x: np.flip(np.flip(x).copy()),
    "gaps": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "read-only": read_only,
    "mapped": mapped,
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "nothing masked": np.ma.masked_array,
    "matrix": matrix,
    "table": table,
}
KINDS = SAME_TYPE | {
    "64 bits": retyped("float64", "uint64"),
    "16 bits": retyped("float16", "int16"),
    "long double": retyped(np.longdouble, "uint8"),
    "objects": lambda x: x.astype(object),
    "lists": lambda x: x.tolist(),
    "nullable": lambda x: table(x).convert_dtypes() if x.ndim <= 2 else x,
}


def eighths(*shape):
    """Values that every float type holds exactly."""
    return (np.random.default_rng(0).integers(-16, 16, shape) / 8).astype(np.float32)


@pytest.fixture(scope="module")
def everything():
    """A function that calls each entry point, on arrays that `like` has disguised."""
    plain = dn.Model(mlp(5, 3), dn.Input(4), seed=0)
    net = nn.Sequential(nn.Embedding(7, 4), nn.RNN(3))
    words = dn.Model(net, dn.Input((), dtype="int32", sequence=True), seed=0)
    frames = dn.Model(nn.RNN(3), dn.Input(4, sequence=True), seed=0)
    trainer = dn.Trainer(plain, dn.losses.cross_entropy, dn.optim.sgd(0.1))
    objective, regression = (
        dn.Objective(plain, f) for f in (dn.losses.cross_entropy, dn.losses.mse)
    )
    ctc, stream = dn.Objective(words, dn.losses.ctc), frames.stream()
    x, y, ids = eighths(6, 4), np.arange(6, dtype="int32") % 3, np.arange(6, dtype="int32")
    dy, weights, flat = eighths(6, 3), abs(eighths(6)), eighths(len(plain.get_flat()))

    def call(like):
        plain.set_flat(like(flat))
        plain.set_weights({"head.weight": like(eighths(5, 3))})
        trainer.reset()
        stream.set_state([like(dy[0])])
        return [
            plain.predict(like(x)),
            plain.predict(like(x), replace={"0": like(eighths(6, 5))}, noise=None),
            plain.predict_one(like(x[1])),
            plain.predict_one(like(x[1]), replace={"0": like(eighths(5))}),
            plain.activations(like(x)),
            plain.backward(like(x), like(dy)),
            trainer.step(like(x), like(y)),
            trainer.step(like(x), like(y), sample_weight=like(weights)),
            trainer.gradient(like(x), like(y)),
            trainer.apply_gradient(like(flat)),
            trainer.fit(like(x), like(y), batch_size=2, validation=0.3, progress=False)["loss"],
            trainer.evaluate(like(x), like(y), metrics="accuracy"),
            objective.hvp(like(x), like(y), like(flat), at=like(flat)),
            regression.value(like(x), like(dy)),
            frames.predict(like(x.reshape(2, 3, 4))),
            frames.predict([like(x[:2]), like(x[2:])]),
            frames.predict(dn.Ragged.from_values(like(x), like(np.array([1, 5])))),
            frames.predict_one(like(x)),
            stream(like(x[0])),
            words.predict(like(ids.reshape(2, 3))),
            ctc.value([like(ids), like(ids[:3])], [like(y[1:3]), like(y[1:2])]),
            plain.get_flat(),
        ]

    return call


@pytest.mark.parametrize("kind", KINDS)
def test_every_entry_point_takes_it(kind, everything):
    expected = everything(np.copy)
    for _ in range(2):  # A second call may take a shortcut that a first one made.
        assert_identical(everything(KINDS[kind]), expected)


def test_jit_takes_any_layout():
    function, x, ids = dn.jit(lambda x, ids: x[ids] * 2), eighths(6, 4), np.array([5, 0, 2])
    for like in [np.copy, *SAME_TYPE.values()] * 2:
        assert_identical(function(like(x), like(ids)), x[ids] * 2)


def test_no_result_is_overwritten_and_no_argument_is_written(everything):
    given = []

    def noted(x):
        given.append((x.copy(), x))
        return given[-1][0]

    everything(np.copy)
    results = arrays(everything(noted))
    kept = [result.copy() for result in results]
    everything(lambda x: x[::-1].copy())
    assert_identical(results, kept)
    assert_identical(*zip(*given, strict=True))


def test_zero_strides_booleans_and_zero_rows():
    model, x = dn.Model(mlp(5, 3), dn.Input(4), seed=0), eighths(6, 4)
    repeated, truths = np.broadcast_to(x[0], (6, 4)), x > 0
    for given in (repeated, truths, truths.tolist()):
        assert_identical(
            model.predict(given), model.predict(np.array(given, np.float32, order="C"))
        )
    for nothing in (x[:0], [], table(x[:0]), x[:0].astype(">f8")):
        assert model.predict(nothing).shape == model.activations(nothing)["head"].shape == (0, 3)
    dx, flat = model.backward(x[:0], np.zeros((0, 3)))
    assert dx.shape == (0, 4) and not flat.any()
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.sgd(0.1))
    for call in (trainer.step, trainer.evaluate, trainer.fit):
        with pytest.raises(ValueError, match="no samples"):
            call(x[:0], np.zeros(0, "int32"))


def test_missing_values_are_not_read_as_numbers():
    model, x = dn.Model(mlp(5, 3), dn.Input(4)), eighths(6, 4)
    masked, nullable = np.ma.masked_array(x, x > 0), table(x).convert_dtypes()
    nullable.iloc[2, 1] = None
    model.predict(x)
    for call in (model.predict, dn.jit(dn.tanh), lambda x: dn.Ragged([x])):
        with pytest.raises(ValueError, match="are masked"):
            call(masked)
    with pytest.raises(ValueError, match="array of numbers"):
        model.predict(nullable)


@pytest.fixture(scope="module", params=["int32", "int64"])
def takers_of_ids(request):
    declared = dn.Input((), dtype=request.param, sequence=True)
    words = dn.Model(nn.Sequential(nn.Embedding(7, 4), nn.RNN(3)), declared)
    trainer = dn.Trainer(dn.Model(mlp(5, 3), dn.Input(4)), dn.losses.cross_entropy, dn.optim.sgd(0))
    ctc, stream, x = dn.Objective(words, dn.losses.ctc), words.stream(), eighths(2, 4)
    take = dn.jit(lambda ids: dn.take(np.arange(3.0), ids))
    return [
        lambda ids: words.predict([ids]),
        words.predict_one,
        lambda ids: stream(ids[1:].reshape(())),
        lambda ids: trainer.step(x, ids),
        lambda ids: trainer.evaluate(x, ids),
        lambda ids: ctc.value([[1, 2, 3]], dn.Ragged([ids])),
        take,
    ]


@pytest.mark.parametrize(
    ("bad", "dtype"),
    [
        (2**32 + 1, "int64"),
        (1 - 2**32, ">i8"),
        (2**63 + 1, "uint64"),
        (2**64 - 1, "uint64"),
        (2**32 - 1, "uint32"),
        (2**64 + 1, object),
        (1.5, "float16"),
        (np.nan, "float64"),
    ],
)
def test_an_id_or_a_label_never_wraps_or_rounds(bad, dtype, takers_of_ids):
    for call in takers_of_ids:
        call(np.array([2, 1], dtype))
        with pytest.raises(ValueError, match="whole number"):
            call(np.array([2, bad], dtype))


def test_a_ragged_follows_its_values_but_not_their_shape():
    model, values, lengths = dn.Model(nn.RNN(3), dn.Input(4, sequence=True)), eighths(6, 4), [1, 5]
    x = dn.Ragged.from_values(values, lengths)
    model.predict(x), model.predict(x)
    values *= 2
    expected = model.predict([values[:1], values[1:]])
    values.resize(3, 8)
    assert_identical(model.predict(x), expected)


def test_lengths_are_added_exactly():
    with pytest.raises(ValueError, match="add up"):
        dn.Ragged.from_values(np.zeros(2048), np.array([2048, 1], "float16"))
