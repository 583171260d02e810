"""Splits a model file into parts, and writes a subset of them as a new file without the other parts' weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import onnx

from crosskern.errors import EnvironmentFailure, InputError
from crosskern.fuzzing.reducing.parts import Part, Writer
from crosskern.fuzzing.writers.graphdef import add_placeholder
from crosskern.importers import Model
from crosskern.importers.tensorflow.schema import GraphDef
from crosskern.ir.dtypes import Array
from crosskern.ir.traversal import postorder
from crosskern.runtimes.registry import reference_for


def _onnx(model: Model) -> tuple[list[Part], Writer]:
    proto = onnx.load(model.path, format="protobuf")
    graph, helper = proto.graph, onnx.helper

    def reads(node: onnx.NodeProto) -> tuple[str, ...]:
        """Returns a node's inputs, including the outer tensors that its subgraphs capture."""
        layer = next((model.producers[y] for y in node.output if y in model.producers), None)
        return tuple(filter(None, (*node.input, *(layer.inputs if layer else ()))))

    def shape_of(name: str, x: Array) -> list[int | str]:
        """The model's own inputs keep the names of their dimensions, which a suite may leave open."""
        stated = name in model.inputs and model.declared[name].shape
        return [n if own == "?" else own for own, n in zip(stated or x.shape, x.shape, strict=True)]

    def write(parts: Sequence[Part], inputs: Mapping[str, Array], outputs: Sequence[str]) -> bytes:
        read = {x for part in parts for x in part.inputs} - inputs.keys()
        cut = helper.make_graph(
            [graph.node[part.position] for part in parts],
            "reduced",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), shape_of(n, x))
                for n, x in inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [tensor for tensor in graph.initializer if tensor.name in read],
            sparse_initializer=[tensor for tensor in graph.sparse_initializer if tensor.values.name in read],
        )
        version = max(proto.ir_version, 4)  # the first in which weights need not be inputs
        made = helper.make_model(cut, ir_version=version, opset_imports=proto.opset_import, functions=proto.functions)
        found = {y.name: y for y in onnx.shape_inference.infer_shapes(made).graph.output}
        for y in made.graph.output:  # other tools want them typed
            y.CopyFrom(found[y.name])
        return bytes(made.SerializeToString())

    return [Part(x.op_type, reads(x), tuple(filter(None, x.output)), n) for n, x in enumerate(graph.node)], write


def _tflite(model: Model) -> tuple[list[Part], Writer]:
    from ai_edge_litert import schema_py_generated as schema

    from crosskern.fuzzing.writers.tflite import packed

    content = model.path.read_bytes()
    whole, names = schema.ModelT.InitFromPackedBuf(content), {n: name for name, n in model.positions.items()}
    main, operators = whole.subgraphs[0], {code: name for name, code in vars(schema.BuiltinOperator).items()}

    def numbers(stored: Any) -> list[int]:
        return [] if stored is None else list(map(int, stored))

    def part(position: int, op: Any) -> Part:
        code = whole.operatorCodes[op.opcodeIndex]
        inputs, outputs = (tuple(names[n] for n in numbers(side) if n >= 0) for side in (op.inputs, op.outputs))
        return Part(operators.get(max(code.builtinCode, code.deprecatedBuiltinCode), "?"), inputs, outputs, position)

    def write(parts: Sequence[Part], inputs: Mapping[str, Array], outputs: Sequence[str]) -> bytes:
        cut, graph, sides = schema.ModelT(), schema.SubGraphT(), ("inputs", "outputs", "intermediates")
        graph.operators = [copy(main.operators[part.position]) for part in parts]
        kept = sorted({n for op in graph.operators for side in sides for n in numbers(getattr(op, side))} - {-1})
        renumbered = {-1: -1} | {old: new for new, old in enumerate(kept)}
        for op in graph.operators:
            vars(op).update({side: [renumbered[n] for n in numbers(getattr(op, side))] for side in sides})
        graph.tensors = [copy(main.tensors[n]) for n in kept]
        graph.inputs, graph.outputs = ([renumbered[model.positions[x]] for x in end] for end in (inputs, outputs))
        for n, array in zip(graph.inputs, inputs.values(), strict=True):
            vars(graph.tensors[n]).update(shape=list(array.shape), shapeSignature=None, buffer=0)
        tables = [table for op in graph.operators for table in (op.builtinOptions, op.builtinOptions2) if table]
        calls = any("ubgraph" in field for table in tables for field in vars(table))
        cut.subgraphs, cut.buffers = [graph, *map(copy, whole.subgraphs[1:] if calls else ())], [schema.BufferT()]
        for subgraph in cut.subgraphs:
            subgraph.tensors = [*map(copy, subgraph.tensors)]
            subgraph.operators = [*map(copy, subgraph.operators or ())]
            for tensor in (tensor for tensor in subgraph.tensors if tensor.buffer):
                old, tensor.buffer = whole.buffers[tensor.buffer], len(cut.buffers)
                cut.buffers.append(new := schema.BufferT())
                new.data = np.frombuffer(content, np.uint8, old.size, old.offset) if old.offset > 1 else old.data
        # A runtime refuses a file that so much as lists an operator which it lacks.
        codes = sorted({op.opcodeIndex for subgraph in cut.subgraphs for op in subgraph.operators})
        for op in (op for subgraph in cut.subgraphs for op in subgraph.operators):
            op.opcodeIndex = codes.index(op.opcodeIndex)
        cut.version, cut.operatorCodes = whole.version, [whole.operatorCodes[n] for n in codes]
        return packed(cut)

    return [part(n, op) for n, op in enumerate(main.operators or ())], write


def _graphdef(model: Model) -> tuple[list[Part], Writer]:
    whole = GraphDef.FromString(model.path.read_bytes())
    positions = {node.name: n for n, node in enumerate(whole.node)}

    def reads(n: int) -> Iterator[str]:
        return (model.full_name(x) for x in whole.node[n].input if not x.startswith("^"))

    def part(n: int) -> Part:
        node = whole.node[n]
        layer = model.producers.get(f"{node.name}:0")
        return Part(node.op, tuple(reads(n)), layer.outputs if layer else (f"{node.name}:0",), n)

    def write(parts: Sequence[Part], inputs: Mapping[str, Array], outputs: Sequence[str]) -> bytes:
        cut, fed = GraphDef(), {name: name.removesuffix(":0").replace(":", "_") for name in inputs}
        cut.library.CopyFrom(whole.library)
        cut.versions.CopyFrom(whole.versions)
        for name, array in inputs.items():
            add_placeholder(cut, fed[name], array)
        for kept in parts:
            cut.node.append(whole.node[kept.position])
            cut.node[-1].input[:] = [fed.get(x, x) for x in kept.inputs]
        return bytes(cut.SerializeToString())

    order = postorder(range(len(whole.node)), lambda n: (positions[x.rpartition(":")[0]] for x in reads(n)))
    return list(map(part, order)), write


_FORMATS: dict[str, Callable[[Model], tuple[list[Part], Writer]]] = {
    ".onnx": _onnx,
    ".tflite": _tflite,
    ".pb": _graphdef,
}


def check_format(model: Model) -> None:
    path = model.path
    if path.suffix.lower() not in _FORMATS or path.name == "saved_model.pb":
        raise InputError(f"only ONNX, TFLite and GraphDef files can be reduced, not {path}; try `crosskern debug`")


def split_model(model: Model) -> tuple[list[Part], Writer]:
    """Returns the model's parts in topological order, and a function that writes a subset of them."""
    check_format(model)
    if lack := reference_for(model.path).missing_package:
        raise EnvironmentFailure(lack)
    return _FORMATS[model.path.suffix.lower()](model)
