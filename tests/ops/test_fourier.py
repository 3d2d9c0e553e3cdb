"""Fourier transforms, against NumPy's."""

import numpy as np
import pytest
from support import assert_close, assert_derivatives, assert_matches_oracle, sequences

import dunnock as dn
from dunnock.ops.leaves import Constant


def parts(z):
    return np.stack([z.real, z.imag])


def test_every_small_length_and_some_large_ones(rng):
    for n in [*range(1, 80), 127, 400, 1009, 2048, 3**7, 2 * 1031, 44100]:
        x = rng.standard_normal((2, n))
        spectrum = dn.jit(dn.rfft, backend="numpy")(x)
        assert_close(np.stack(spectrum), parts(np.fft.rfft(x)))
        assert_close(dn.jit(lambda *z, n=n: dn.irfft(*z, n=n), backend="numpy")(*spectrum), x)


@pytest.mark.parametrize(("length", "n"), [(9, 4), (9, 70), (50, 37), (20, 37), (3, 64)])
def test_a_length_cuts_or_pads(length, n, rng):
    x, y = rng.standard_normal((2, length))
    both = dn.jit(lambda x, y: (dn.stack(dn.rfft(x, n=n)), dn.irfft(x, y, n=n)), backend="numpy")
    assert_close(both(x, y), (parts(np.fft.rfft(x, n)), np.fft.irfft(x + 1j * y, n)))


@pytest.mark.parametrize("n", [6, 37, 400, 2048])
def test_compiled_transforms(n, rng):
    def there_and_back(x):
        return dn.rfft(x), dn.irfft(*dn.rfft(x), n=n)

    x = dn.Ragged([x.astype(np.float32) for x in sequences(rng, [3, 0, 2], 2, n)])
    assert_matches_oracle(there_and_back, x)


@pytest.mark.parametrize("n", [36, 37])
def test_derivatives(n, rng):
    x, y = rng.standard_normal((2, 2, n)) / 4
    assert_derivatives(lambda x, y: (dn.rfft(x), dn.irfft(x, y, n=n)), x, y)


def test_the_tables_grow_with_the_length_and_not_its_square():
    for n in 4096, 4099:
        graph = dn.Model(dn.rfft, dn.Input(n)).internals.inference.graph
        assert sum(x.type.row_size for x in graph.nodes if isinstance(x.op, Constant)) < 32 * n


def test_the_short_time_transform_of_clips_and_of_sequences(rng):
    x = rng.integers(-(2**15), 2**15, (2, 100)).astype(np.int16)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (5, 5)]), 40, -1)[:, ::7]
    expected = parts(np.fft.rfft(frames * np.hanning(41)[:-1]))
    transform = dn.jit(lambda x: dn.stft(x, window=40, hop=7, padding=5))
    assert_close(np.stack(transform(x)), expected)
    real, imaginary = transform(dn.Ragged([x[0], x[1, :29], x[1]]))
    assert real.lengths.tolist() == [11, 0, 11]
    assert_close(np.stack([real[2], imaginary[2]]), expected[:, 1])


def test_what_has_no_transform_is_refused():
    with pytest.raises(ValueError, match="Along time"):
        dn.Model(dn.rfft, dn.Input((), sequence=True))
    with pytest.raises(ValueError, match="at least 1, not 0"):
        dn.irfft([1.0], [0.0])
    with pytest.raises(ValueError, match=r"one sample at each step.*\(2,\)"):
        dn.Model(lambda x: dn.stft(x, window=4, hop=2), dn.Input(2, sequence=True))
