"""The Hessian-free trainer: single steps, whole runs and checkpoints."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.nn.layer import positive
from dunnock.nn.model import Model
from dunnock.ops.random import random_seed
from dunnock.runtime.interrupts import uninterrupted
from dunnock.training.batches import Arguments, Dataset, FromArrays
from dunnock.training.fitting import Tallied
from dunnock.training.identity import identity, require_same
from dunnock.training.learner import Learner
from dunnock.training.losses import Penalty
from dunnock.training.metrics import Metrics
from dunnock.training.newton_step import Step, newton_step
from dunnock.training.objective import Objective
from dunnock.training.run import Run, saved_count, under
from dunnock.training.scoring import Score


class HessianFree(Learner):
    """Trains `model` in place by truncated Gauss-Newton steps (Martens, 2010), in evaluation mode.

    A step takes the gradient on its whole batch, and the curvature on `curvature_samples` of it,
    drawn at random. It runs at most `cg_iterations` of conjugate gradients. `damping` is added to
    the matrix's diagonal, and adapts from this value.

    `fit` and `comm` are as for a `Trainer`. The history has each epoch's mean "damping" and
    "cg_iterations" too.
    """

    _default_batch_size = 2**31 - 1
    _checkpoint_kind = "Hessian-free checkpoint"

    def __init__(
        self,
        model: Model,
        loss: Score,
        *,
        damping: float = 1.0,
        cg_iterations: int = 100,
        curvature_samples: int = 1000,
        penalty: Penalty | Sequence[Penalty] | None = None,
        comm: Any = None,
    ) -> None:
        if not 0 < damping < math.inf:
            raise ValueError(f"The damping must be positive and finite, not {damping!r}.")
        self._objective = Objective(model, loss, penalty=penalty, comm=comm)
        super().__init__(self._objective._problem)
        self._limit = positive(cg_iterations, "cg_iterations")
        self._samples = positive(curvature_samples, "curvature_samples")
        self._damping, self._updates = float(damping), 0
        self._solution = np.zeros_like(model.get_flat())

    @property
    def damping(self) -> float:
        """The damping that the next step will use."""
        return self._damping

    @property
    def updates(self) -> int:
        """The number of steps so far."""
        return self._updates

    def step(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> float:
        """Make one step, and return the loss before it. The batch's loss never rises.

        A loss or gradient that is not finite raises `FloatingPointError`, and nothing changes.
        """
        with self._problem.team.together(), self._problem.lock(x, y, sample_weight):
            loss, step = self._propose((x, y, sample_weight))
            with uninterrupted():
                self._commit(step)
        return loss

    def _capture(self) -> tuple[dict[str, Any], dict[str, Array]]:
        with self.model._weights.lock:
            run, arrays = self._run.saved() if self._run else (None, {})
            arrays = _prefixed("run/", arrays) | _prefixed("weights/", self.model.get_weights())
            arrays["solution"] = self._solution
            state = {"damping": self._damping, "updates": self._updates, "seed": self.model.seed}
        return state | {"run": run, "model": identity(self.model._blueprint)}, arrays

    def _restore(self, state: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        weights, solution = under("weights/", arrays), arrays["solution"]
        ours = _outline(self.model._weights.arrays | {"the trainable part": self._solution})
        theirs = _outline(weights | {"the trainable part": solution})
        if wrong := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise ValueError(
                f"It is from another model: {wrong[0]!r} is {theirs.get(wrong[0], 'absent')}, "
                f"where this one's is {ours.get(wrong[0], 'absent')}."
            )
        require_same(self.model._blueprint, state.get("model", {}))
        saved, store = state["run"], self.model._weights
        run = Run.from_saved(saved, under("run/", arrays), store) if saved else None
        damping, updates = float(state["damping"]), saved_count(state["updates"])
        if not 0 < damping < math.inf:
            raise ValueError(f"Its damping is {damping}.")
        seed = random_seed(state["seed"])
        with self.model._weights.lock:
            self.model.set_weights(weights)
            self.model._reseed(seed)
            self._damping, self._updates = damping, updates
            self._solution, self._run = solution, run

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_evaluators": {}, "_problem": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _problem=state["_objective"]._problem)

    def _propose(self, batch: Arguments) -> tuple[float, Step]:
        objective, weights = self._objective, self.model.get_flat()
        x, y, sample_weight = batch = objective._read(batch)
        loss, gradient = objective.gradient(x, y, sample_weight=sample_weight)
        if not math.isfinite(loss) or not np.isfinite(gradient).all():
            raise FloatingPointError("The loss or its gradient is not finite. Nothing has changed.")
        sample = self._curvature_sample(batch)
        with np.errstate(over="ignore", invalid="ignore"):  # Such a move is refused by its loss.
            return loss, newton_step(
                loss,
                gradient,
                lambda v: objective._mean(objective._gauss_newton_alone, *sample, None, v)[0],
                lambda move: objective.value(x, y, at=weights + move, sample_weight=sample_weight),
                self._damping,
                self._solution,
                self._limit,
            )

    def _curvature_sample(self, batch: Arguments) -> Arguments:
        """This rank's part of a draw from all the ranks' samples."""
        dataset, team = Dataset(self._problem, *batch), self._problem.team
        total, offset = sum(team.gather(dataset.size)), team.offset(dataset.size)
        if total <= self._samples:
            return batch
        rng = np.random.default_rng([self.model.seed, 3, self._updates])
        drawn = np.sort(rng.choice(total, self._samples, replace=False)) - offset
        return dataset.take(drawn[(drawn >= 0) & (drawn < dataset.size)])

    def _commit(self, step: Step) -> None:
        self.model.set_flat(self.model.get_flat() + step.move)
        self._damping, self._solution = step.damping, step.solution
        self._updates += 1

    def _adjusted(self, batches: FromArrays) -> FromArrays:
        """Even batches, since a step fitted to a few left-over samples would undo the others."""
        count = batches.count or 1
        size = math.ceil(len(batches.indices) / count)
        return dataclasses.replace(batches, batch_size=size, shuffle=batches.shuffle and count > 1)

    def _tallied(self, metrics: Metrics) -> Tallied:
        names = ["loss", *(name for name, _ in metrics), "damping", "cg_iterations"]
        totals = np.zeros((len(names), 2))
        evaluate = self._evaluator(metrics, divides=False)

        def step(x: Any, y: Any, sample_weight: Any) -> None:
            with self._problem.lock(x, y, sample_weight):
                found = evaluate(x, y, sample_weight, None) if metrics else {}
                loss, move = self._propose((x, y, sample_weight))
                found |= {"loss": loss, "damping": self._damping, "cg_iterations": move.iterations}
                with uninterrupted():
                    self._commit(move)
                    totals[...] += [(found[name], 1) for name in names]

        return Tallied(names, totals, step, lambda: self._updates)


def _prefixed(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in named.items()}


def _outline(arrays: Mapping[str, Array]) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
