"""The keyword spotter in a short form: trained, quantised, and run on an emulated Cortex-M4F."""

import re

import numpy as np
import pytest
from support import ROOT, run_python, shared
from toolchains import run_c

import dunnock as dn

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/keywords"


def test_the_microcontroller_hears_what_python_does(tmp_path):
    options = "--data", shared("data"), "--output", tmp_path, "--epochs", 3
    printed = run_python(EXAMPLE / "train.py", *options).stdout
    assert float(re.search(r"int8: ([\d.]+)%", printed)[1]) > 90

    names = (tmp_path / "clips.txt").read_text().split()[::15]
    (tmp_path / "clips.txt").write_text("\r\n".join([*names, "", "keywords.h"]))
    board = {"target": "cortex-m4f", "ram": 64_000, "flash": 128_000, "stack": 4096}
    files = EXAMPLE / "main.c", "keywords.o"
    result = run_c("-Os", "-I.", *files, folder=tmp_path, check=False, **board)
    clips = [np.fromfile(tmp_path / name, np.int16, offset=44) for name in names]
    digits = dn.load(tmp_path / "keywords.safetensors", backend="numpy").predict(clips).argmax(1)
    assert result.stdout.decode().splitlines() == list(map("{} {}".format, names, digits))
    assert b"keywords.h isn't a WAV file" in result.stderr
