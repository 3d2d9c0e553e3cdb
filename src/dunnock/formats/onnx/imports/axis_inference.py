"""Candidates for the batch and time axes of a file's inputs, which ONNX doesn't mark."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dunnock.formats.onnx.imports.parsing import Port
from dunnock.graph.types import Array, require

Extents = tuple[int | str, ...]


@dataclass(frozen=True)
class Axes:
    extents: Extents
    batch: int | None = None

    @property
    def dynamic(self) -> list[int]:
        return [axis for axis, extent in enumerate(self.extents) if isinstance(extent, str)]

    @property
    def open(self) -> list[int]:
        """The dynamic axes other than the batch."""
        return [axis for axis in self.dynamic if axis != self.batch]

    @property
    def time(self) -> int | None:
        return self.open[0] if self.open else None

    @property
    def fixed(self) -> tuple[int, ...]:
        return tuple(a for a in range(len(self.extents)) if a not in (self.batch, self.time))

    def fixing(self, axes: Sequence[int], shape: Sequence[int]) -> Axes:
        extents = (shape[a] if a in axes else extent for a, extent in enumerate(self.extents))
        return replace(self, extents=tuple(extents))


@dataclass(frozen=True)
class Guess:
    inputs: Sequence[Axes]
    per_sample: bool = False  # Run a graph for a batch of 1 on each sample, as vmap would.

    @property
    def batch_size(self) -> int | None:
        """The file's fixed batch size, if the model lets that axis vary."""
        sizes = (x.extents[x.batch] for x in self.inputs if x.batch is not None)
        return next((size for size in sizes if isinstance(size, int)), None)

    @property
    def is_literal(self) -> bool:
        """Whether each whole input of the file is one sample."""
        return all(x.batch is None for x in self.inputs)

    @property
    def is_exact(self) -> bool:
        return not any(x.dynamic for x in self.inputs)


def guesses(
    ports: Sequence[Port], example: Mapping[str, Array] | None, recurrent: bool
) -> Iterator[Guess]:
    """The likeliest first. With an example, the later ones fix the time axes at its sizes."""
    shapes = [example[x.name].shape for x in ports] if example else []
    inputs: list[Axes] = []
    for x in ports:
        known = x.extents is not None or example
        require(known, f"The input {x.name!r} isn't a tensor with a shape. Pass an example=.")
        inputs.append(Axes(("",) * len(shapes[len(inputs)]) if x.extents is None else x.extents))
    found = [Guess(choice) for choice in _with_batches(inputs, recurrent)]
    if example:
        closed = [
            Guess([x.fixing(x.open, shape) for x, shape in zip(g.inputs, shapes, strict=True)])
            for g in found
        ]
        # Drop the candidate with a time axis and no batch axis: fixed shapes are likelier meant.
        found = [g for g in found[:-1] if any(x.open for x in g.inputs)] + closed
    possible = [g for g in found if all(len(x.open) <= 1 for x in g.inputs)]
    if not possible:
        port = max(zip(ports, inputs, strict=True), key=lambda pair: len(pair[1].dynamic))[0]
        raise ValueError(
            f"The input {port.name!r} has shape {port.extents}, but only a batch and a time axis "
            "may be dynamic. Pass an example= to fix the other sizes."
        )
    yield from possible


def _with_batches(inputs: Sequence[Axes], recurrent: bool) -> Iterator[list[Axes]]:
    """The batch is first, or second for a recurrent op, or else each input is one sample."""
    guide = max(inputs, key=lambda x: len(x.dynamic))
    for place in range(min(len(guide.extents), 1 + recurrent)):
        axis = guide.dynamic[place] if len(guide.dynamic) > 1 else place
        axes = [_matching(x, guide.extents[axis], axis, recurrent) for x in inputs]
        if guide.dynamic or None not in axes:
            yield [replace(x, batch=batch) for x, batch in zip(inputs, axes, strict=True)]
    yield list(inputs)


def _matching(x: Axes, extent: int | str, axis: int, recurrent: bool) -> int | None:
    # A recurrent op's states have the batch second, wherever its sequences have it.
    others = x.dynamic if isinstance(extent, str) else range(2 * recurrent)
    found = [a for a in (axis, *others) if x.extents[a : a + 1] == (extent,)]
    if isinstance(extent, str):  # Each input may have its own name for the batch.
        found += [axis] if axis in x.dynamic else x.dynamic
    return found[0] if found else None
