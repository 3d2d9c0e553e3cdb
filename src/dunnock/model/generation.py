"""Autoregressive decoding on a stream: sampling and beam search."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dunnock.graph import tree
from dunnock.graph.types import Array, positive, require
from dunnock.model.inference import Inference
from dunnock.ops.match import softmax_of, without_marks


class Steppable(Protocol):
    def __call__(self, x: Any) -> Any: ...
    def get_state(self) -> Any: ...
    def set_state(self, state: Any) -> None: ...


class Scores:
    """A stream, as a function from an id to the logits of the next."""

    def __init__(
        self, stream: Steppable, inference: Inference, inputs: Sequence[Any], output: str | None
    ) -> None:
        blueprint = inference.blueprint
        types = [inference.fields[blueprint.input_names.index(name)].type for name in inputs]
        require(
            len(types) == 1 and types[0].row_size == 1 and "int" in types[0].dtype,
            f"To generate, a stream must take just one id at each step, and not {types}.",
        )
        names = blueprint.output_names
        if output not in names and (output is not None or len(names) > 1):
            raise ValueError(f"Say which output has the logits: output= one of {names}.")
        self._number = names.index(output) if output else 0
        node = blueprint.output_nodes[self._number]
        require(
            len(node.type.row_shape) == 1, f"A step's logits are one vector, not a {node.type}."
        )
        self.stream, self.classes = stream, node.type.row_size
        self._id = np.zeros(types[0].row_shape, types[0].dtype)
        self._is_softmax = softmax_of(without_marks(node)) is not None

    def after(self, id_: int) -> Array:
        self._id[...] = id_
        output = self.stream(self._id)
        values = tree.leaves(output)[self._number].astype(float)
        if self._is_softmax:
            with np.errstate(divide="ignore"):
                values = np.log(values)
        if not math.isfinite(peak := values.max()):
            raise FloatingPointError(f"The model's largest logit is {peak}, so no id can follow.")
        shifted: Array = values - peak
        return shifted

    def begin(self, prompt: Any, steps: int, end: int | None) -> int:
        """Check the arguments, feed the stream all but the prompt's last id, and return that."""
        ids = np.asarray(prompt)
        if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
            raise ValueError(f"A prompt is a list of one or more ids, not {prompt!r}.")
        if not isinstance(steps, numbers.Integral) or steps < 0:
            raise ValueError(f"The number of steps is a whole number from 0, not {steps!r}.")
        if end is not None and end not in range(self.classes):
            raise ValueError(f"The end is an id below {self.classes}, not {end!r}.")
        if not np.array_equal(ids.astype(self._id.dtype), ids):
            raise ValueError(f"The prompt has an id that {self._id.dtype} can't hold.")
        for id_ in ids[:-1]:
            self.after(id_)
        return int(ids[-1])


def sample(
    scores: Scores,
    prompt: Any,
    steps: int,
    temperature: float,
    top_k: int | None,
    end: int | None,
    seed: Any,
) -> Array:
    if not 0 <= temperature < math.inf:
        raise ValueError(f"A temperature is 0 or more, not {temperature}.")
    kept = scores.classes if top_k is None else min(positive(top_k, "top_k"), scores.classes)
    rng, ids = np.random.default_rng(seed), [scores.begin(prompt, steps, end)]
    for _ in range(steps):
        logits = scores.after(ids[-1])
        if kept < scores.classes:
            logits[np.argpartition(-logits, kept)[kept:]] = -np.inf
        # The Gumbel-max trick: this argmax is a draw from the softmax.
        noisy = logits + temperature * rng.gumbel(size=len(logits)) if temperature else logits
        ids.append(int(noisy.argmax()))
        if ids[-1] == end:
            break
    return np.array(ids[1:], "int64")


@dataclass(frozen=True)
class _Beam:
    """`ids` begins with the prompt's last, and `state` is the stream's before the last of them."""

    ids: tuple[int, ...]
    log_probability: float
    state: Any
    has_ended: bool = False


def beam_search(
    scores: Scores, prompt: Any, steps: int, width: int, end: int | None, length_penalty: float
) -> list[tuple[Array, float]]:
    width, stream = positive(width, "The width"), scores.stream
    if not math.isfinite(length_penalty):
        raise ValueError(f"The length penalty is a finite number, not {length_penalty}.")

    def rank(beam: _Beam) -> float:
        return -beam.log_probability / math.pow(len(beam.ids) - 1, length_penalty)

    beams = [_Beam((scores.begin(prompt, steps, end),), 0.0, stream.get_state())]
    for _ in range(steps):
        candidates = [beam for beam in beams if beam.has_ended]
        if len(candidates) == len(beams):
            break
        for beam in (beam for beam in beams if not beam.has_ended):
            stream.set_state(beam.state)
            logits = scores.after(beam.ids[-1])
            totals = beam.log_probability + logits - np.log(np.exp(logits).sum())
            state = stream.get_state()
            best = np.argpartition(-logits, min(width, len(logits) - 1))[:width]
            candidates += [
                _Beam((*beam.ids, id_), float(totals[id_]), state, id_ == end)
                for id_ in sorted(best.tolist())
                if totals[id_] > -np.inf
            ]
        beams = sorted(candidates, key=rank)[:width]
    stream.set_state(beams[0].state)
    return [(np.array(beam.ids[1:], "int64"), beam.log_probability) for beam in beams]
