"""The command line's options, and how its warnings and errors are shown."""

from __future__ import annotations

import argparse
import errno
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import dunnock

_TABLE = "a CSV, TSV, Excel or Parquet file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"dunnock: error: {message}. See `{self.prog} --help`.\n")


def _widths(text: str) -> list[int]:
    try:
        return [int(width) for width in text.split(",")] if text not in ("", "none") else []
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected widths like 128,64, not {text!r}") from None


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dunnock", description="Train and run neural networks on tables.")
    parser.add_argument("--version", action="version", version=f"dunnock {dunnock.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **arguments: str) -> Any:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=sentence, allow_abbrev=False)
        for argument, meaning in arguments.items():
            added.add_argument(argument, metavar=argument.upper(), help=meaning)
        return added.add_argument

    columns: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "COLUMN"}
    train = command("train", "learn to predict columns of a table from the others", table=_TABLE)
    train("--target", **columns, required=True, help="what to predict")
    train("--output", metavar="MODEL", required=True, help="the .safetensors file to write")
    train("--task", choices=["classification", "regression"], help="(default: by the target)")
    train("--ignore", **columns, default=[], help="columns to leave out")
    train("--categorical", **columns, default=[], help="columns whose numbers are only labels")
    train("--keep", **columns, default=[], help="columns to use as written, even row numbers")
    train("--group", metavar="COLUMN", help="an id, such as a patient's, whose rows stay together")
    train("--time", metavar="COLUMN", help="a date or number by which to score on the latest rows")
    splits = "random takes no account of repeated rows, groups or dates (default: auto)"
    train("--split", choices=["auto", "random"], default="auto", help=splits)
    train("--plain", action="store_true", help="one small network, not an ensemble")
    train("--layers", type=_widths, metavar="N,N", help="a plain network's hidden widths, or none")
    train("--epochs", type=int, metavar="N", help="the most to train for (default: by size)")
    train("--rate", type=float, metavar="X", help="the learning rate to start at (default: 0.003)")
    train("--batch-size", type=int, metavar="N", help="rows for each update (default: by size)")
    train("--validation", type=float, metavar="X", help="a share of the rows to keep from training")
    train("--seed", type=int, default=0, metavar="N", help="for the split and weights (default: 0)")
    train("--checkpoint", metavar="FILE", help="keep progress here, and resume if it exists")
    train("--plot", metavar="IMAGE", help="draw the losses, as .png, .svg or .pdf")
    train("--quiet", action="store_true", help="show only warnings and the metrics")

    trained = {"model": "a file from `dunnock train`", "table": _TABLE}
    predict = command("predict", "write predictions for a table to standard output", **trained)
    evaluate = command("evaluate", "score a model on a table that has its targets", **trained)
    for option in (train, predict, evaluate):
        option(
            "--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', if 1,234 is unclear"
        )
        option("--encoding", default="utf-8", metavar="NAME", help="such as cp1252")
        option("--missing", **columns | {"metavar": "TEXT"}, help="what a cell with no value says")
        option("--header", action=argparse.BooleanOptionalAction, help="whether a row has names")
        option("--sheet", metavar="NAME", help="a workbook's sheet, if several have the columns")
    predict("--row-numbers", action="store_true", help="start with each row's number in the table")

    info = command("info", "describe a model's inputs, layers and weights", model="a model file")
    convert = command(
        "convert",
        "save a model in another format",
        source="a .safetensors, .onnx, .kan or .prototxt file",
        destination="a .safetensors, .onnx or .kan file; .o or .obj for C; .wasm for JavaScript",
    )
    for option in (info, convert):
        option("--weights", metavar="FILE", help="the weights that go with a .prototxt")
    samples = (
        "make it int8, calibrated on a batch in a .npy, or a .npz with an array for each input"
    )
    convert("--quantize", metavar="DATA", help=samples)
    layers: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "LAYER", "default": []}
    convert("--keep", **layers, help="with --quantize: layers to leave in float")
    convert("--name", help="for code: the functions' prefix (default: the file's name)")
    processors = (
        "x86-64, x86-64-v3, x86-64-v4, aarch64, armv7, cortex-m0plus, cortex-m4f, cortex-m7, "
        "cortex-m33, riscv32 or riscv64"
    )
    convert("--target", help=f"for C: {processors} (default: this processor)")
    convert("--system", help="for C: linux, windows or macos (default: linux, with a --target)")

    demo = command("demo", "learn the handwritten digits that come with scikit-learn")
    demo("--output", metavar="MODEL", default="demo.safetensors", help="(default: %(default)s)")
    return parser


def _say(level: str, message: object) -> None:
    print(f"dunnock: {level}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None  # Otherwise it is about a file's name.
    return isinstance(error, BrokenPipeError)


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe's default lacks most letters.
        sys.stdout.reconfigure(encoding="utf-8")
    # Imported only now, so that --help doesn't wait for it.
    run = getattr(importlib.import_module("dunnock.cli.commands"), options.pop("command"))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            run(**options)
            sys.stdout.flush()
    except (ValueError, OSError, ImportError, FloatingPointError, MemoryError) as error:
        if _is_closed_pipe(error):  # The reader, such as `head`, has all it wants.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        _say("error", error)
        return 1
    except KeyboardInterrupt:
        resumable = " The same command resumes." if options.get("checkpoint") else ""
        _say("error", f"Interrupted.{resumable}")
        return 130
    return 0
