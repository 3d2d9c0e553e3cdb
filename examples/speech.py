"""A recogniser of spoken digit strings, trained with CTC on the Free Spoken Digit Dataset.

With --transcribe, it reads a WAV file with the model that an earlier run saved.
"""

import math
from collections import defaultdict

import data
import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly

import dunnock as dn
from dunnock import nn

RATE = 8000
BATCH = 16


def normalised(samples):
    """Samples about zero, with a peak of 1."""
    samples = samples - samples.mean()
    return (samples / max(np.abs(samples).max(), 1e-9)).astype(np.float32)


def read_wav(file):
    """Mono samples at 8 kHz."""
    rate, samples = wavfile.read(file)
    samples = samples.reshape(len(samples), -1).mean(1)
    return normalised(resample_poly(samples - samples.mean(), RATE, rate))


def recordings(folder):
    """For the training and the test split: each speaker's (samples, digit) pairs."""
    splits = {"train": defaultdict(list), "test": defaultdict(list)}
    for name, split in splits.items():
        for samples, digit, speaker in data.spoken_digits(folder, name):
            split[speaker].append((normalised(samples), digit))
    return splits["train"], splits["test"]


def strings(split, rng):
    """Every recording once, in strings of one to five by one speaker: (samples, labels)."""
    made = []
    for spoken in split.values():
        remaining = rng.permutation(len(spoken)).tolist()
        while remaining:
            count = rng.integers(1, 6)
            chosen, remaining = [spoken[n] for n in remaining[:count]], remaining[count:]
            samples, digits = zip(*chosen, strict=True)
            made.append((np.concatenate(samples), np.add(digits, 1)))  # Label 0 is the blank.
    order = rng.permutation(len(made))
    return dn.Ragged(made[n][0] for n in order), dn.Ragged(made[n][1] for n in order)


def recogniser(examples, seed):
    """From samples to a logit for each label, every 20 ms."""
    samples = dn.Input((), sequence=True)
    front_end = nn.MelSpectrogram(RATE, window=200, hop=80, bands=32)
    net = nn.Sequential(
        front_end,
        nn.Standardize(dn.Model(front_end, samples).predict(examples)),
        nn.GaussianNoise(0.2),
        nn.Conv1d(128, 5, stride=2, padding="same"),
        dn.relu,
        nn.Bidirectional(nn.GRU(128), nn.GRU(128)),
        nn.Dropout(0.2),
        nn.Dense(11),
    )
    return dn.Model(net, samples, seed=seed)


def transcribe(model, samples):
    [labels] = dn.decoding.beam_search(model.predict([samples]))
    return "".join(str(label - 1) for label in labels)


def train(arguments):
    train_split, test_split = recordings(arguments.data)
    rng = np.random.default_rng(arguments.seed)
    test = strings(test_split, rng)
    examples = strings(train_split, rng)[0][: arguments.limit]

    def epoch(rng):
        x, y = (each[: arguments.limit] for each in strings(train_split, rng))
        return ((x[n : n + BATCH], y[n : n + BATCH]) for n in range(0, len(x), BATCH))

    model = recogniser(examples, arguments.seed)
    rate = dn.optim.cosine_decay(3e-3, arguments.epochs * math.ceil(len(examples) / BATCH))
    trainer = dn.Trainer(model, dn.losses.ctc, dn.optim.adam(rate), clip_norm=5.0)
    trainer.fit(epoch, epochs=arguments.epochs)
    error = trainer.evaluate(*test, metrics=["label_error_rate"])["label_error_rate"]
    print(f"Label error rate on the test strings: {error:.2%}")
    model.save(arguments.output / "speech.safetensors")

    samples, digits = zip(*next(iter(test_split.values()))[::17], strict=True)
    wav = arguments.output / "spoken.wav"
    wavfile.write(wav, RATE, (np.concatenate(samples) * 30000).astype(np.int16))
    print(f"{wav} says {''.join(map(str, digits))}; heard {transcribe(model, read_wav(wav))}")


def main():
    options = data.parser(__doc__, epochs=20)
    options.add_argument("--transcribe", metavar="WAV")
    arguments = data.parse(options)
    if arguments.transcribe:
        model = dn.load(arguments.output / "speech.safetensors")
        print(transcribe(model, read_wav(arguments.transcribe)))
    else:
        train(arguments)


if __name__ == "__main__":
    main()
