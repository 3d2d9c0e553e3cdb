"""Writes api.md, beside this file, from the source. Run it with `make docs`."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import dunnock as dn
import dunnock.onnx
import dunnock.sklearn
import dunnock.tables
from dunnock.formats.objects.report import ExportReport
from dunnock.formats.operators.table import CONVERTERS
from dunnock.runtime.profile import KernelTime, Profile
from dunnock.training.diagnostics.inspection import Inspection, Statistics
from dunnock.training.scipy_bridge import ScipyObjective

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

This page is dunnock's public surface: a name that isn't here is private, with or without an
underscore. `make docs` writes it from the docstrings. It assumes `import dunnock as dn` and
`from dunnock import nn`. A class without parentheses is one that dunnock makes for you.
"""

# A name in `dn` or `nn` goes under the heading that has the longest start of its module's name.
SECTIONS = {
    "dn": {
        "Models": ["model", "nn", "runtime.native.pool"],
        "Training": ["training"],
        "Data": ["formats.datasets", "data"],
        "Transforms": ["runtime", "ops.control", "training.diagnostics", "model.jacobian"],
        "Tensors": ["ops.tensor", "ops.leaves", "ops.dtypes"],
        "Elementwise functions": ["ops.arithmetic", "ops.elementary", "ops.gamma", "ops.bitwise"],
        "Activations": ["ops.activations"],
        "Reductions and products": [
            "ops.reductions",
            "ops.aggregates",
            "ops.ordering",
            "ops.products",
        ],
        "Shapes and indexing": ["ops"],
        "Functions of sequences": ["ops.sequences", "ops.attention", "ops.fourier"],
        "Errors": ["formats", "graph"],
    },
    "nn": {
        "Layers": ["nn"],
        "Layers for sequences": ["nn.attention", "nn.cells", "nn.recurrent", "nn.spectrogram"],
        "Layers for images": [
            "nn.augmentation",
            "nn.convolutions",
            "nn.pooling",
            "nn.resizing",
            "nn.residual_networks",
        ],
    },
}
# The headings that most readers want. The others follow, in the order in which they are found.
FIRST = ["Models", *SECTIONS["nn"], "nn.init", "Training", "dn.losses", "dn.metrics", "dn.optim"]
RESULTS = {
    each.__name__: each
    for each in (Inspection, Statistics, Profile, KernelTime, ScipyObjective, ExportReport)
}
NOT_CONSTRUCTED = (dn.Stream, dn.Tensor, dn.optim.Step, *RESULTS.values())
# The package's own modules use these. They describe the graph, which is free to change.
INTERNAL = {"dn.Tensor.is_float", "dn.Tensor.rows", "dn.Tensor.type"}
BASES = {dn.Tensor: "dn.Tensor"} | {
    base: f"nn.{base.__name__}" for base in (dn.nn.Cell, dn.nn.Recurrent, dn.nn.Layer)
}


def is_ours(value: Any) -> bool:
    return (value.__module__ or "").startswith("dunnock")


def is_builtin(cls: type) -> bool:
    return cls.__module__ == "builtins"


def docstring(name: str, value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    if not text or text.startswith(name.rpartition(".")[2] + "("):  # A dataclass's default.
        raise ValueError(f"{name} is public, and needs a docstring.")
    # Lines that each describe arguments would otherwise run together as one paragraph.
    return re.sub(r"^([a-z]\w*(, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)


def parameters(value: Any, *, method: bool) -> str:
    """The signature without its annotations, whose names are private."""
    if isinstance(value, property) or value in NOT_CONSTRUCTED:
        return ""
    if isinstance(value, type):
        if not inspect.isfunction(value.__init__):
            return ""
        if not is_ours(value.__init__):  # They would vary with the other library's version.
            return "(...)"
        value, method = value.__init__, True
    given = list(inspect.signature(value).parameters.values())[method:]
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text).replace("'", '"')


def members(cls: type) -> dict[str, Any]:
    """The public methods and properties, but for those that a public base class has listed."""
    bases = [base for base in cls.__mro__[1:] if base in BASES]
    found = {}
    for owner in filter(is_ours, reversed(cls.__mro__)):
        for name in vars(owner):
            public = name == "__call__" or not name.startswith("_")
            value = getattr(cls, name) if public else None
            if isinstance(value, property) or (inspect.isroutine(value) and is_ours(value)):
                found[name] = value
    return {n: v for n, v in sorted(found.items()) if not any(n in dir(base) for base in bases)}


def entry(name: str, value: Any, *, method: bool = False) -> str:
    text = f"**`{name}{parameters(value, method=method)}`**"
    if not isinstance(value, type):
        return f"{text}\n\n{docstring(name, value)}"
    bases = [BASES.get(b, b.__name__) for b in value.__mro__[1:-1] if b in BASES or is_builtin(b)]
    paragraphs = [text + (f", a subclass of `{bases[0]}`" if bases else ""), docstring(name, value)]
    for member, each in members(value).items():
        if (path := f"{name}.{member}") not in INTERNAL:
            item = entry(path, each, method=inspect.isfunction(each))
            if not inspect.ismethod(each):  # Only a class method is called on its class.
                item = item.replace(name, "", 1)
            paragraphs.append("- " + textwrap.indent(item, "  ").lstrip())
    return "\n\n".join(paragraphs)


@functools.cache
def homes(prefix: str) -> dict[str, str]:
    """The module that defines each name. Its `__module__` is the public one, for pickles."""
    source = Path((dunnock._public if prefix == "dn" else dn.nn).__file__).read_text("utf-8")
    imports = (node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom))
    return {f"{prefix}.{each.name}": node.module for node in imports for each in node.names}


def heading(prefix: str, name: str) -> str:
    module = homes(prefix)[name].removeprefix("dunnock.")
    starts = {start: title for title, each in SECTIONS[prefix].items() for start in each}
    return starts[max((start for start in starts if module.startswith(start)), key=len)]


def sections(prefix: str, module: ModuleType) -> Iterator[tuple[str, list[str]]]:
    """Each heading and its paragraphs: first the module's own names, then its submodules'."""
    names = sorted(module.__all__, key=lambda name: (name[0].islower(), name.lower()))
    values = {f"{prefix}.{name}": getattr(module, name) for name in names}
    own = {name: value for name, value in values.items() if not inspect.ismodule(value)}
    if prefix in SECTIONS:
        for title in SECTIONS[prefix]:
            yield title, [entry(*each) for each in own.items() if heading(prefix, each[0]) == title]
    else:
        yield prefix, [docstring(prefix, module), *(entry(*each) for each in own.items())]
    for name, value in values.items():
        if name not in own and value is not dn.nn:
            yield from sections(name, value)


def onnx_operators() -> str:
    text = (
        f"`dn.load` and `InferenceSession` read these {len(CONVERTERS)} operators, within "
        f"[these limits](onnx.md#operators): {', '.join(sorted(CONVERTERS, key=str.lower))}."
    )
    return textwrap.fill(text, 100)


def reference() -> str:
    found = dict(sections("dn", dn)) | dict(sections("nn", dn.nn))
    for module in (dunnock.onnx, dunnock.tables, dunnock.sklearn):
        found |= dict(sections(module.__name__, module))
    found["Other results"] = [entry(*each) for each in RESULTS.items()]
    found["ONNX operators"] = [onnx_operators()]
    found = {title: found[title] for title in [*FIRST, *found]}
    anchors = {title: title.lower().replace(" ", "-").replace(".", "") for title in found}
    contents = "\n".join(f"- [{title}](#{anchor})" for title, anchor in anchors.items())
    body = (part for title, paragraphs in found.items() for part in (f"## {title}", *paragraphs))
    return "\n\n".join([INTRODUCTION + "\n" + contents, *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
