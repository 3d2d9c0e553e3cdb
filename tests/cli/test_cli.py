"""The command line: what it prints where, and its status."""

import csv
import io
import re
import subprocess
import sys

import numpy as np
import pytest
from support import assert_identical, mlp, run_python

import dunnock as dn
from dunnock.cli.main import main

LABELS = ["=1+1", "caf\u00e9, large", "-x"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("cli"), np.random.default_rng(0)
    rows = [(n % 3 + rng.normal(0, 0.1), "ab"[n % 2], LABELS[n % 3]) for n in range(150)]
    with (folder / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("x", "group", "kind"), *rows])
    (folder / "new.csv").write_text("GROUP;x\nc;0,1\na;2\n")
    (folder / "short.csv").write_text("group\na\n")
    (folder / "latin.csv").write_bytes("x,group\n1,caf\u00e9\n".encode("latin-1"))
    output = ["--output", str(folder / "m.safetensors")]
    assert main(["train", str(folder / "t.csv"), "--target", "kind", *output]) == 0
    return folder


@pytest.fixture
def dunnock(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(line, status=0):
        capsys.readouterr()
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def test_train_reports_on_standard_error_and_gives_its_result_on_standard_output(dunnock, folder):
    flags = (
        "--layers 8 --epochs 3 --rate 0.01 --seed 1 --ignore group --plot p.svg --checkpoint run"
    )
    out, err = dunnock(f"train t.csv --target x --output x.safetensors {flags}")
    lines = r"On 30 held-out rows, after epoch 3 of 3:\nx: RMSE .*R\^2 .*\n.* the mean: RMSE .*\n"
    assert re.fullmatch(lines, out)
    assert "regression" in err and "3/3" in err and "group" not in err
    assert "<svg" in (folder / "p.svg").read_text()
    assert dn.load("x.safetensors").get_weights()["hidden1.weight"].shape == (3, 8)
    out, err = dunnock(f"train t.csv --target x --output x.safetensors {flags} --epochs 5 --quiet")
    assert "of 5:" in out and not err


def test_predict_writes_labels_as_text_and_then_probabilities(dunnock):
    out, err = dunnock("predict m.safetensors new.csv")
    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["kind", *(f"kind={label}" for label in sorted(LABELS))]
    assert [row[0] for row in rows] == ["'=1+1", "'-x"]
    assert sum(map(float, rows[0][1:])) == pytest.approx(1)
    assert re.fullmatch(r"dunnock: warning: Column 'GROUP' has 'c'.*\n", err)


def test_options_for_reading_and_grouping(dunnock, folder):
    rows = (f"{n}.5;r{n % 6};{['NA', 'EU'][n % 2]}" for n in range(60))
    (folder / "bare.csv").write_text("\n".join(rows))
    flags = "--no-header --missing ? --group column2 --plain --epochs 1 --quiet"
    out, err = dunnock(f"train bare.csv --target column3 --output b.safetensors {flags}")
    assert out.startswith("On 10 held-out rows, of new groups in 'column2'") and not err
    (folder / "gap.csv").write_text("1;a\n;\n2;b\n")
    out, err = dunnock("predict b.safetensors gap.csv --row-numbers")
    assert re.fullmatch(r"row,column3,column3=EU,column3=NA\n1,.*\n2,.*\n3,.*\n", out)
    assert "no value in 1 row" in err


def test_a_label_that_is_a_number_is_written_as_it_was(dunnock, folder):
    (folder / "signs.csv").write_text("x,y\n" + "0,-1\n1,+1\n" * 20)
    dunnock("train signs.csv --target y --output s.safetensors --layers none --rate 0.1")
    lines = dunnock("predict s.safetensors signs.csv").out.splitlines()
    assert [line.split(",")[0] for line in lines[1:3]] == ["-1", "+1"]


def test_evaluate_and_info(dunnock):
    assert dunnock("evaluate m.safetensors t.csv").out.startswith("kind: accuracy 100.00%")
    out = dunnock("info m.safetensors").out
    for line in (
        r"Input +group +category: 'a' or 'b'",
        r"head +Dense",
        r"head.weight +\(5, 64, 3\)",
    ):
        assert re.search(line, out)
    dn.Model(mlp(4, 2), dn.Input(3)).save("plain.safetensors")
    assert "26 trainable values" in dunnock("info plain.safetensors").out


def test_convert(dunnock):
    dunnock("convert m.safetensors copy.safetensors")
    source, copy = dn.load("m.safetensors"), dn.load("copy.safetensors")
    assert copy.metadata == source.metadata
    assert_identical(copy.get_weights(), source.get_weights())


def test_convert_to_object_code(dunnock, folder):
    assert "not named columns" in dunnock("convert m.safetensors m.o --name kinds").err
    assert "kinds_predict" in (folder / "m.h").read_text()
    report = dunnock("convert m.safetensors m.obj --target x86-64-v3 --system windows").out
    assert re.search(r"Flash.*Scratch.*State.*Stack.*sequence input", report, re.DOTALL)
    assert "_WIN32" in (folder / "m.h").read_text()


def test_demo(dunnock):
    out = dunnock("demo").out
    assert float(re.search(r"digit: accuracy ([\d.]+)%", out)[1]) > 96
    assert dn.load("demo.safetensors").metadata["table"]["targets"][0]["name"] == "digit"


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 2, "COMMAND"),
        ("train t.csv --output no.safetensors", 2, "--target"),
        ("train t.csv --target kind --output no.safetensors --layers a", 2, "128,64"),
        ("train absent.csv --target kind --output no.safetensors", 1, "no file absent.csv"),
        ("train t.csv --target sort --output no.safetensors", 1, "no column 'sort'"),
        ("train t.csv --target kind --output no.safetensors --seed -1", 1, "seed"),
        ("train t.csv --target kind --output no.safetensors --rate 1e30 --quiet", 1, "rate"),
        ("train t.csv --target kind --output no.safetensors --plot a.doc", 1, "a.doc"),
        ("train t.csv --target kind --output t.csv", 1, ".safetensors"),
        ("train t.csv --target kind --output absent/no.safetensors", 1, "no folder"),
        ("predict m.safetensors short.csv", 1, "no column 'x'"),
        ("predict m.safetensors latin.csv", 1, "encoding"),
        ("predict m.safetensors m.safetensors", 1, "m.safetensors"),
        ("predict t.csv m.safetensors", 1, "t.csv"),
        ("evaluate m.safetensors latin.csv --encoding latin-1", 1, "no column 'kind'"),
        ("info absent.safetensors", 1, "absent.safetensors"),
        ("convert m.safetensors no.txt", 1, "no.txt"),
        ("convert m.safetensors no.safetensors --name net", 1, ".o"),
        ("convert m.safetensors no.safetensors --weights w.h5", 1, ".prototxt"),
    ],
)
def test_a_mistake_gives_one_line_and_no_output(dunnock, folder, line, status, cause):
    out, err = dunnock(line, status)
    assert not out and not list(folder.glob("no.*"))
    assert err.startswith("dunnock: error: ") and err.count("\n") == 1 and cause in err


def test_help_loads_no_library_for_tables():
    result = run_python("-X", "importtime", "-m", "dunnock", "--help")
    assert "predict" in result.stdout
    assert not re.search(r"\b(duckdb|pandas|sklearn|matplotlib|tqdm)\b", result.stderr)


def test_a_reader_may_stop_early(folder):
    (folder / "long.csv").write_text("x,group\n" + "1,a\n" * 20_000)
    command = [sys.executable, "-m", "dunnock", "predict", "m.safetensors", "long.csv"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, **pipes) as child:
        assert child.stdout.readline().startswith(b"kind,")
        child.stdout.close()
        assert not child.stderr.read()


def test_help_loads_no_large_library():
    result = run_python("-X", "importtime", "-m", "dunnock", "--help")
    assert "predict" in result.stdout
    assert "dunnock.cli" in result.stderr and "numpy" not in result.stderr
