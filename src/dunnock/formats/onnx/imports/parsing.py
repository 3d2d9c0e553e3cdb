"""A file's graphs as plain objects. Small tensors are read lazily, and none is read twice."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.importing.calls import Initializer, Operator, require_few
from dunnock.formats.importing.element_types import dtype_of, is_narrow
from dunnock.formats.onnx import files
from dunnock.formats.onnx.files import onnx
from dunnock.formats.operators.table import CONVERTERS
from dunnock.graph.lazy import cached_property
from dunnock.graph.types import MAXIMUM_RANK, require

OLDEST_OPSET = 7
MAXIMUM_NODES = 20_000
_DEEPEST = 48  # Nested graphs and functions, which the importer handles by recursion.
_LARGE = 2**16  # Elements.
_DOMAINS = "", "ai.onnx.ml"
_RUNTIME = "com.microsoft"  # ONNX Runtime's own ops, for which the onnx package has no schemas.


@dataclass(frozen=True)
class Port:
    """A declared input or output. A dynamic extent is its name, which may be empty."""

    name: str
    element_type: int
    extents: tuple[int | str, ...] | None

    @classmethod
    def of(cls, declared: Any) -> Port:
        tensor = declared.type.tensor_type
        extents = tuple(
            n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else str(n.dim_param)
            for n in tensor.shape.dim
        )
        known = tensor.HasField("shape")
        return cls(str(declared.name), tensor.elem_type, extents if known else None)

    @property
    def dtype(self) -> str:
        require(self.element_type, f"The input {self.name!r} isn't a tensor.")
        return dtype_of(self.element_type)

    @cached_property
    def file_dtype(self) -> np.dtype[Any]:
        """The element type of the caller's arrays, which may be narrower than `dtype`."""
        return (
            files.numpy_type(self.element_type)
            if is_narrow(self.element_type)
            else np.dtype(self.dtype)
        )

    def require_fits(self, shape: Sequence[int]) -> None:
        extents = shape if self.extents is None else self.extents
        require(
            len(shape) == len(extents)
            and all(isinstance(a, str) or a == b for a, b in zip(extents, shape, strict=True)),
            f"Expected shape {extents} for the input {self.name!r}, got {tuple(shape)}.",
        )


class File:
    def __init__(self, source: Path | bytes) -> None:
        model = files.parse(source)
        self.arrays = files.Arrays(None if isinstance(source, bytes) else source)
        self.properties = {str(entry.key): str(entry.value) for entry in model.metadata_props}
        # Our own exports stay whole, since their notes hold a digest of the message.
        is_our_export = files.NOTES in self.properties
        large = {} if is_our_export else dict(self._read_large(model.graph.initializer))
        # Protobuf frees a field's memory only with its whole message.
        self.model = model = type(model).FromString(model.SerializeToString()) if large else model
        self.opsets = _opsets(model)
        opset, newest = self.opsets.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
        require(self.opsets, "It names no opset, so it may be truncated.")
        require(
            OLDEST_OPSET <= opset <= newest,
            f"Opset {opset} is not supported, only {OLDEST_OPSET} to {newest}.",
        )
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        require_few(self._inlined_size(model.graph.node, 0, {}))
        self.graph = OnnxGraph(model.graph, self, self.opsets, large)
        count = sum(1 for _ in self.graph.all_nodes())
        require(count <= MAXIMUM_NODES, f"It has more than {MAXIMUM_NODES:,} nodes.")
        self.ports = {x.name: x for x in map(Port.of, model.graph.input)}
        # The inputs that a caller must supply. The others have a stored default, or are weights.
        self.inputs = [x for x in self.ports.values() if x.name not in self.graph.stored]

    def _inlined_size(self, nodes: Sequence[Any], depth: int, known: dict[Any, int]) -> int:
        """The number of nodes after inlining every function call."""
        require(depth <= _DEEPEST, "Its functions call themselves, or are nested too deeply.")
        size = len(nodes)
        for node in nodes:
            bodies = (each.g.node for each in node.attribute if each.HasField("g"))
            size += sum(self._inlined_size(body, depth + 1, known) for body in bodies)
            if function := self.functions.get(key := (node.domain, node.op_type, node.overload)):
                if (key, depth) not in known:
                    known[key, depth] = self._inlined_size(function.node, depth + 1, known)
                size += known[key, depth]
        return size

    def _read_large(self, tensors: Sequence[Any]) -> Iterator[tuple[str, Initializer]]:
        """Large tensors are read now, and cleared, so that the message holds no second copy."""
        for tensor in tensors:
            if tensor.HasField("raw_data") and math.prod(tensor.dims[:MAXIMUM_RANK]) > _LARGE:
                with contextlib.suppress(ValueError):  # It is an error only if something needs it.
                    yield tensor.name, Initializer(str(tensor.name), self.arrays.read(tensor))
                    tensor.ClearField("raw_data")

    def require_supported(self, outputs: Sequence[str]) -> None:
        """Raise for the ops that `outputs` need and we lack, and say which outputs need none."""
        if unknown := self.graph.unsupported(outputs):
            others = self.graph.supported_outputs
            hint = f" The outputs {others} need none of them: ask for only those." if others else ""
            raise ValueError(f"These ops are not supported: {', '.join(unknown)}.{hint}")


def _opsets(owner: Any) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class OnnxGraph:
    def __init__(
        self,
        proto: Any,
        file: File,
        opsets: Mapping[str, int],
        read: Mapping[str, Initializer] | None = None,
    ) -> None:
        require(not proto.sparse_initializer, "Sparse initialisers are not supported.")
        self.file, self.opset = file, opsets.get("", OLDEST_OPSET)
        self.inputs = [str(x.name) for x in proto.input]
        self.outputs = [str(y.name) for y in proto.output]
        self.output_ports = [*map(Port.of, proto.output)]
        self.nodes = [OnnxNode(node, file, opsets) for node in proto.node]
        self.stored: dict[str, Any] = {}
        for tensor in proto.initializer:
            require(tensor.name not in self.stored, f"The tensor {tensor.name!r} is stored twice.")
            self.stored[tensor.name] = tensor
        self._read = dict(read or {})
        declared = {x.name: x.type.tensor_type.elem_type for x in proto.input}
        self.element_types = declared | {x.name: x.data_type for x in proto.initializer}

    def tensor(self, name: str) -> Initializer:
        if name not in self._read:
            self._read[name] = Initializer(str(name), self.file.arrays.read(self.stored[name]))
        return self._read[name]

    def part(
        self, nodes: Sequence[OnnxNode], tensors: Collection[str], outer: OnnxGraph | None = None
    ) -> OnnxGraph:
        """A graph of `nodes`, with those of `tensors` that this one or an `outer` one stores."""
        owners = {name: x for x in (outer, self) if x for name in tensors if name in x.stored}
        part = copy.copy(self)
        part.inputs, part.nodes = [], list(nodes)
        part._read = {name: owner.tensor(name) for name, owner in owners.items()}  # noqa: SLF001
        part.stored = {name: owner.stored[name] for name, owner in owners.items()}
        part.element_types = {name: tensor.data_type for name, tensor in part.stored.items()}
        return part

    def all_nodes(self) -> Iterator[OnnxNode]:
        """Its nodes, and those of the graphs inside them."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def needed(self, outputs: Collection[str]) -> tuple[list[OnnxNode], set[str]]:
        """The nodes that lead to `outputs`, in order, and the names that are read on the way."""
        wanted, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.operator.output):
                kept.append(node)
                wanted |= node.reads
        return kept[::-1], wanted

    def captured(self, outputs: Collection[str]) -> set[str]:
        """The names that `outputs` need from the graphs around this one."""
        nodes, read = self.needed(outputs)
        return read.difference(self.inputs, self.stored, *(node.operator.output for node in nodes))

    @cached_property
    def supported_outputs(self) -> list[str]:
        """The outputs that need only supported ops."""
        blocked = set[str]()
        for node in self.nodes:
            whole = all(body.supported_outputs == body.outputs for body in node.bodies.values())
            if not (whole and node.is_supported and blocked.isdisjoint(node.reads)):
                blocked.update(node.operator.output)
        return [name for name in self.outputs if name not in blocked]

    def unsupported(self, outputs: Collection[str]) -> list[str]:
        found = set()
        for node in self.needed(outputs)[0]:
            found |= set() if node.is_supported else {node.label}
            for body in node.bodies.values():
                found.update(body.unsupported(body.outputs))
        return sorted(found)


class OnnxNode:
    def __init__(self, proto: Any, file: File, opsets: Mapping[str, int]) -> None:
        self._proto, self._file, self._opsets = proto, file, opsets
        self.operator = Operator(str(proto.op_type), [*proto.input], [*proto.output])
        self.name, self._domain = str(proto.name), _domain(proto.domain)
        self.label = f"{self._domain}.{proto.op_type}".lstrip(".")
        self.bodies = {
            a.name: OnnxGraph(a.g, file, opsets) for a in proto.attribute if a.HasField("g")
        }
        inner = (body.captured(body.outputs) for body in self.bodies.values())
        self.reads: set[str] = set(proto.input).union(*inner) - {""}
        self._function = file.functions.get((proto.domain, proto.op_type, proto.overload))
        self.tensor = _tensor_in(proto) if proto.op_type == "Constant" else None

    @property
    def description(self) -> str:
        """Its name in error messages."""
        name = self.name or "".join(map(str, self.operator.output[:1]))
        return f"{self.operator.op_type} node {name!r}"

    @property
    def has_converter(self) -> bool:
        op_type = self.operator.op_type
        if self._domain == _RUNTIME:  # Some share a standard op's name, and not its meaning.
            return op_type in CONVERTERS and (op_type == "Gelu" or not onnx.defs.has(op_type))
        return self._domain in _DOMAINS and op_type in CONVERTERS

    @property
    def is_supported(self) -> bool:
        """Whether it has a converter, or a definition in other ops."""
        if self.has_converter or self._function:
            return True
        known = self._schema
        return bool(known and (known.has_function or known.has_context_dependent_function))

    @cached_property
    def _schema(self) -> Any:
        key = self.operator.op_type, self._opsets.get(self._domain, 0), self._domain
        known = isinstance(self._proto.op_type, str) and isinstance(self._proto.domain, str)
        return onnx.defs.get_schema(*key) if known and onnx.defs.has(*key) else None

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The attributes other than graphs, with strings decoded and tensors as arrays."""
        # ONNX Runtime's optimiser writes LayerNormalization in opsets from before ONNX had it.
        early = self.operator.op_type == "LayerNormalization" and not self._schema
        if self._domain != _RUNTIME and not early:
            self._require_schema()
        return {a.name: self._decoded(a) for a in self._proto.attribute if not a.HasField("g")}

    @cached_property
    def constant(self) -> Initializer | None:
        """The tensor that it gives, if it is a Constant."""
        if self.tensor is None or len(self.attributes) != 1:
            return None
        [array] = self.attributes.values()
        array = np.array(array, "float32") if isinstance(array, list) else array
        return Initializer(self.operator.output[0], array)

    def element_type(self, index: int, operands: Sequence[int | None]) -> int | None:
        """A result's element type, if an attribute gives it or the schema ties it to an operand."""
        for each in self._proto.attribute:
            if each.name in ("to", "output_dtype", "value"):
                return int(each.t.data_type if each.HasField("t") else each.i)
        if not (schema := self._schema):
            return None
        wanted = schema.outputs[min(index, len(schema.outputs) - 1)].type_str
        pairs = zip(schema.inputs, operands, strict=False)
        return next((code for formal, code in pairs if formal.type_str == wanted), None)

    def _decoded(self, attribute: Any) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            return [item.decode() for item in value]
        if attribute.type == attribute.TENSOR:
            return self._file.arrays.read(value)
        return value.decode() if attribute.type == attribute.STRING else value

    def _require_schema(self) -> None:
        schema, node, opset = self._schema, self._proto, self._opsets.get(self._domain)
        require(schema, f"Opset {opset} has no such op.")
        require(
            schema.min_input <= len(node.input) <= schema.max_input
            and schema.min_output <= len(node.output) <= schema.max_output,
            f"It can't have {len(node.input)} inputs and {len(node.output)} outputs.",
        )
        declared = schema.attributes
        for each in node.attribute:
            require(
                each.name in declared and each.type == int(declared[each.name].type),
                f"The attribute {each.name} is unknown in opset {opset}, or of the wrong type.",
            )

    def definition(self, types: Sequence[Any]) -> OnnxGraph:
        """The function that stands for this node, for inputs of these `TypeProto`s."""
        return self.own_function or self._defined([each.SerializeToString() for each in types])

    @cached_property
    def own_function(self) -> OnnxGraph | None:
        """Its function, if the file defines one. Cached, so that traces share its tensors."""
        return self._defined(()) if self._function else None

    def _defined(self, types: Sequence[bytes]) -> OnnxGraph:
        function, defaults = self._function, []
        if function is None:
            self._require_schema()
            function = self._standard_function(types)
            defaults = [each.default_value for each in self._schema.attributes.values()]
        given = {a.name: a for a in (*defaults, *function.attribute_proto, *self._proto.attribute)}
        graph = onnx.GraphProto(node=function.node)
        graph.input.extend(onnx.ValueInfoProto(name=name) for name in function.input)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
        _bind_attributes(graph, given)
        return OnnxGraph(graph, self._file, {**self._opsets, **_opsets(function)})

    def _standard_function(self, types: Sequence[bytes]) -> Any:
        schema, opset = self._schema, self._opsets[self._domain]
        if schema.has_context_dependent_function:
            version = max(v for v in schema.context_dependent_function_opset_versions if v <= opset)
            given = self._proto.SerializeToString(), list(types)
            try:
                data = schema.get_context_dependent_function_with_opset_version(version, *given)
            except onnx.shape_inference.InferenceError as error:
                raise ValueError(str(error)) from None
        else:
            version = max(v for v in schema.function_opset_versions if v <= opset)
            data = schema.get_function_with_opset_version(version)
        require(data, "ONNX doesn't define it for these inputs.")
        return onnx.FunctionProto.FromString(data)


def _tensor_in(constant: Any) -> Any:
    for each in constant.attribute:
        if each.name == "value" and each.HasField("t"):
            return each.t
        if each.name == "value_floats":
            return onnx.numpy_helper.from_array(np.array(each.floats, "float32"))
    return None


def _bind_attributes(graph: Any, given: Mapping[str, Any]) -> None:
    """Put the caller's attributes where a function's nodes refer to them."""
    for node in graph.node:
        for attribute in list(node.attribute):
            name, wanted = attribute.name, attribute.ref_attr_name
            if wanted in given and wanted:
                attribute.CopyFrom(given[wanted])
                attribute.name = name
            elif wanted:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind_attributes(attribute.g, given)
