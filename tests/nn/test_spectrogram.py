"""The mel front end against librosa, and the spectral loss against PyTorch."""

import numpy as np
import pytest
from support import assert_close, assert_derivatives, assert_identical, peer, sequences

import dunnock as dn
from dunnock import nn


@pytest.mark.parametrize(
    ("rate", "window", "hop", "bands"),
    [(8000, 256, 80, 40), (16000, 400, 160, 80), (22050, 551, 600, 20), (1500, 74, 9, 5)],
)
def test_the_front_end_is_librosas(rate, window, hop, bands, rng):
    filters = peer("librosa.filters")  # The rest of librosa takes many seconds to import.
    x = rng.standard_normal(3000) * np.linspace(0, 1, 3000) + np.sin(np.arange(3000) / 3)
    frames = np.lib.stride_tricks.sliding_window_view(x, window)[::hop]
    power = abs(np.fft.rfft(frames * filters.get_window("hann", window))) ** 2
    expected = power @ filters.mel(sr=rate, n_fft=window, n_mels=bands).T
    layer = nn.MelSpectrogram(rate, window=window, hop=hop, bands=bands)
    ours = dn.Model(layer, dn.Input((), sequence=True)).predict_one(x)
    np.testing.assert_allclose(ours, np.log(expected + 1e-6), rtol=0, atol=1e-4)


def test_each_form_of_samples_gives_the_same_frames(rng, tmp_path):
    x = rng.integers(-(2**15), 2**15, (2, 90)).astype(np.int16)
    layer = nn.MelSpectrogram(8000, window=36, hop=10, bands=6, log=False)
    model = dn.Model(layer, dn.Input((), sequence=True))
    expected = np.stack(list(model.predict(x.astype(float))))
    for shape, sequence in [((1,), True), ((90,), False), ((90, 1), False)]:
        other = dn.Model(layer, dn.Input(shape, sequence=sequence), backend="numpy")
        assert_close(np.stack(list(other.predict(x if shape == (90,) else x[..., None]))), expected)
    model.save(tmp_path / "mel.safetensors")
    assert_close(dn.load(tmp_path / "mel.safetensors").predict_one(x[1]), expected[1])
    assert model.predict([x[0, :35], []]).lengths.tolist() == [0, 0]


def test_the_spectral_loss_is_that_of_parallel_wavegan(rng):
    torch = peer("torch")

    def reference(y, t):
        total = 0
        for n in 16, 40:
            hann = torch.hann_window(n, dtype=y.dtype)
            options = {"window": hann, "pad_mode": "constant", "return_complex": True}
            a, b = ((torch.stft(x, n, n // 4, **options).abs() ** 2 + 1e-7).sqrt() for x in (y, t))
            total += (b - a).norm() / b.norm() + (b.log() - a.log()).abs().mean()
        return total / 2

    loss = dn.losses.multi_resolution_stft(windows=(16, 40))
    outputs, targets = (sequences(rng, [70, 9]) for _ in range(2))
    theirs = [torch.tensor(y, requires_grad=True) for y in outputs]
    total = sum(map(reference, theirs, map(torch.tensor, targets)))
    total.backward()
    ours = dn.jit(dn.value_and_grad(lambda y, t: loss(y, t).sum()))
    value, gradient = ours(dn.Ragged(outputs), dn.Ragged(targets))
    assert_close((value, gradient), (total.item(), np.concatenate([y.grad for y in theirs])))
    clips = dn.jit(loss, backend="numpy")(outputs[0][None, :, None], targets[0][None, :, None])
    assert_close(clips[0], reference(theirs[0], torch.tensor(targets[0])).item())

    silent = dn.Ragged([np.zeros(30), np.zeros(0), targets[1]])
    value, gradient = ours(silent, silent)
    assert value == 0
    assert not gradient.values.any()


def test_second_derivatives(rng):
    layer = nn.MelSpectrogram(8000, window=12, hop=5, bands=3)
    loss = dn.losses.multi_resolution_stft(windows=[8])
    x, y = (dn.Ragged(sequences(rng, [25, 13])) for _ in range(2))
    assert_derivatives(lambda x, y: (layer(x), loss(x, y)), x, y)


def test_a_filter_trains_on_the_spectral_loss(rng):
    x = sequences(rng, [200, 150, 90], 1)
    y = [each + 0.5 * np.roll(each, 1) for each in x]
    model = dn.Model(nn.Conv1d(1, 2, padding="causal", bias=False), dn.Input(1, sequence=True))
    loss = dn.losses.multi_resolution_stft(windows=[32])
    trainer = dn.Trainer(model, loss, dn.optim.adam(dn.optim.cosine_decay(0.05, 200)))
    for _ in range(200):
        trainer.step(x, y)
    np.testing.assert_allclose(np.sort(abs(model.get_flat())), [0.5, 1], atol=0.05)


@pytest.mark.parametrize("backend", ["guarded", "numpy", "cuda"])
def test_a_model_can_take_its_samples_in_16_bits(backend, rng):
    x = np.int16([-32768, 32767, *rng.integers(-(2**15), 2**15, 99)])
    declared = dn.Input(101, dtype="int16")
    model = dn.Model(
        lambda x: (x / 2, x * x, x[:, ::-3], (x * 0.75).astype("int16")), declared, backend=backend
    )
    expected = np.float32(x / 2), np.int32(x) ** 2, x[::-3], np.int16(x * 0.75)
    assert_identical(model.predict_one(x), expected)
    with pytest.raises(
        ValueError, match="40000 of the input is not a whole number that fits int16"
    ):
        model.predict_one(np.full(101, 40000))


def test_16_bit_samples_are_summed_and_inferred_in_64_bits():
    loud = np.full(70_000, 32767, np.int16)
    model = dn.Model(lambda x: x.sum(1), dn.Input(len(loud), dtype="int16"), backend="numpy")
    assert model.predict_one(loud) == 70_000 * 32767
    assert dn.jit(lambda x: x * x * x, backend="numpy")(loud[:1]) == 32767**3
