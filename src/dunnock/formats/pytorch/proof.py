"""The import's test of itself: the module and our graph, side by side on two small batches.

They must agree in both modes on the outputs, on the gradients of a random projection of those, and
on the buffers. The NumPy evaluator runs the graph, so nothing is compiled.
"""

from __future__ import annotations

import contextlib
import functools
import json
import pickle
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.autodiff.modes import reverse
from dunnock.formats.importing.values import Value
from dunnock.formats.pytorch.capture import ModuleCall
from dunnock.formats.pytorch.conditions import BATCH, Condition
from dunnock.formats.pytorch.draws import FixedDraws, with_fixed_draws
from dunnock.formats.pytorch.fingerprint import fingerprint
from dunnock.formats.pytorch.state import attributes, in_mode, named_tensors, preserved, torch
from dunnock.formats.pytorch.trials import resized, trial_sizes
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rebuild
from dunnock.graph.types import Array, Samples, Steps, require
from dunnock.network.blueprint import Blueprint
from dunnock.ops import control, leaves
from dunnock.ops.tensor import Tensor
from dunnock.runtime.native import cache

# Relative to the largest value, and to a gradient's norm. Rounding can move an input across a
# ReLU's kink, which changes a gradient far more than a value.
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 1e-2, 0.2
_NOISE = 1e-5  # A gradient that should be zero may be this share of the largest.
_MASK_SIZE = 1e9  # A value this large stands for infinity in a mask.
_GENERATORS = "the generators of Python and NumPy"  # Their key among a module's attributes.
_OTHER_SHAPES = "The import gives outputs of other shapes than the module."
_ADVICE = "Pass verify=False to import it as it was traced."


@dataclass(frozen=True)
class Imported:
    """A blueprint, and where the module has the axes of its outputs, layers and weights."""

    blueprint: Blueprint
    outputs: Sequence[Value]
    layers: Mapping[str, Value]
    weights: Mapping[str, Value]
    conditions: Sequence[Condition]
    has_half_precision: bool


class MismatchError(ValueError):
    """The module and the graph differ."""


def prove(call: ModuleCall, imported: Imported) -> list[str]:
    """Raises `ValueError` if they differ. Returns the names of sizes that also agree at 1.

    `torch.export` takes every size to be above 1, so only a run can tell whether a test such as
    `length > 1` changes the result, or is only a shortcut.
    """
    key = fingerprint(call, imported.blueprint, imported.conditions)
    if (remembered := cache.read(key)) is not None:
        return list(json.loads(remembered))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trials = trial_sizes(call, imported.conditions)
        _require_agreement(call, imported, trials)
        exempt = []
        for name in trials[0]:
            if not all(each.holds(trials[0] | {name: 1}) for each in imported.conditions):
                with contextlib.suppress(ValueError):
                    _require_agreement(call, imported, [trials[0] | {name: 1}])
                    exempt.append(name)
    cache.write(key, json.dumps(exempt).encode())
    return exempt


def _require_agreement(
    call: ModuleCall, imported: Imported, trials: Sequence[Mapping[str, int]]
) -> None:
    try:
        return _Comparison(call, imported, imported.blueprint.dtype).run(trials)
    except MismatchError as error:
        found = error
    # It may be rounding, as at a threshold or in an ill-conditioned step.
    with contextlib.suppress(ValueError):
        return _Comparison(call, imported, "float64").run(trials)
    try:  # Once more, to find the layer to name.
        _Comparison(call, imported, imported.blueprint.dtype, watches_layers=True).run(trials)
    except MismatchError as error:
        found = error
    raise ValueError(f"{found} {_ADVICE}")


@dataclass
class _Results:
    """One side's arrays by name, all laid out as our own tensors are."""

    outputs: dict[str, Any]
    gradients: dict[str, Any]
    layers: dict[str, Any]
    layer_gradients: dict[str, Any]


class _Comparison:
    def __init__(
        self, call: ModuleCall, imported: Imported, dtype: str, watches_layers: bool = False
    ) -> None:
        self._call, self._module, self._imported = call, call.module, imported
        same = dtype == imported.blueprint.dtype
        self._blueprint = imported.blueprint if same else imported.blueprint.with_dtype(dtype)
        self._dtype, self._generator = getattr(torch, dtype), torch.Generator().manual_seed(0)
        self._parts = dict(self._module.named_modules())
        self._layers = {
            path: y
            for path, y in imported.layers.items()
            if watches_layers and path in self._parts and y.tensor.is_float and not y.is_merged
        }
        self._names = [f"output {x!r}" if x else "output" for x in self._blueprint.output_names]
        self._graph = functools.cache(self._differentiated)

    def run(self, trials: Sequence[Mapping[str, int]]) -> None:
        with preserved(self._module, self._dtype):
            for x in self._module.parameters():  # Zeros, as LoRA starts with, would hide faults.
                if x.requires_grad and x.is_floating_point() and not x.any():
                    x.data.uniform_(0.01, 0.1, generator=self._generator)
            tensors = named_tensors(self._module)
            self._weights = {
                name: _array(tensors[name].permute(y.fixed)).astype(self._blueprint.dtype)
                for name, y in self._imported.weights.items()
            }
            for training in (True, False):
                with in_mode(self._module, training):
                    for sizes in trials:
                        self._step(sizes, training)

    def _step(self, sizes: Mapping[str, int], training: bool) -> None:
        inputs = resized(self._call, sizes, self._dtype, self._generator)
        buffers = {name: x.clone() for name, x in self._module.named_buffers()}
        before = _python_state(self._module)
        theirs, cotangents = self._run_module(inputs, sizes[BATCH])
        self._require_no_python_state(before, inputs)
        ours = self._run_graph(inputs, sizes[BATCH], training, theirs, cotangents)
        mode = "in training" if training else "in evaluation"
        if difference := self._difference(ours, theirs):
            raise MismatchError(f"The import differs from the module {mode}: {difference}.")
        # Evaluation changes no buffer of ours. If that matters, the second batch's outputs differ.
        for name, x in self._module.named_buffers() if training else ():
            if name in self._weights:
                kept, x = self._weights[name], x.permute(self._imported.weights[name].fixed)
            elif name in buffers and not name.endswith("num_batches_tracked"):
                kept = _array(buffers[name])
            else:
                continue
            if not self._is_close(kept, _array(x)):
                place = self._place(name.rpartition(".")[0])
                raise MismatchError(f"The import can't follow how {place} changes {name!r}.")

    def _require_no_python_state(self, before: Mapping[str, Any], inputs: Sequence[Any]) -> None:
        """A counter may change the result only after many steps, so no comparison would see it."""
        if (after := _python_state(self._module)) == before:
            return
        with preserved(self._module), FixedDraws():  # A value set only once is just a cache.
            self._call([x.clone() for x in inputs])
            again = _python_state(self._module)
        changing = [name for name in after if again.get(name) != after[name]]
        require(
            _GENERATORS not in changing,
            f"It draws from the generator of Python or NumPy. Use PyTorch's. {_ADVICE}",
        )
        if changing:
            name = changing[0]
            raise ValueError(
                f"Each call of {self._place(name.rpartition('.')[0])} changes {name!r}, which a "
                f"trace takes for a constant. Keep it in a buffer. {_ADVICE}"
            )

    def _run_module(self, inputs: Sequence[Any], samples: int) -> tuple[_Results, list[Any]]:
        results = _Results({}, {}, {}, {})
        sources = {name: x for name, x in self._module.named_parameters() if x.requires_grad}
        for argument, x in zip(self._call.arguments, inputs, strict=True):
            if x.is_floating_point():
                sources[f"input {argument.name}"] = x.requires_grad_()
        with self._watching(results, samples), FixedDraws():
            try:
                returned = self._call([x.clone() for x in inputs])
            except Exception as error:
                shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
                raise ValueError(f"It fails on a test batch {shapes}: {error} {_ADVICE}") from error
            pairs = zip(tree.leaves(returned), self._imported.outputs, strict=False)
            outputs = [_as_ours(y, like, samples) for y, like in pairs]
            if len(tree.leaves(returned)) != len(self._names) or any(y is None for y in outputs):
                raise MismatchError(_OTHER_SHAPES)
            results.outputs = dict(zip(self._names, map(_array, outputs), strict=True))
        cotangents = [  # Scaled, so that a large output can't hide a small one's gradient.
            torch.randn(y.shape, generator=self._generator, dtype=self._dtype) / (_largest(y) or 1)
            for y in results.outputs.values()
        ]
        # Which element a NaN maximum came from is a matter of convention.
        cotangents = [x.masked_fill(y.isnan(), 0) for x, y in zip(cotangents, outputs, strict=True)]
        moving = [n for n, y in enumerate(outputs) if y.requires_grad]
        try:
            with FixedDraws():
                found = torch.autograd.grad(
                    [outputs[n] for n in moving],
                    [*sources.values()],
                    [cotangents[n] for n in moving],
                    allow_unused=True,
                )
        except RuntimeError:  # PyTorch has no gradient either.
            return results, cotangents
        for (name, x), gradient in zip(sources.items(), found, strict=True):
            gradient = torch.zeros_like(x) if gradient is None else gradient.to_dense()
            like = self._imported.weights.get(name)
            results.gradients[name] = _array(gradient.permute(like.fixed) if like else gradient)
        return results, cotangents

    @contextlib.contextmanager
    def _watching(self, results: _Results, samples: int) -> Iterator[None]:
        def note(path: str, _: Any, __: Any, returned: Any) -> None:
            def keep(found: dict[str, Any], x: Any) -> None:
                if x is not None and (y := _as_ours(x, self._layers[path], samples)) is not None:
                    found.setdefault(path, []).append(_array(y))

            for y in tree.leaves(returned) if path not in results.layers else ():
                if isinstance(y, torch.Tensor):
                    keep(results.layers, y)
                    if y.requires_grad:
                        y.register_hook(functools.partial(keep, results.layer_gradients))

        with contextlib.ExitStack() as stack:
            for path in self._layers:
                stack.enter_context(
                    self._parts[path].register_forward_hook(functools.partial(note, path))
                )
            yield

    def _differentiated(self, training: bool) -> Graph:
        """(*inputs, *weights, *cotangents, *zeros) -> (*outputs, *layers, *gradients).

        Each watched layer has zeros added to it, whose gradient is that of the layer's output.
        """
        count, names = len(self._names), list(self._blueprint.layer_nodes)
        graph = control.bind(self._blueprint.graph, training=training, key=leaves.as_tensor(0))
        graph = with_fixed_draws(graph)
        watched = [count + names.index(path) for path in self._layers]
        zeros = {graph.outputs[n]: leaves.placeholder(graph.outputs[n].type) for n in watched}
        added = [zeros[graph.outputs[n]].node for n in watched]

        def build(node: Node, operands: list[Node]) -> Node:
            y = node.with_inputs(operands)
            return (Tensor(y) + zeros[node]).node if node in zeros and node.inputs else y

        graph = rebuild(graph, build)
        outputs = [*map(Tensor, graph.outputs[:count])]
        cotangents = [leaves.placeholder(y.type) for y in outputs]
        sources = [*map(Tensor, (*graph.inputs, *added))]
        found = reverse(outputs, sources, [x if x.is_float else None for x in cotangents])
        pairs = zip(sources, found, strict=True)
        gradients = [leaves.zeros_like(x) if each is None else each for x, each in pairs]
        return Graph(
            (*graph.inputs, *(x.node for x in (*cotangents, *zeros.values()))),
            (
                *graph.outputs[:count],
                *(graph.outputs[n] for n in watched),
                *(x.node for x in gradients),
            ),
            graph.updates if training else (),
        )

    def _run_graph(
        self,
        inputs: Sequence[Any],
        samples: int,
        training: bool,
        theirs: _Results,
        cotangents: Sequence[Any],
    ) -> _Results:
        graph, lengths, arrays = self._graph(training), {}, []
        for each, x, node in zip(self._call.arguments, inputs, graph.inputs, strict=False):
            arrays.append(_array(each.as_rows(x)))
            if isinstance(node.rows, Steps) and not node.rows.resizes:
                lengths[str(node.rows.source)] = np.full(samples, x.shape[each.time])
            if (name := f"input {each.name}") in theirs.gradients:
                theirs.gradients[name] = _array(each.as_rows(torch.tensor(theirs.gradients[name])))
        batch = Batch(samples, lengths)
        for y, node in zip(theirs.outputs.values(), graph.outputs, strict=False):
            if y.shape != batch.shape(node.shape):
                raise MismatchError(_OTHER_SHAPES)
        arrays += [*self._weights.values(), *map(_array, cotangents)]
        arrays += [np.zeros(batch.shape(node.shape)) for node in graph.inputs[len(arrays) :]]
        typed = [
            x.astype(node.dtype, copy=False) for x, node in zip(arrays, graph.inputs, strict=True)
        ]
        values = iter(evaluate(graph, batch, typed))
        sources = [*(f"input {each.name}" for each in self._call.arguments), *self._weights]
        outputs, layers, gradients, layer_gradients = (
            {name: next(values) for name in names}
            for names in (self._names, self._layers, sources, self._layers)
        )
        updated = dict(zip(graph.inputs, sources, strict=False))
        self._weights |= {updated[leaf]: next(values) for leaf, _ in graph.updates}
        return _Results(outputs, gradients, layers, layer_gradients)

    def _difference(self, ours: _Results, theirs: _Results) -> str | None:
        wrong = [x for x, y in theirs.outputs.items() if not self._is_close(ours.outputs[x], y)]
        if wrong:
            for path, y in ours.layers.items():
                if not any(self._is_close(y, each) for each in theirs.layers.get(path, [y])):
                    return f"the first result to differ is that of {self._place(path)}"
            return f"its own forward gives another {wrong[0]}"
        noise = _NOISE * max(map(_largest, theirs.gradients.values()), default=0)
        noise += torch.finfo(self._dtype).eps
        wrong = [
            name
            for name, gradient in theirs.gradients.items()
            if not self._is_close(ours.gradients.get(name, 0 * gradient), gradient, noise)
        ]
        if not wrong:
            return None
        last = ""  # Going backwards, the last layer to be given the right gradient.
        for path, y in reversed(ours.layer_gradients.items()):
            if not any(self._is_close(y, x, noise) for x in theirs.layer_gradients.get(path, [y])):
                return f"the gradients first differ in {self._place(last)}, or just before it"
            last = path
        owner = wrong[-1].rpartition(".")[0] or last
        return f"the gradient of {wrong[-1]!r} differs, in {self._place(owner)}"

    def _is_close(self, ours: Array, theirs: Array, noise: float | None = None) -> bool:
        """With `noise`, they are gradients, compared by norm. PyTorch's NaNs are skipped."""
        if ours.shape != theirs.shape:
            return False
        kind = np.result_type(ours, theirs, "float32")
        ours, theirs = ours.astype(kind, copy=False), theirs.astype(kind, copy=False)
        if not (finite := np.isfinite(theirs)).all():
            if (np.isinf(theirs) & (ours != theirs)).any():
                return False
            ours, theirs = ours[finite], theirs[finite]
        loose = _HALF_PRECISION_TOLERANCE * self._imported.has_half_precision
        if noise is None:
            tolerance = max(_VALUE_TOLERANCE, loose)
            return np.allclose(ours, theirs, tolerance, tolerance * _largest(theirs) + _NOISE / 10)
        allowed = max(_GRADIENT_TOLERANCE, loose) * np.linalg.norm(theirs)
        return bool(np.linalg.norm(ours - theirs) <= allowed + noise * theirs.size**0.5)

    def _place(self, path: str) -> str:
        while path not in self._parts:
            path = path.rpartition(".")[0]
        return f"{path!r} ({type(self._parts[path]).__name__})" if path else "its own forward"


def _array(x: Any) -> Array:
    x = x.detach().cpu().resolve_conj()
    array: Array = (x.float() if x.dtype == torch.bfloat16 else x).numpy().copy()
    return array


def _largest(x: Array) -> float:
    """The largest magnitude, leaving out NaN and masked entries."""
    sizes = np.abs(x if x.dtype.kind == "f" else x.astype(float))
    return float(sizes.max(initial=0, where=sizes < _MASK_SIZE))


def _as_ours(x: Any, like: Value, samples: int) -> Any:
    """One of the module's tensors, laid out as `like` is; or `None` if it has another shape."""
    shape = [
        samples if isinstance(n, Samples) else -1 if isinstance(n, Steps) else n for n in like.shape
    ]
    axes = [axis for axis in (like.batch, like.time, *like.fixed) if axis is not None]
    try:
        x = x.reshape(shape).permute(axes)
    except RuntimeError:
        return None
    x = x.expand(samples, *x.shape) if like.tensor.rows and like.batch is None else x
    return x if like.time is None else x.flatten(0, 1)


def _python_state(module: Any) -> dict[str, Any]:
    """What a trace takes for constants, by path: numbers, and scalar tensors that aren't stored."""
    stored = {*map(id, named_tensors(module).values())}
    state: dict[str, Any] = {_GENERATORS: pickle.dumps((random.getstate(), np.random.get_state()))}
    for path, x in attributes(module):
        is_plain_tensor = isinstance(x, torch.Tensor) and id(x) not in stored
        if isinstance(x, int | float | np.number) or (is_plain_tensor and x.numel() == 1):
            state[path] = repr(x.item() if is_plain_tensor else x)
    return state
