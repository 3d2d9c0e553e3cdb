"""`.kan` files that dunnock wrote, with their node records edited."""

import copy
import functools
from pathlib import Path

import numpy as np

import dunnock as dn
from dunnock import nn
from dunnock.formats.kann import file
from dunnock.formats.kann.file import Code, Entry
from fuzz.choices import Choices
from fuzz.contract import check_model

_STEPS = dn.Input(2, sequence=True)
_NETWORKS = [
    ([nn.Dense(3), dn.relu, nn.Dropout(0.2), nn.LayerNorm(), nn.Dense(3), dn.softmax], dn.Input(3)),
    ([nn.Conv2d(2, 2), nn.MaxPool2d(2), nn.Flatten(), nn.Dense(2)], dn.Input((5, 5, 2))),
    ([nn.Conv1d(2, 2), nn.MaxPool1d(2), lambda x: x[:, ::-1].sum(1)], dn.Input((6, 2))),
    ([nn.RNN(2, learn_initial=True), nn.RNN(2), nn.MeanOverTime()], _STEPS),
    ([nn.GRU(2), nn.Last(), nn.Dense(2)], _STEPS),
    ([nn.LSTM(2), dn.sigmoid], _STEPS),
]


def model(choices: Choices, folder: Path) -> str:
    path, native = folder / "fuzzed.kan", choices.rarely(4)
    entries = copy.deepcopy(_seed(choices.below(len(_NETWORKS)), folder))
    for _ in range(choices.one_of([1, 1, 2, 3, 6])):
        choices.one_of([_edit, _edit, _insert])(choices, entries)
    for entry in entries:
        if entry.values is None or entry.values.shape != entry.shape:
            size = min(abs(np.prod(entry.shape, dtype=float)), 5000)
            entry.values = np.cos(np.arange(int(size)))
    contents = file.serialise(entries)
    path.write_bytes(choices.damaged(contents) if choices.rarely(8) else contents)
    return check_model(path, native=native)


@functools.cache
def _seed(number: int, folder: Path) -> list[Entry]:
    layers, declared = _NETWORKS[number]
    dn.Model(nn.Sequential(*layers), declared, seed=0).save(folder / "seed.kan")
    return file.parse((folder / "seed.kan").read_bytes())


def _operation(choices: Choices, first: int, before: int) -> Entry:
    """Any operation on the node `first`, with counts of operands and settings that suit it."""
    code = choices.one_of(list(Code))
    others = choices.one_of(file.OPERAND_COUNTS.get(code, (1,))[:3]) - 1
    operands = (first, *(choices.one_of([first, choices.below(before)]) for _ in range(others)))
    count = choices.one_of(file.AUX_COUNTS.get(code, (0,)))
    aux = tuple(choices.one_of([1, 1, 0, 2, choices.integer()]) for _ in range(count))
    return Entry(code, operands, aux, flags=choices.one_of([0, file.POOLING, file.SHARED_DRAW]))


def _edited(choices: Choices, numbers: tuple[int, ...], new: int) -> tuple[int, ...]:
    place = choices.below(len(numbers) + 1)
    return (*numbers[:place], *[new] * (not choices.rarely(6)), *numbers[place + 1 :])


def _edit(choices: Choices, entries: list[Entry]) -> None:
    index = choices.below(len(entries))
    entry, earlier = entries[index], choices.below(index + 1)
    match choices.below(8):
        case 0 | 1 if entry.code is None:
            entry.shape = _edited(choices, entry.shape, choices.integer())
        case 0:
            entry.aux = _edited(choices, entry.aux, choices.integer())
        case 1 | 2 if entry.code:
            entry.operands = _edited(choices, entry.operands, earlier)
        case 3:
            entry.flags ^= 1 << choices.below(5)
        case 4:
            entry.role, entry.label = choices.below(16), choices.integer()
        case 5:
            entry.pre = choices.one_of([earlier, None])
        case _:
            new = _operation(choices, entry.operands[0] if entry.operands else earlier, index or 1)
            new.role, new.pre, entries[index] = entry.role, entry.pre, new


def _insert(choices: Choices, entries: list[Entry]) -> None:
    """Put an operation after a node, which takes over that node's readers and its role."""
    index = choices.below(len(entries))
    for later in entries[index + 1 :]:
        later.operands = tuple(n + (n >= index) for n in later.operands)
        later.pre = later.pre and later.pre + (later.pre > index)
    new = _operation(choices, index, index + 1)
    new.role, entries[index].role = entries[index].role, 0
    entries.insert(index + 1, new)
