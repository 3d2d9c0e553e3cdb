"""The Hessian-free trainer: single steps, whole runs and checkpoints."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.archive import read_archive, write_archive
from dunnock.graph.types import Array
from dunnock.nn.layer import positive
from dunnock.nn.model import Model
from dunnock.ops.control import SampleError
from dunnock.ops.random import random_seed
from dunnock.runtime.files import PathLike
from dunnock.training.batches import Arguments, Dataset, FromArrays, FromFunction, sources
from dunnock.training.evaluation import Evaluator, figures
from dunnock.training.fitting import OnEpoch, _bar, _uninterrupted
from dunnock.training.history import History
from dunnock.training.losses import Penalty
from dunnock.training.metrics import Metrics, resolve
from dunnock.training.newton_step import Step, newton_step
from dunnock.training.objective import Objective
from dunnock.training.run import Run, under
from dunnock.training.scoring import Score

_KIND = "Hessian-free checkpoint"


class HessianFree:
    """Trains `model` in place by truncated Gauss-Newton steps (Martens, 2010), in evaluation mode.

    A step takes the gradient on its whole batch, and the curvature on `curvature_samples` of it,
    drawn at random. It runs at most `cg_iterations` of conjugate gradients. `damping` is added to
    the matrix's diagonal, and adapts from this value.
    """

    def __init__(
        self,
        model: Model,
        loss: Score,
        *,
        damping: float = 1.0,
        cg_iterations: int = 100,
        curvature_samples: int = 1000,
        penalty: Penalty | Sequence[Penalty] | None = None,
    ) -> None:
        if not 0 < damping < math.inf:
            raise ValueError(f"The damping must be positive and finite, not {damping!r}.")
        self._objective = Objective(model, loss, penalty=penalty)
        self._limit = positive(cg_iterations, "cg_iterations")
        self._samples = positive(curvature_samples, "curvature_samples")
        self._damping, self._updates = float(damping), 0
        self._solution = np.zeros_like(model.get_flat())
        self._evaluators: dict[Metrics, Evaluator] = {}
        self._run: Run | None = None

    @property
    def model(self) -> Model:
        return self._objective.model

    @property
    def damping(self) -> float:
        """The damping that the next step will use."""
        return self._damping

    @property
    def updates(self) -> int:
        """The number of steps so far."""
        return self._updates

    @property
    def history(self) -> History:
        """The history of the latest run, even one that was interrupted."""
        return copy.deepcopy(self._run.history) if self._run else History()

    def step(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> float:
        """Make one step, and return the loss before it. The batch's loss never rises.

        A loss or gradient that is not finite raises `FloatingPointError`, and nothing changes.
        """
        with self.model._weights.lock:
            loss, step = self._propose((x, y, sample_weight))
            with _uninterrupted():
                self._commit(step)
        return loss

    def evaluate(
        self, x: Any, y: Any = None, *, metrics: Any = (), sample_weight: Any = None
    ) -> dict[str, float]:
        """The loss and the metrics over a whole data set."""
        return self._evaluate((x, y, sample_weight), resolve(metrics))

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = 1,
        batch_size: int | None = None,
        sample_weight: Any = None,
        validation: Any = None,
        patience: int | None = None,
        metrics: Any = (),
        on_epoch: OnEpoch | None = None,
        checkpoint: PathLike | None = None,
        progress: bool = True,
    ) -> History:
        """As `Trainer.fit`, except that batches should be large: by default, all the data.

        The history also has each epoch's mean "damping" and "cg_iterations".
        """
        limit = math.inf if epochs is None else 0 if epochs == 0 else positive(epochs, "epochs")
        if patience:
            positive(patience, "The patience")
        chosen = resolve(metrics)
        batches, held_out = self._sources((x, y, sample_weight), validation, batch_size)
        run = self._begin(batches, chosen, checkpoint)

        def save() -> None:
            if checkpoint is not None:
                self.checkpoint(checkpoint)

        try:
            while run.history.epochs < limit and not run.out_of_patience(patience):
                title = f"Epoch {run.history.epochs + 1}" + (f"/{epochs}" if epochs else "")
                with _bar(title, self._updates - run.epoch_start, batches.count, progress) as bar:
                    self._finish_epoch(run, batches, chosen, bar)
                    found = self._record(run, held_out, chosen, keep_best=patience is not None)
                    if bar is not None:
                        bar.set_postfix(found)
                save()
                if on_epoch is not None and on_epoch(run.history.epochs, found):
                    break
        except KeyboardInterrupt:
            save()
            if epochs is not None:
                raise
        if patience is not None:
            self.model.set_weights(run.best_weights)
        return self.history

    def checkpoint(self, path: PathLike) -> None:
        """Save the weights, the damping, the warm start and the progress of `fit`, atomically."""
        with self.model._weights.lock:
            run, arrays = self._run.saved() if self._run else (None, {})
            arrays = _prefixed("run/", arrays) | _prefixed("weights/", self.model.get_weights())
            arrays["solution"] = self._solution
            state = {"damping": self._damping, "updates": self._updates, "seed": self.model.seed}
        write_archive(path, _KIND, state | {"run": run}, arrays)

    def restore(self, path: PathLike) -> None:
        """Load a checkpoint of the same network, and take its seed."""
        with read_archive(path, _KIND) as (state, arrays):
            weights, solution = under("weights/", arrays), arrays["solution"]
            ours = _outline(self.model._weights.arrays | {"the trainable part": self._solution})
            theirs = _outline(weights | {"the trainable part": solution})
            if wrong := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
                raise ValueError(
                    f"It is from another model: {wrong[0]!r} is {theirs.get(wrong[0], 'absent')}, "
                    f"where this one's is {ours.get(wrong[0], 'absent')}."
                )
            run = Run.from_saved(state["run"], under("run/", arrays)) if state["run"] else None
            damping, updates = float(state["damping"]), int(state["updates"])
            seed = random_seed(state["seed"])
        with self.model._weights.lock:
            self.model.set_weights(weights)
            self.model._reseed(seed)
            self._damping, self._updates, self._solution, self._run = (
                damping,
                updates,
                solution,
                run,
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_evaluators": {}}

    def _propose(self, batch: Arguments) -> tuple[float, Step]:
        objective, weights = self._objective, self.model.get_flat()
        x, y, sample_weight = batch = objective._read(batch)
        loss, gradient = objective.gradient(x, y, sample_weight=sample_weight)
        if not math.isfinite(loss) or not np.isfinite(gradient).all():
            raise FloatingPointError("The loss or its gradient is not finite. Nothing has changed.")
        dataset, sample = Dataset(objective._problem, *batch), batch
        if dataset.size > self._samples:
            rng = np.random.default_rng([self.model.seed, 3, self._updates])
            sample = dataset.take(np.sort(rng.choice(dataset.size, self._samples, replace=False)))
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

    def _commit(self, step: Step) -> None:
        self.model.set_flat(self.model.get_flat() + step.move)
        self._damping, self._solution = step.damping, step.solution
        self._updates += 1

    def _evaluate(self, data: Arguments, metrics: Metrics) -> dict[str, float]:
        if metrics not in self._evaluators:
            self._evaluators[metrics] = Evaluator(self._objective._problem, metrics)
        return self._evaluators[metrics](*data, None)

    def _sources(
        self, data: Arguments, validation: Any, batch_size: int | None
    ) -> tuple[FromArrays | FromFunction, Arguments | None]:
        largest = np.iinfo(np.int32).max if batch_size is None else batch_size
        batches, held_out = sources(
            self._objective._problem, data, validation, largest, True, False
        )
        if isinstance(batches, FromArrays) and batches.count:
            # Evenly, since a whole step fitted to a few left-over samples would undo the others.
            size = math.ceil(len(batches.indices) / batches.count)
            batches = dataclasses.replace(batches, batch_size=size, shuffle=batches.count > 1)
        return batches, held_out

    def _begin(
        self, batches: FromArrays | FromFunction, metrics: Metrics, checkpoint: PathLike | None
    ) -> Run:
        names = ["loss", *(name for name, _ in metrics), "damping", "cg_iterations"]
        settings: dict[str, Any] = {"figures": names}
        if isinstance(batches, FromArrays):
            settings |= {"samples": len(batches.indices), "batch size": batches.batch_size}
        run = Run(settings, History(), self._updates, np.zeros((len(names), 2)))
        if checkpoint is not None and Path(checkpoint).exists():
            self.restore(checkpoint)
            resumed = self._run or dataclasses.replace(run, epoch_start=self._updates)
            if resumed.settings == settings:
                run = resumed
            elif resumed.epoch_start == self._updates:
                run = dataclasses.replace(resumed, settings=settings, totals=run.totals)
            else:
                raise ValueError(
                    f"The checkpoint is from the middle of an epoch with {resumed.settings}, not "
                    f"{settings}. Finish that epoch as it began, or give another path."
                )
        elif checkpoint is not None and not Path(checkpoint).parent.is_dir():
            raise FileNotFoundError(f"There is no folder for the checkpoint {checkpoint}.")
        self._run = run
        return run

    def _finish_epoch(
        self, run: Run, batches: FromArrays | FromFunction, metrics: Metrics, bar: Any
    ) -> None:
        names = run.settings["figures"]
        rng = np.random.default_rng([self.model.seed, 2, run.epoch_start])
        for batch, samples in batches.epoch(rng, self._updates - run.epoch_start):
            with self.model._weights.lock:
                try:
                    found = self._evaluate(batch, metrics) if metrics else {}
                    loss, step = self._propose(batch)
                except SampleError as error:
                    if samples is None or error.sample is None:
                        raise
                    raise SampleError(error.cause, int(samples[error.sample]), error.step) from None
                found |= {"loss": loss, "damping": self._damping, "cg_iterations": step.iterations}
                with _uninterrupted():
                    self._commit(step)
                    run.totals += [(found[name], 1) for name in names]
            if bar is not None:
                bar.set_postfix(figures(names, run.totals), refresh=False)
                bar.update()
        if self._updates == run.epoch_start:
            raise ValueError("The function gave no batches. It must make them anew at each call.")

    def _record(
        self, run: Run, held_out: Arguments | None, metrics: Metrics, *, keep_best: bool
    ) -> dict[str, float]:
        found = figures(run.settings["figures"], run.totals)
        if held_out:
            found |= _prefixed("validation_", self._evaluate(held_out, metrics))
        loss = found.get("validation_loss", found["loss"])
        with _uninterrupted():
            run.history._append(found)
            if loss < run.best_loss:
                run.history.best_epoch, run.best_loss = run.history.epochs, loss
                run.best_weights = self.model.get_weights() if keep_best else {}
            run.epoch_start, run.totals[...] = self._updates, 0
        return found


def _prefixed(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in named.items()}


def _outline(arrays: Mapping[str, Array]) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
