"""Recurrent layers over any cell, and the layers that reduce a sequence to one row."""

from __future__ import annotations

from typing import Any

from dunnock.graph import tree
from dunnock.graph.types import Samples, ShapeError, Steps, positive
from dunnock.network.directions import final_output
from dunnock.nn.basic import Net
from dunnock.nn.layer import Layer, sublayers
from dunnock.ops import arithmetic, leaves, scan, sequences, shapes
from dunnock.ops.tensor import Tensor


class Cell(Layer):
    """One step of a recurrent layer. A subclass defines `step`.

    `state_size` is the number of values in the state, or a tuple of them for a tuple state.
    """

    def __init__(self, state_size: int | tuple[int, ...], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.state_size = tree.map(lambda size: positive(size, "A state's size"), state_size)

    def step(self, state: Any, x: Any) -> tuple[Any, Any]:
        """`(next state, output)`, with a row for each sequence."""
        raise NotImplementedError(f"{type(self).__name__} must define step(state, x).")

    def forward(self, state: Any, x: Any) -> tuple[Any, Any]:
        return self.step(state, x)


class Recurrent(Layer):
    """Runs a cell along sequences, from zeros or, with `learn_initial`, a trained state."""

    def __init__(self, cell: Cell, *, learn_initial: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        if not isinstance(cell, Cell) or not hasattr(cell, "state_size"):
            raise TypeError(
                f"Recurrent takes an nn.Cell that has set its state_size, not {cell!r}."
            )
        self.cell, self.learn_initial = cell, learn_initial

    def forward(self, x: Any, state: Any = None, **options: Any) -> Any:
        return self.scan(x, state, **options)[0]

    def scan(
        self, x: Any, state: Any = None, *, reset: Tensor | None = None, reverse: bool = False
    ) -> tuple[Any, Any]:
        """`(outputs, final state)` for the sequences `x`, from `state` if one is given.

        `reset` is a sequence of flags. Before each step where one is set the state goes back to
        the layer's own initial state, and no gradient crosses.
        """
        for sequence in tree.leaves(x):
            sequences.layout_of(sequence, type(self).__name__)
        initial = self._initial()

        def step(state: Any, inputs: Any) -> tuple[Any, Any]:
            x, flags = inputs
            if flags is not None:
                flags = flags.reshape(flags.shape[0], 1)
                state = tree.map(lambda new, old: arithmetic.where(flags, new, old), initial, state)
            return self.cell(state, x)

        start = initial if state is None else self._checked(state)
        with self._entered():
            final, outputs = scan.scan(step, start, (x, reset), reverse=reverse)
        return outputs, final

    def generate(self, state: Any, steps: int | Tensor) -> tuple[Any, Any]:
        """`(outputs, final state)` of a cell that is given `None` for its input.

        `steps` is a number, or sequences whose lengths the outputs will have.
        """
        if not isinstance(steps, Tensor):
            rows = Samples() if state is None else tree.leaves(state)[0].shape[0]
            samples = rows if isinstance(rows, Samples) else Samples(rows)
            steps = leaves.Times(Steps(positive(steps, "The number of steps"), samples))()
        start = self._initial() if state is None else self._checked(state)
        with self._entered():
            final, outputs = scan.scan(lambda state, _: self.cell(state, None), start, steps)
        return outputs, final

    def _initial(self) -> Any:
        sizes = self.cell.state_size
        if not self.learn_initial:
            return tree.map(leaves.zeros, sizes)
        if isinstance(sizes, int):
            return self.weight("initial", sizes)
        numbered = enumerate(tree.leaves(sizes))
        return tree.refill(sizes, [self.weight(f"initial.{n}", size) for n, size in numbered])

    def _checked(self, state: Any) -> Any:
        state, sizes = tree.map(leaves.as_tensor, state), self.cell.state_size
        if [x.shape[-1:] for x in tree.leaves(state)] != [(size,) for size in tree.leaves(sizes)]:
            raise ShapeError(f"The cell's state has size {sizes}, but was given {state}.")
        return state


class Reverse(Layer):
    """Runs a layer from each sequence's end to its start. The outputs keep the inputs' order."""

    def __init__(self, layer: Net, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.layer = layer

    def forward(self, x: Tensor) -> Any:
        return _backwards(self.layer, x)


class Bidirectional(Layer):
    """The outputs of `forward`, beside those of `backward` in reverse. They may share layers."""

    def __init__(self, forward: Net, backward: Net, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.directions = forward, backward

    def forward(self, x: Tensor) -> Tensor:
        forward, backward = self.directions
        return shapes.concatenate([forward(x), _backwards(backward, x)], axis=-1)


@sublayers.register
def _by_direction(layer: Bidirectional) -> dict[str, Any]:
    return dict(zip(("forward", "backward"), layer.directions, strict=True))


def _backwards(layer: Net, x: Tensor) -> Any:
    if isinstance(layer, Recurrent) and type(layer).forward is Recurrent.forward:
        return layer(x, reverse=True)  # A reverse scan needs no reversed copies.
    return tree.map(sequences.reverse_steps, layer(sequences.reverse_steps(x)))


class Final(Layer):
    """What a recurrent layer gives after reading everything, in each of its directions."""

    def __init__(self, layer: Net, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.layer = layer

    def forward(self, x: Tensor) -> Any:
        return tree.map(lambda y: final_output(y, x), self.layer(x))


class Last(Layer):
    """Each sequence's last step; zeros for an empty one."""

    def forward(self, x: Tensor) -> Tensor:
        return sequences.last_step(x)


class MeanOverTime(Layer):
    """The mean of each sequence's steps; zeros for an empty one."""

    def forward(self, x: Tensor) -> Tensor:
        return sequences.mean_steps(x)


class SumOverTime(Layer):
    """The sum of each sequence's steps; zeros for an empty one."""

    def forward(self, x: Tensor) -> Tensor:
        return sequences.sum_steps(x)


class MaxOverTime(Layer):
    """The maximum of each feature over a sequence's steps; zeros for an empty one."""

    def forward(self, x: Tensor) -> Tensor:
        return sequences.max_steps(x)
