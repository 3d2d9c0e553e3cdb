"""Packages that were written for ONNX Runtime, unchanged: on it, and after `install()`.

They need `pip install rapidocr-onnxruntime openwakeword==0.4.0 magika faster-whisper`. A first
process makes a pass over ten different inputs, which fills the cache of code. Each round then times
that pass in a new process, and the same pass once more. The answers must agree.
"""

import io
import os
import tempfile
import warnings
import wave
import zipfile

import numpy as np

from benchmarks import ROOT
from benchmarks.timing import duration, in_own_process, print_header, print_row, timed

SPEECH = ROOT.parent / "shared/data/fsdd/recordings.zip"
TEXT = "small networks run faster when the whole step is compiled into one function"


def pages(count):
    """Images of printed lines, each of another size."""
    from PIL import Image, ImageDraw, ImageFont

    for n in range(count):
        page = Image.new("RGB", (480 + 40 * n, 360 - 12 * n), "white")
        for line in range(2 + n % 4):
            text = " ".join(np.roll(TEXT.split(), n + 3 * line)[: 2 + (n + line) % 3])
            font = ImageFont.load_default(28)
            ImageDraw.Draw(page).text((20, 20 + 45 * line), text, "black", font)
        yield np.array(page)


def clips(count):
    """Spoken digits with pauses between them, at 16 kHz. Each clip has another length."""
    with zipfile.ZipFile(SPEECH) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".wav"))
        for n in range(count):
            parts = []
            for name in names[n::97][: 3 + n]:
                with wave.open(io.BytesIO(archive.read(name))) as file:
                    samples = np.frombuffer(file.readframes(file.getnframes()), "int16")
                parts += [samples.repeat(2), np.zeros(6000, "int16")]
            yield np.concatenate(parts)


def rapidocr(count):
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()

    def answer(page):
        boxes, texts, scores = zip(*reader(page)[0], strict=True)
        return texts, np.concatenate([np.ravel(boxes), scores])

    return answer, pages(count)


def openwakeword(count):
    import openwakeword

    model = openwakeword.Model(vad_threshold=0.1)

    def answer(clip):
        frames = model.predict_clip(clip)
        return list(frames[0]), np.array([[*frame.values()] for frame in frames], float)

    return answer, clips(count)


def magika(count):
    from magika import Magika

    identifier = Magika()
    files = [*sorted(ROOT.glob("*.*")), *sorted(ROOT.glob("benchmarks/suites/*.*"))]

    def answer(data):
        result = identifier.identify_bytes(data)
        return str(result.output.label), np.array(result.score)

    return answer, [path.read_bytes() for path in files if path.is_file()][:count]


def faster_whisper(count):
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    get_vad_model()
    options = VadOptions(min_silence_duration_ms=100, speech_pad_ms=30)

    def answer(clip):
        return get_speech_timestamps(clip, options), np.zeros(0)

    return answer, (clip.astype("float32") / 2**15 for clip in clips(count))


PACKAGES = {each.__name__: each for each in (rapidocr, openwakeword, magika, faster_whisper)}


def passes(name, ours, count, repeats):
    """The answers, and the seconds of starting the package and of each pass."""
    warnings.simplefilter("ignore")  # Both sides say that there is no GPU.
    if ours:
        import dunnock.onnx

        dunnock.onnx.install()
    import onnxruntime

    assert (onnxruntime.__name__ == "dunnock.onnx") == ours
    start, (answer, inputs) = timed(PACKAGES[name], count)
    inputs = list(inputs)
    seconds, answers = zip(*(timed(list, map(answer, inputs)) for _ in range(repeats)), strict=True)
    return answers[0], start, *seconds


def main(*names, rounds=3, inputs=10):
    """With `--rounds 0`, it only compares the answers."""
    columns = "Start", "ONNX Runtime's", "Pass", "ONNX Runtime's", "Ratio", "Ratio once more"
    print_header("Package", "Largest difference", *columns)
    for name in names or PACKAGES:
        with tempfile.TemporaryDirectory() as os.environ["DUNNOCK_CACHE"]:
            answers = [in_own_process(passes, name, side, inputs, 1)[0] for side in (True, False)]
            runs = [
                [in_own_process(passes, name, side, inputs, 2)[1:] for side in (True, False)]
                for _ in range(rounds)
            ]
        largest = 0
        for (labels, numbers), (expected, wanted) in zip(*answers, strict=True):
            assert labels == expected, f"{name} gives {labels}, and not {expected}."
            np.testing.assert_allclose(numbers, wanted, atol=1e-3)
            largest = np.max(abs(numbers - wanted), initial=largest)
        figures = []
        if runs:
            ours, theirs = np.median(runs, 0)
            figures = [duration(side[n]) for n in (0, 1) for side in (ours, theirs)]
            figures += [f"{ratio:.2f}x" for ratio in (theirs / ours)[1:]]
        print_row(name, f"{largest:.1e}", *figures)
