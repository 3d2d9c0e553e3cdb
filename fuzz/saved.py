"""Our own files, edited and given a correct checksum, so that only the readers' checks are left."""

import contextlib
import copy
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from golden import cases

from dunnock.formats import archive, serialize
from dunnock.graph.node import Node, Op
from dunnock.graph.types import DTYPES
from dunnock.ops.elementwise import DEFINITIONS
from fuzz.choices import Choices
from fuzz.contract import check_checkpoint, check_model

SEEDS = cases.FOLDER / "version-1"
MODELS = sorted(SEEDS.glob("model-*.safetensors"))
ODD = (None, True, False, 1.0, 1.5, float("nan"), float("inf"), 2**63, 10**400, "", [], {}, [1])


def model(choices: Choices, folder: Path) -> str:
    path, native = folder / "fuzzed.safetensors", choices.rarely(4)
    edits = [_graft, _graft, _graft, _expose, _edit_value, _edit_everywhere, _edit_array]
    _write_edited(choices, choices.one_of(MODELS), edits, path)
    return check_model(path, native=native)


def checkpoint(choices: Choices, folder: Path) -> str:
    path, kind = folder / "fuzzed.safetensors", choices.one_of(["trainer", "hessian_free"])
    edits = [_edit_value, _edit_value, _edit_everywhere, _edit_array]
    _write_edited(choices, SEEDS / f"{kind}.safetensors", edits, path)
    return check_checkpoint(path, getattr(cases, kind)("numpy", seed=0))


@functools.cache
def contents(seed: Path) -> tuple[str, str, dict[str, np.ndarray]]:
    with safetensors.safe_open(seed, "numpy") as file:
        header = file.metadata()
        arrays = {name: file.get_tensor(name) for name in sorted(file.keys())}
    return header["format"].removeprefix("dunnock "), header["description"], arrays


def _write_edited(choices: Choices, seed: Path, edits: list[Any], path: Path) -> None:
    kind, text, arrays = contents(seed)
    description, arrays = json.loads(text), dict(arrays)
    for _ in range(choices.one_of([1, 1, 2, 3, 6])):
        choices.one_of(edits)(choices, description, arrays)
    archive.write_archive(path, kind, description, arrays)
    data = path.read_bytes()
    path.write_bytes(choices.damaged(data) if choices.rarely(16) else data)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Every container and key in some JSON."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _other(choices: Choices, old: Any, places: list[tuple[Any, Any]]) -> Any:
    """Mostly a value of the same kind, which gets past the first checks."""
    if choices.rarely(5):
        return copy.copy(choices.one_of(ODD))
    if type(old) is int:
        return old + choices.one_of([-1, 1]) if choices.rarely(3) else choices.integer()
    if isinstance(old, bool):
        return not old
    if old is None or isinstance(old, float):
        return choices.integer()
    for words in (DTYPES, tuple(DEFINITIONS)):
        if old in words:
            return choices.one_of(words)
    if isinstance(old, str) and old.endswith("="):  # A constant's bytes.
        return choices.one_of("/+AgQf") * 2 + old[2:]
    alike = [each[key] for each, key in places if type(each[key]) is type(old)]
    return copy.deepcopy(choices.one_of(alike))


def _edit_value(choices: Choices, description: Any, _: Any = None) -> None:
    if not (places := list(_places(description))):
        return
    container, key = choices.one_of(places)
    if choices.rarely(8):
        del container[key]
    elif isinstance(container, list) and choices.rarely(8):
        container.insert(key, _other(choices, container[key], places))
    else:
        container[key] = _other(choices, container[key], places)


def _edit_everywhere(choices: Choices, description: Any, _: Any) -> None:
    """Change each copy of a field alike, so that the types still agree."""
    places = list(_places(description))
    if fields := [(each, key) for each, key in places if isinstance(each, dict)]:
        container, name = choices.one_of(fields)
        old = container[name]
        new = _other(choices, old, places)
        for each in [each for each, key in fields if key == name and each[key] == old]:
            each[name] = copy.deepcopy(new)


def _edit_array(choices: Choices, _: Any, arrays: dict[str, np.ndarray]) -> None:
    if not arrays:
        return
    name = choices.one_of(list(arrays))
    old = arrays.pop(name)
    with np.errstate(all="ignore"):
        fill = np.array(choices.one_of([np.nan, np.inf, 0.5, choices.integer()])).astype(old.dtype)
        shape = choices.one_of([old.shape, old.shape, (), (0,), (*old.shape, 2)])
        dtype = choices.one_of([old.dtype, old.dtype, "float16", "complex64", *DTYPES])
        new = np.full(shape, fill.real).astype(dtype)
    arrays |= choices.one_of([{name: new}, {name: new}, {}, {name: old, name + "2": old}])


@functools.cache
def _donors() -> list[list[str]]:
    """The seeds' nodes, by op."""
    by_op: dict[str, list[str]] = {}
    for seed in MODELS:
        for node in json.loads(contents(seed)[1])["graph"]["nodes"]:
            by_op.setdefault(node[0]["is"], []).append(json.dumps(node))
    return list(by_op.values())


def _expose(choices: Choices, description: Any, _: Any) -> None:
    """Make inner nodes outputs too, so that values which would be fused are also stored."""
    with contextlib.suppress(TypeError, LookupError, ZeroDivisionError):  # Broken by an edit.
        graph = description["graph"]
        inner = [choices.below(len(graph["nodes"])) for _ in range(3)]
        graph["outputs"] = [graph["outputs"][0], *inner]
        description |= {"outputs": [0, 1, 2, 3], "layers": []}


def _graft(choices: Choices, description: Any, _: Any) -> None:
    """Add an edited op, on any operands that its own rule accepts, and make it the output."""
    op, *operands = json.loads(choices.one_of(choices.one_of(_donors())))
    for _ in range(choices.below(3)):
        _edit_value(choices, op)
    rng = np.random.default_rng(choices.below(2**16))
    try:
        graph, nodes, decoded = description["graph"], list[Node](), serialize.decode(op, Op)
        for each, *numbers in graph["nodes"]:
            nodes.append(Node(serialize.decode(each, Op), *(nodes[n] for n in numbers)))
        _, *others = graph["outputs"]
    except Exception:  # An earlier edit broke it. Judging that is the contract's job.
        return
    if not nodes:
        return
    # The last node is favoured, so that grafts build on each other.
    for numbers in rng.integers(len(nodes) * 5 // 4, size=(200, len(operands))):
        numbers = np.minimum(numbers, len(nodes) - 1).tolist()
        with contextlib.suppress(ValueError, TypeError):
            Node(decoded, *(nodes[number] for number in numbers))
            graph["nodes"].append([op, *numbers])
            graph["outputs"] = [len(nodes), *others]
            return
