"""A keyword spotter for a microcontroller: from the spoken digits' WAV files to one int8 object.

The object takes 16-bit samples, and has the mel front end inside. main.c feeds it blocks.
"""

import math
import sys
import wave
from pathlib import Path

import numpy as np

import dunnock as dn
from dunnock import nn

sys.path.insert(0, str(Path(__file__).parent.parent))
import data

RATE, BATCH, BLOCK = 8000, 32, 128
SAMPLES = dn.Input((), dtype="int16", sequence=True)


def louder_or_softer(frames):
    """In training, a random gain for each recording, which shifts its log spectrum."""
    shifts = dn.random.normal((dn.lengths(frames).shape[0], 1))
    return dn.by_mode(frames + dn.spread(shifts, frames), frames)


def convolution(filters, **options):
    """Causal padding lets it stream, and lets the shortest recording give an answer."""
    layer = nn.Conv1d(filters, 3, padding="causal", bias=False, **options)
    return nn.Sequential(layer, nn.BatchNorm(), dn.relu)


def spotter(examples, seed):
    front_end = nn.MelSpectrogram(RATE, window=256, hop=BLOCK, bands=32)
    net = nn.Sequential(
        front_end,
        louder_or_softer,
        nn.Standardize(dn.Model(front_end, SAMPLES).predict(examples)),
        nn.GaussianNoise(0.1),
        convolution(48),
        convolution(48, stride=2),
        convolution(48, dilation=2),
        convolution(64, dilation=4),
        nn.MaxOverTime(),
        nn.Dropout(0.2),
        nn.Dense(10),
    )
    return dn.Model(net, SAMPLES, seed=seed)


def recordings(folder, split):
    samples, digits, _ = zip(*data.spoken_digits(folder, split), strict=True)
    return samples, np.array(digits)


def write_clips(folder, clips, digits):
    """The recordings as WAV files, and the list of them that main.c reads."""
    (folder / "clips").mkdir(exist_ok=True)
    names = [f"clips/{digit}_{number}.wav" for number, digit in enumerate(digits)]
    for name, samples in zip(names, clips, strict=True):
        with wave.open(str(folder / name), "wb") as wav:
            wav.setparams((1, 2, RATE, len(samples), "NONE", ""))
            wav.writeframes(samples.tobytes())
    (folder / "clips.txt").write_text("\n".join(names) + "\n")


def main():
    options = data.parser(__doc__, epochs=30)
    options.add_argument("--target", default="cortex-m4f", help='or "host", for this computer')
    arguments = data.parse(options)
    clips, digits = recordings(arguments.data, "train")
    chosen = np.random.default_rng(arguments.seed).permutation(len(digits))[: arguments.limit]
    x, y = dn.Ragged(clips[n] for n in chosen), digits[chosen]

    model = spotter(x[:300], arguments.seed)
    rate = dn.optim.cosine_decay(3e-3, arguments.epochs * math.ceil(len(y) / BATCH))
    trainer = dn.Trainer(model, dn.losses.cross_entropy(label_smoothing=0.1), dn.optim.adam(rate))
    trainer.fit(x, y, epochs=arguments.epochs, batch_size=BATCH, progress=False)
    small = model.quantize(x[:300])

    clips, digits = recordings(arguments.data, "test")
    for name, each in {"float": model, "int8": small}.items():
        print(f"Test accuracy in {name}: {np.mean(each.predict(clips).argmax(1) == digits):.2%}")
    small.save(arguments.output / "keywords.safetensors")
    print(small.export(arguments.output / "keywords.o", name="keywords", target=arguments.target))
    write_clips(arguments.output, clips, digits)


if __name__ == "__main__":
    main()
