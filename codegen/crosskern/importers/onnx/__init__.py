"""The ONNX reader."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from crosskern.importers import custom
from crosskern.importers.bodies import Body, all_supported, layers_of
from crosskern.importers.model import Converter, Declared, Layer, Model
from crosskern.importers.onnx import (
    arithmetic,
    casts,
    classical,
    control,
    counting,
    functions,
    fused,
    indexing,
    language,
    legacy,
    networks,
    packed,
    pooling,
    qonnx,
    qoperators,
    quantised,
    random,
    recurrent,
    regions,
    sequences,
    signals,
    tensors,
    training,
)
from crosskern.importers.onnx.inference import infer_results
from crosskern.importers.onnx.maps import unzipped
from crosskern.importers.onnx.schema import ModelProto
from crosskern.importers.onnx.values import array, attribute, check_digests, declared_type
from crosskern.importers.protobuf import parse
from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.ops.basic import constant
from crosskern.ops.precision import in_float32

# These compute the narrow floats in float32. Their results have the type of the first operand, or of this one.
_COMPUTING = (
    arithmetic.CONVERTERS
    | networks.CONVERTERS
    | pooling.CONVERTERS
    | recurrent.CONVERTERS
    | indexing.CONVERTERS
    | regions.CONVERTERS
    | signals.CONVERTERS
)
_TYPED_BY = {"OneHot": 2, "Where": 1}

CONVERTERS: dict[str, Converter] = (
    {op: in_float32(converter, _TYPED_BY.get(op, 0)) for op, converter in _COMPUTING.items()}
    | arithmetic.MIXED
    | networks.MIXED
    | tensors.CONVERTERS
    | casts.CONVERTERS
    | counting.CONVERTERS
    | packed.CONVERTERS
    | training.CONVERTERS
    | quantised.CONVERTERS
    | language.CONVERTERS
    | qoperators.CONVERTERS
    | fused.CONVERTERS
    | random.CONVERTERS
    | qonnx.CONVERTERS
    | classical.CONVERTERS
    | control.CONVERTERS
    | sequences.CONVERTERS
    | functions.CONVERTERS
)
# By the opset that changed them. Other old operators differ from today's only in attributes, which are refused.
_BEFORE: dict[int, Mapping[str, Converter | None]] = {7: legacy.before_opset_7(CONVERTERS), 9: {"Scan": None}}
_NO_TENSOR = Declared(np.dtype(object), None, obstacle="not a tensor")


def read(path: Path) -> Model | None:
    proto = parse(ModelProto, path.read_bytes())
    if not (proto and proto.ir_version and proto.HasField("graph") and proto.opset_import):
        return None
    check_digests(_external(proto), path.parent)
    scope = _Scope(path.parent, _opsets(proto), {(f.domain, f.name, f.overload): f for f in proto.functions})
    graph, inputs = proto.graph, _inputs(proto.graph)
    declared = {value.name: declared_type(value.type) for value in (*graph.value_info, *graph.output, *inputs)}
    declared |= {value.name: _NO_TENSOR for value in inputs if not value.type.HasField("tensor_type")}
    declared |= {y.name: _NO_TENSOR for y in graph.output if y.type.ByteSize() and not y.type.HasField("tensor_type")}
    declared |= dict.fromkeys(unzipped(graph, path), Declared(FLOAT32, None))
    return Model(
        path,
        layers=replace(scope, declared=declared).layers(graph),
        inputs=[value.name for value in inputs],
        outputs=[value.name for value in graph.output],
        declared=declared,
        infer_results=partial(infer_results, {y: node for node in graph.node for y in node.output if y}, scope.opsets),
    )


@dataclass(frozen=True)
class _Scope:
    """Turns nodes into layers, given the opsets and the local functions that are in force."""

    folder: Path
    opsets: Mapping[str, int]
    local: Mapping[tuple[str, str, str], Any]  # the model's functions, by domain, name and overload
    declared: Mapping[str, Declared] = field(default_factory=dict)

    def layers(self, graph: Any) -> list[Layer]:
        stored = [
            Layer(t.name, "Constant", (), (t.name,), constant, partial(_stored, t, self.folder))
            for t in graph.initializer
        ]
        return [*stored, *(self.layer(node) for node in graph.node if node.output)]

    def layer(self, node: Any) -> Layer:
        domain = node.domain or "ai.onnx"
        op, opset = str(node.op_type) if domain == "ai.onnx" else f"{domain}.{node.op_type}", self.opsets.get(domain)
        converter, key = CONVERTERS.get(op), (node.domain, node.op_type, node.overload)
        if supplied := custom.find("onnx", op, is_built_in=bool(converter)):
            name = node.name or next(filter(None, node.output), "")
            attributes = partial(_attributes, node, self.folder)
            return custom.layer(supplied, name, op, node.input, node.output, attributes, self.declared)
        for changed, older in _BEFORE.items():
            if (opset or 0) < changed and op in older:
                op, converter = op if older[op] else f"{op} before opset {changed}", older[op]
        bodies = {entry.name: self.graph_body(entry.g) for entry in node.attribute if entry.HasField("g")}
        captured = tuple(dict.fromkeys(name for body in bodies.values() for name in body.captured))
        facts: dict[str, Any] = {"opset": opset, "output_count": len(node.output), "captured": captured}
        facts["has_first_output"] = bool(node.output[0])
        if domain == "com.microsoft":  # it has only one version, and QLinearSoftmax has an attribute of this name
            del facts["opset"]
        entries = node.attribute
        if op in functions.CONVERTERS:
            entries, facts = (), facts | {"node": node, "body_of": self.function_body}
        elif not converter and key in self.local and not bodies:
            # A function that calls itself does not find itself, and so is refused.
            others = replace(self, local={other: f for other, f in self.local.items() if other != key})
            bodies = {"body": others.function_body(self.local[key], node)}
            converter, entries, facts = functions.inline, (), {"node": node, **bodies}
        return Layer(
            node.name or next(filter(None, node.output), ""),
            op,
            (*node.input, *captured),
            tuple(node.output),
            converter if all_supported(*bodies.values()) else None,
            lambda: {entry.name: bodies.get(entry.name) or attribute(entry, self.folder) for entry in entries},
            facts,
            inner=partial(layers_of, *bodies.values()) if converter else tuple,
        )

    def graph_body(self, graph: Any) -> Body:
        return Body(self.layers(graph), [value.name for value in _inputs(graph)], [v.name for v in graph.output])

    def function_body(self, function: Any, call: Any) -> Body:
        scope = replace(self, opsets={**self.opsets, **_opsets(function)}, declared={})
        layers = [scope.layer(node) for node in functions.bound_nodes(function, call) if node.output]
        wanted = [name for name, given in zip(function.output, call.output, strict=False) if given]
        return Body(layers, function.input, wanted)


def _external(model: Any) -> Iterator[Any]:
    """Yields the tensors that are stored in other files, including those of attributes, subgraphs and functions."""
    graphs, nodes = [model.graph], [node for function in model.functions for node in function.node]
    while graphs or nodes:
        entries = [entry for node in nodes for entry in node.attribute]
        tensors = [*(x for graph in graphs for x in graph.initializer), *(entry.t for entry in entries)]
        yield from (tensor for tensor in tensors if tensor.data_location)
        nodes = [node for graph in graphs for node in graph.node]
        graphs = [entry.g for entry in entries if entry.HasField("g")]


def _opsets(proto: Any) -> dict[str, int]:
    return {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import}


def _inputs(graph: Any) -> list[Any]:
    """Returns a graph's real inputs. Old exporters list the weights among them too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _attributes(node: Any, folder: Path) -> dict[str, Any]:
    return {entry.name: attribute(entry, folder) for entry in node.attribute}


def _stored(tensor: Any, folder: Path) -> dict[str, Array]:
    return {"value": array(tensor, folder)}
