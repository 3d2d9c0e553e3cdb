import sys
import tracemalloc

import numpy as np
import pytest
from support import assert_identical, mlp, peer

import dunnock as dn
from dunnock.runtime import function


@pytest.fixture
def h5py():
    return peer("h5py")


def write_with(h5py, path, arrays, **options):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def test_the_file_is_in_caffes_layout(h5py, tmp_path, rng):
    x, y, path = rng.standard_normal((7, 3)), np.arange(7), tmp_path / "set.h5"
    dn.write_hdf5(path, x, y)
    with h5py.File(path) as file:
        assert_identical(file["data"][:], x.astype("float32").reshape(7, 1, 1, 3))
        assert_identical(file["label"][:], y.astype("float32").reshape(7, 1, 1, 1))
    inputs = dn.read_hdf5(path)[0]
    # Over the file that it is being read from, which Windows allows only once that is closed.
    inputs = np.array(inputs) if sys.platform == "win32" else inputs
    dn.write_hdf5(path, inputs)
    data, label = dn.read_hdf5(path)
    assert_identical(np.asarray(data), x.astype("float32"))
    assert label is None


@pytest.mark.parametrize("options", [{}, {"dtype": ">f8"}, {"compression": "gzip"}], ids=str)
def test_rows_are_indexed_as_an_arrays_are(options, h5py, tmp_path, rng):
    x = rng.standard_normal((9, 4))
    path = write_with(h5py, tmp_path / "set.h5", {"data": x[:, None, None]}, **options)
    data, _ = dn.read_hdf5(path)
    assert (data.shape, len(data)) == ((9, 4), 9)
    index = np.s_
    for rows in [3, -1, index[2:5], index[::-2], [5, 1, 5, -2], x[:, 0] > 0, index[1:3, 2], (4, 1)]:
        np.testing.assert_array_equal(data[rows], x[rows])
    assert data[np.zeros(0, int)].shape == (0, 4)


@pytest.fixture(params=["read_hdf5", "chunked", "h5py", "memmap"])
def on_disk(request, h5py, tmp_path):
    def store(x, y):
        path, arrays = tmp_path / "set.h5", {"data": x, "label": y}
        if request.param == "memmap":
            for name, array in arrays.items():
                np.save(tmp_path / name, array)
            return [np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in arrays]
        write_with(h5py, path, arrays, chunks=(request.param == "chunked") or None)
        if request.param == "h5py":
            return list(h5py.File(path).values())
        return dn.read_hdf5(path)

    return store


def test_stored_data_gives_the_same_results_and_is_never_loaded_whole(on_disk, rng, monkeypatch):
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 2**14)
    monkeypatch.setattr("dunnock.data.moments._ELEMENTS_AT_ONCE", 2**14)
    x, y = rng.standard_normal((4000, 256)), rng.integers(3, size=4000)

    def prepared():
        model = dn.Model(mlp(4, 3), dn.Input(256), seed=0)
        model.set_scaling(input=(0, 1))
        trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam(0.01))
        results(trainer, x[:8], y[:8])  # Compiling takes memory of its own.
        return trainer

    def results(trainer, x, y):
        trainer.model.fit_scaling(x)
        trainer.fit(x, y, batch_size=50, validation=0.5, progress=False)
        figures = trainer.evaluate(x, y, metrics="accuracy")
        return figures, trainer.history["validation_loss"], trainer.model.predict(x)

    expected, trainer, stored = results(prepared(), x, y), prepared(), on_disk(x, y)
    tracemalloc.start()
    try:
        found = results(trainer, *stored)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_identical(found, expected)
    assert peak < x.nbytes / 8


def test_written_class_ids_can_be_trained_on(h5py, tmp_path, rng):
    x, y = rng.standard_normal((20, 3), np.float32), rng.integers(2, size=20)
    dn.write_hdf5(tmp_path / "set.h5", x, y)
    objective = dn.Objective(
        dn.Model(mlp(2), dn.Input(3), backend="numpy"), dn.losses.cross_entropy
    )
    assert objective.value(*dn.read_hdf5(tmp_path / "set.h5")) == objective.value(x, y)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"inputs": np.zeros((2, 3))}, r"no 'data', only \['inputs'\]"),
        ({"data": 1.0}, "a row for each sample"),
        ({"data/0": np.zeros(3)}, "a row for each sample"),
        ({"data": [b"text"]}, "real numbers"),
        ({"data": np.zeros((2, 3)), "label": np.zeros(3)}, "2 in 'data' but 3 in 'label'"),
    ],
)
def test_a_bad_file_is_named(arrays, message, h5py, tmp_path):
    with pytest.raises(dn.FileFormatError, match=rf"set\.h5.*{message}"):
        dn.read_hdf5(write_with(h5py, tmp_path / "set.h5", arrays))


def test_a_failed_write_keeps_the_old_file(h5py, tmp_path):
    path = tmp_path / "set.h5"
    dn.write_hdf5(path, np.ones((200, 3)))
    old = path.read_bytes()
    for y, message in [([1], "differ"), ([0, 1e300], "doesn't fit"), ([0, 2**24 + 1], "fit")]:
        with pytest.raises(ValueError, match=message):
            dn.write_hdf5(path, np.zeros((2, 3)), y)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])
    path.write_bytes(old[:-100])
    with pytest.raises(dn.FileFormatError, match="truncated"):
        dn.read_hdf5(path)
