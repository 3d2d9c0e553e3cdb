"""The Hessian-free trainer: single steps, whole runs and checkpoints."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.graph.types import positive
from dunnock.model.model import Model
from dunnock.system.interrupts import uninterrupted
from dunnock.training.checkpoints.contents import Saved, require_same_arrays, saved_count
from dunnock.training.diagnostics.not_finite import explained
from dunnock.training.fit.batches import Dataset, FromArrays
from dunnock.training.fit.epochs import Tallied
from dunnock.training.fit.learner import Learner
from dunnock.training.fit.loaders import Arguments
from dunnock.training.flat_loss import FlatLoss
from dunnock.training.hessian_free.newton_step import NewtonStep, newton_step
from dunnock.training.losses.penalties import Penalty
from dunnock.training.losses.scores import Score
from dunnock.training.metrics.naming import Metrics
from dunnock.training.metrics.tallies import Tally, Totals
from dunnock.training.problem import Problem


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
        settings: dict[str, Any] = {"model": model, "loss": loss, "penalty": penalty, "comm": comm}
        settings |= {"cg_iterations": cg_iterations, "curvature_samples": curvature_samples}
        problem = Problem(model, loss, penalty, comm)
        super().__init__(problem, settings, model.internals.weights.lock)
        self._loss = FlatLoss(problem)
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
        with self._problem.group.sharing_errors(), self._problem.lock(x, y, sample_weight):
            loss, step = self._propose((x, y, sample_weight))
            with uninterrupted():
                self._commit(step)
        return loss

    def _own_state(self) -> Saved:
        state = {"damping": self._damping, "updates": self._updates}
        return Saved(state, {"solution": self._solution})

    def _restorer(self, saved: Saved, *, repeats_call: bool) -> Callable[[], None]:
        solution, state = saved.arrays["solution"], saved.description
        require_same_arrays("state", self._own_state().arrays, {"solution": solution})
        damping, updates = float(state["damping"]), saved_count(state["updates"])
        if not 0 < damping < math.inf:
            raise ValueError(f"Its damping is {damping}.")

        def restore() -> None:
            self._damping, self._updates, self._solution = damping, updates, solution

        return restore

    def __setstate__(self, state: Any) -> None:
        if not isinstance(state, dict):
            HessianFree.__init__(self, **state[0])
            self._unpickle(*state[1:])
            return
        # 0.1.0 pickled its attributes, with the model, the loss and the penalty in an objective.
        make, (model, loss) = state.pop("_objective").__reduce__()
        sizes = {"cg_iterations": state["_limit"], "curvature_samples": state["_samples"]}
        HessianFree.__init__(self, model, loss, **make.keywords, **sizes)
        vars(self).update(state, _problem=self._problem, _evaluators=self._evaluators)

    def _propose(self, batch: Arguments) -> tuple[float, NewtonStep]:
        flat, weights = self._loss, self.model.get_flat()
        batch = self._problem.reader.checked(batch)
        value, gradient = flat.mean(flat.gradient, *batch, None)
        loss = float(value)
        if not math.isfinite(loss) or not np.isfinite(gradient).all():
            error = FloatingPointError(
                "The loss or its gradient is not finite, so nothing was changed."
            )
            stores = {"the weight": self.model.internals.weights}
            fed = flat.gradient.fed(*batch, None)
            raise explained(error, flat.gradient, fed, stores, self._problem)
        sample = self._curvature_sample(batch)
        with np.errstate(over="ignore", invalid="ignore"):  # Such a move is refused by its loss.
            return loss, newton_step(
                loss,
                gradient,
                lambda v: flat.mean(flat.gauss_newton_alone, *sample, None, v)[0],
                lambda move: float(flat.mean(flat.value, *batch, weights + move)[0]),
                self._damping,
                self._solution,
                self._limit,
            )

    def _curvature_sample(self, batch: Arguments) -> Arguments:
        """This rank's part of a draw from all the ranks' samples."""
        dataset, group = Dataset(self._problem, *batch), self._problem.group
        sizes = group.all_gather(dataset.size)
        total, offset = sum(sizes), sum(sizes[: group.rank])
        if total <= self._samples:
            return batch
        rng = np.random.default_rng([self.model.seed, 3, self._updates])
        drawn = np.sort(rng.choice(total, self._samples, replace=False)) - offset
        return dataset.take(drawn[(drawn >= 0) & (drawn < dataset.size)])

    def _commit(self, step: NewtonStep) -> None:
        self.model.set_flat(self.model.get_flat() + step.move)
        self._damping, self._solution = step.damping, step.solution
        self._updates += 1

    def _adjusted(self, batches: FromArrays) -> FromArrays:
        """Even batches, since a step fitted to a few left-over samples would undo the others."""
        count = batches.count
        size = math.ceil(len(batches.indices) / count)
        return dataclasses.replace(batches, batch_size=size, shuffle=batches.shuffle and count > 1)

    def _progress(self) -> dict[str, Any]:
        return {"damping": self._damping, "updates": self._updates}

    def _tallied(self, metrics: Metrics, *, accumulating: bool) -> Tallied:
        if accumulating:
            raise ValueError("HessianFree takes a batch of any size in parts. Use a larger one.")
        names = ["loss", *(name for name, _ in metrics), "damping", "cg_iterations"]
        totals, evaluate = Totals(names, self._step_lock), self._evaluator(metrics, divides=False)

        def step(*batch: Any) -> float:
            with self._problem.lock(*batch):
                loss, move = self._propose(batch)
                needed = metrics or self._problem.has_named_terms
                found = evaluate([batch], None, self._updates) if needed else {}
                terms = {n: x for n, x in found.items() if n not in (*names, "skipped")}
                found |= {"damping": self._damping, "cg_iterations": move.iterations}
                found["loss"] = loss - float(np.nansum([*terms.values()]))
                rows = np.array([(found[name], 1) for name in names])
                known = {n: np.array([x, 1]) for n, x in terms.items() if not math.isnan(x)}
                with uninterrupted():
                    self._commit(move)
                    totals.add(Tally(rows, known))
            return loss

        return Tallied(totals, step, lambda: self._updates)
