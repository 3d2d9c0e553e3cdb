"""Converters for `skl2onnx.to_onnx`, which knows an estimator only by its exact class."""

from __future__ import annotations

import contextlib
import copy
import importlib
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from dunnock.sklearn.estimators import MLPClassifier, MLPRegressor
from dunnock.sklearn.tabular import TableClassifier, TableRegressor, column_names
from dunnock.system.extras import optional
from dunnock.tables.inputs import Category, Date, Encoding, Identity, Number
from dunnock.tables.matching import tidied
from dunnock.tables.schema import Schema

_CLASSIFIER_OPTIONS = {
    "zipmap": [True, False, "columns"],
    "output_class_labels": [False, True],
    "nocl": [True, False],
}


def register_converters() -> None:
    """If skl2onnx is installed. It has no way to find them later."""
    with contextlib.suppress(ImportError):
        register = importlib.import_module("skl2onnx").update_registered_converter
        shapes = importlib.import_module("skl2onnx.common.shape_calculator")
        theirs = importlib.import_module("skl2onnx.operator_converters.multilayer_perceptron")
        labels = shapes.calculate_linear_classifier_output_shapes
        values = shapes.calculate_linear_regressor_output_shapes
        for estimator, shape, converter, options in [
            (MLPClassifier, labels, theirs.convert_sklearn_mlp_classifier, _CLASSIFIER_OPTIONS),
            (MLPRegressor, values, partial(_convert_regressor, theirs), None),
            (TableClassifier, _table_shapes, _convert_table, _CLASSIFIER_OPTIONS),
            (TableRegressor, _table_shapes, _convert_table, None),
        ]:
            register(estimator, f"Dunnock{estimator.__name__}", shape, converter, options=options)


def _convert_regressor(theirs: Any, scope: Any, operator: Any, container: Any) -> None:
    """skl2onnx's converter lacks the exponential that ends a Poisson regression."""
    linear, logarithm = copy.copy(operator.raw_operator), scope.get_unique_variable_name("linear")
    last, linear.out_activation_ = linear.out_activation_, "identity"
    inner = SimpleNamespace(
        raw_operator=linear, inputs=operator.inputs, output_full_names=[logarithm]
    )
    theirs.convert_sklearn_mlp_regressor(scope, inner, container)
    kind = "Exp" if last == "exp" else "Identity"
    name = scope.get_unique_operator_name(kind)
    container.add_node(kind, [logarithm], operator.output_full_names, name=name)


def _table_shapes(operator: Any) -> None:
    types = importlib.import_module("skl2onnx.common.data_types")
    estimator, rows = operator.raw_operator, operator.inputs[0].get_first_dimension()
    width = len(Schema.of(estimator.model_).outputs)
    operator.outputs[-1].type = types.FloatTensorType([rows, width])
    if is_classifier(estimator):
        numbered = estimator.classes_.dtype.kind in "biuf"
        label = types.Int64TensorType if numbered else types.StringTensorType
        operator.outputs[0].type = label([rows])


def _convert_table(scope: Any, operator: Any, container: Any) -> None:
    estimator, graph = operator.raw_operator, _OnnxBuilder(scope, container)
    schema = Schema.of(estimator.model_)
    # skl2onnx gives an array as one input, and a DataFrame as one for each column.
    places = [(each, n) for each in operator.inputs for n in range(each.type.shape[1])]
    if len(places) != estimator.n_features_in_:
        raise ValueError(f"Expected {estimator.n_features_in_} columns, not {len(places)}.")
    columns = dict(zip(map(tidied, column_names(estimator)), places, strict=True))
    features = [
        part for each in schema.inputs for part in graph.features(each, *columns[each.name])
    ]
    outputs = graph.network(estimator.model_, graph.op("Concat", *features, axis=1))
    if is_classifier(estimator):
        logits = graph.op("Gather", outputs, estimator.class_outputs_.astype("int64"), axis=1)
        classes = estimator.classes_.astype(
            "int64" if estimator.classes_.dtype.kind in "biuf" else str
        )
        label = graph.op("Gather", classes, graph.op("ArgMax", logits, axis=1, keepdims=0))
        results = [label, graph.op("Softmax", logits, axis=1)]
    else:
        origins = np.array([getattr(target, "origin", 0) for target in schema.targets], "float32")
        results = [graph.op("Add", outputs, origins)]
    for result, name in zip(results, operator.output_full_names, strict=True):
        graph.add("Identity", [result], [name])


class _OnnxBuilder:
    """Adds nodes to the graph that skl2onnx is building."""

    def __init__(self, scope: Any, container: Any) -> None:
        self._scope, self._container = scope, container
        self._onnx = optional("onnx", extra="onnx")
        self._types = self._onnx.TensorProto
        self._opset = importlib.import_module("dunnock.formats.onnx.exports.model").OPSET

    def add(self, kind: str, inputs: Sequence[str], outputs: Sequence[str], **fields: Any) -> None:
        fields = {"op_version": self._opset, "name": self._name(kind)} | fields
        self._container.add_node(kind, list(inputs), list(outputs), **fields)

    def op(self, kind: str, *operands: Any, **fields: Any) -> str:
        inputs = [each if isinstance(each, str) else self._stored(each) for each in operands]
        self.add(kind, inputs, [output := self._name(kind.lower())], **fields)
        return output

    def network(self, model: Any, features: str) -> str:
        """Inline the model's own ONNX export under fresh names, and give its output's name."""
        with tempfile.TemporaryDirectory() as folder:
            bare = model.copy()
            bare.metadata = {}  # This graph applies the columns' origins itself.
            bare.save(path := Path(folder, "model.onnx"))
            graph = self._onnx.load(path).graph
        names = {"": "", graph.input[0].name: features}
        for tensor in graph.initializer:
            names[tensor.name] = self._stored(self._onnx.numpy_helper.to_array(tensor))
        for node in graph.node:
            names |= {name: self._name(node.op_type.lower()) for name in node.output}
            fields = {a.name: self._onnx.helper.get_attribute_value(a) for a in node.attribute}
            inputs, outputs = ([names[name] for name in side] for side in (node.input, node.output))
            self.add(node.op_type, inputs, outputs, **fields)
        return names[graph.output[0].name]

    def features(self, encoding: Encoding, source: Any, position: int) -> list[str]:
        """What `encoding.features` computes, from one column of an input."""
        column = self.op("Gather", source.full_name, np.array([position], "int64"), axis=1)
        kind = source.type.to_onnx_type().tensor_type.elem_type
        if isinstance(encoding, Date):
            raise ValueError(f"ONNX has no dates. Train with {encoding.name!r} as a number.")
        if isinstance(encoding, Number):
            values = self.op("Cast", column, to=self._types.DOUBLE)
            missing = self.op("IsNaN", values)
            values = self.op("Where", missing, np.array(encoding.fill), values)
            shifted = self._floats(self.op("Sub", values, np.array(encoding.origin)))
            return [shifted, self._floats(missing)] if encoding.flagged else [shifted]
        # As for `Identity`: 0 is a new label, 1 a missing one, and the labels count from 2.
        ids = self._ids(column, kind, encoding)
        if isinstance(encoding, Identity):
            return [self._floats(ids)]
        one_hot, shares = np.eye(encoding.width), encoding.shares
        gap = one_hot[-1] if encoding.width > len(encoding.labels) else shares
        rows = np.vstack([shares, gap, one_hot]).astype("float32")
        return [self.op("Flatten", self.op("Gather", rows, ids), axis=1)]

    def _ids(self, column: str, kind: int, encoding: Category | Identity) -> str:
        lookup = {"op_domain": "ai.onnx.ml", "op_version": 2, "default_int64": 0}
        ids = list(range(1, len(encoding.labels) + 2))
        if kind == self._types.STRING:
            keys = ["", *encoding.labels]
            return self.op("LabelEncoder", column, keys_strings=keys, values_int64s=ids, **lookup)
        truths = {"false": "0", "true": "1"}
        values = np.array([float(truths.get(label, label)) for label in encoding.labels])
        if len(set(values.astype("float32"))) < len(values):  # LabelEncoder's keys are float32.
            raise ValueError(f"The codes in {encoding.name!r} are too long. Give them as text.")
        column = self._floats(column)
        found = self.op(
            "LabelEncoder", column, keys_floats=values.tolist(), values_int64s=ids[1:], **lookup
        )
        return self.op("Where", self.op("IsNaN", column), np.array(1, "int64"), found)

    def _floats(self, name: str) -> str:
        return self.op("Cast", name, to=self._types.FLOAT)

    def _stored(self, array: Any) -> str:
        name, is_text = self._name("stored"), array.dtype.kind == "U"
        kind = self._onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        values = [text.encode() for text in array] if is_text else array.ravel().tolist()
        self._container.add_initializer(name, kind, list(array.shape), values)
        return name

    def _name(self, stem: str) -> str:
        return self._scope.get_unique_variable_name(stem)
