"""Turns a row that names an ONNX operator into a model of one ONNX node, and evaluates it with onnx's reference."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from crosskern.errors import InputError
from crosskern.importers import Binder, read_model, select
from crosskern.ir.dtypes import Array
from crosskern.ir.graph import Graph
from crosskern.optables import catalogue, cells
from crosskern.optables.data import is_inexact, rounded, wide
from crosskern.optables.outcomes import Unsupported
from crosskern.optables.rows import Row
from crosskern.optables.sheet import key
from crosskern.system.scratch import Scratch

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_TYPE_DEPENDENT = ("Cast", "BitCast", "QuantizeLinear", "DynamicQuantizeLinear", "QLinear")  # which must not widen
_ATTRIBUTE = onnx.AttributeProto


@dataclass(frozen=True)
class Node:
    schema: Any
    inputs: tuple[str, ...]  # "" is an absent one
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    constants: Mapping[str, Array]  # the inputs that only an attribute gives
    values: Mapping[int, Any]  # what attributes say that the row's own tensors hold, by position

    def feeds(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Maps the node's input names to the row's tensors."""
        return {f"input_{n}": x for n, x in enumerate(tensors) if x is not None}

    def is_default(self, attribute: str) -> bool:
        default = self.schema.attributes[attribute].default_value
        return bool(default.name) and self._attribute(attribute) == default

    def model(self, feeds: Mapping[str, Array]) -> onnx.ModelProto:
        node = helper.make_node(self.schema.name, self.inputs, self.outputs, self.schema.name)
        node.attribute.extend(map(self._attribute, self.attributes))
        graph = helper.make_graph(
            [node],
            self.schema.name,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in self.outputs if name],
            [numpy_helper.from_array(x, name) for name, x in self.constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.schema.since_version)])

    def _attribute(self, name: str) -> onnx.AttributeProto:
        kind, value = int(self.schema.attributes[name].type), self.attributes[name]
        forms: dict[int, Any] = {
            _ATTRIBUTE.FLOAT: float,
            _ATTRIBUTE.FLOATS: lambda values: list(map(float, cells.flattened(values))),
            _ATTRIBUTE.INTS: cells.flattened,
            _ATTRIBUTE.TENSOR: lambda values: numpy_helper.from_array(_array(cells.flattened(values), np.float32)),
        }
        try:
            return helper.make_attribute(name, forms.get(kind, lambda x: x)(value), attr_type=kind)
        except (TypeError, ValueError):
            wanted = _ATTRIBUTE.AttributeType.Name(kind).lower()
            raise InputError(f"the attribute {name} of {self.schema.name} takes {wanted}, not {value!r:.60}") from None


@cache
def _schemas() -> dict[str, Any]:
    """Returns the newest schema of each ONNX operator, by name."""
    return {s.name: s for s in onnx.defs.get_all_schemas() if not s.domain and not s.deprecated}


def unknown(name: str, cann_names: Iterable[str] = ()) -> Unsupported:
    owners = {"CANN": cann_names, "ONNX": _schemas()}
    alike = [f"{x} for {owner}'s operator" for owner, names in owners.items() for x in names if key(x) == key(name)]
    return Unsupported(
        f"{name} is not an operator of ONNX {onnx.__version__}, nor one of CANN's that crosskern supports; "
        f"write {', '.join([*alike, 'or the row' if alike else 'the row'])} with an api_name"
    )


def node_of(row: Row) -> Node:
    if not (schema := _schemas().get(row.operator)):
        raise unknown(row.operator, catalogue.operators() if find_spec("torch") else ())
    inputs = [f"input_{n}" if tensor else "" for n, tensor in enumerate(row.tensors)]
    formals = {key(formal.name): n for n, formal in enumerate(schema.inputs)}
    attributes, constants, values = {}, {}, {}
    for name, value in row.attributes.items():
        if name in schema.attributes:
            is_type = name in ("to", "dtype", "output_dtype") and isinstance(value, str)
            attributes[name] = _type_code(value) if is_type else value
        elif (n := formals.get(key(name))) is None:
            known = ", ".join([*schema.attributes, *(formal.name for formal in schema.inputs)])
            raise InputError(f"{schema.name} has no attribute or input {name!r}; it has {known}")
        elif n < len(inputs) and inputs[n]:
            values[n] = value
        else:
            inputs += [""] * (n + 1 - len(inputs))
            inputs[n], constants[name] = name, _constant(row, schema, n, value)
    outputs = ["" if x.is_absent else f"output_{n}" for n, x in enumerate(row.outputs)]
    outputs += [f"output_{n}" for n in range(len(outputs), attributes.get("num_outputs", schema.min_output))]
    if schema.name == "Split" and not any(inputs[1:]):
        attributes.setdefault("num_outputs", len(outputs))
    while inputs and not inputs[-1]:
        inputs.pop()
    return Node(schema, tuple(inputs), tuple(outputs), attributes, constants, values)


def _type_code(name: str) -> int:
    try:
        return helper.np_dtype_to_tensor_dtype(cells.dtype(name))
    except ValueError as error:
        raise InputError(str(error)) from None


def _array(value: Any, floats: Any) -> Array:
    if not all(map(cells.is_number, cells.flattened(value))):
        raise ValueError(f"{value!r:.60} is not made of numbers")
    array = np.array(value)
    return array.astype(floats) if array.dtype.kind == "f" and array.size else array


def _constant(row: Row, schema: Any, position: int, value: Any) -> Array:
    """Makes a constant input. Its type is that of a tensor under the same type constraint, or else the default."""
    formal = schema.inputs[position]
    try:
        array = _array(value, np.float32)
    except ValueError as error:
        raise InputError(f"the input {formal.name} of {schema.name}: {error}") from None
    shared = (
        x.dtype for x, other in zip(row.tensors, schema.inputs, strict=False) if x and other.type_str == formal.type_str
    )
    only = {"tensor(int64)": np.int64, "tensor(float)": np.float32}.get(formal.type_str)
    return np.array(value).astype(next(shared, only or array.dtype)).reshape(array.shape or ((1,) if only else ()))


def evaluate(node: Node, tensors: Sequence[Any]) -> tuple[list[Any], str]:
    """Returns the outputs, computed in float64 and rounded to their types, and the name of the reference."""
    from onnx.reference import ReferenceEvaluator  # a replay does without it

    op, feeds = node.schema.name, node.feeds(tensors)
    if op.startswith(_RANDOM):
        raise Unsupported(f"the result of {op} is random; judge it with the hooks golden and compare")
    try:
        typed = onnx.shape_inference.infer_shapes(node.model(feeds), check_type=True, strict_mode=True)
        codes = [output.type.tensor_type.elem_type for output in typed.graph.output]
        if is_widened := not op.startswith(_TYPE_DEPENDENT) and any(is_inexact(x.dtype) for x in feeds.values()):
            feeds = {name: x.astype(wide(x.dtype)) for name, x in feeds.items()}
            node = replace(node, constants={name: x.astype(wide(x.dtype)) for name, x in node.constants.items()})
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            values = ReferenceEvaluator(node.model(feeds)).run(None, feeds)
        results = (
            rounded(np.asarray(x), helper.tensor_dtype_to_np_dtype(t)) for x, t in zip(values, codes, strict=True)
        )
        title = "onnx.reference in float64" if is_widened else "onnx.reference"
        return [next(results) if name else None for name in node.outputs], title
    except (InputError, MemoryError):
        raise
    except Exception as error:  # onnx's have no base class of their own
        raise InputError(f"onnx cannot compute {op} for this row: {error.__cause__ or error}") from None


def graph_of(node: Node, tensors: Sequence[Any]) -> tuple[Graph, list[Array]]:
    """Returns the node's graph and its inputs. An ONNX tensor has no strides, so views are made dense."""
    feeds = {name: np.array(x, order="C") for name, x in node.feeds(tensors).items()}
    with Scratch() as folder:
        (path := folder / "model.onnx").write_bytes(node.model(feeds).SerializeToString())
        model = replace(read_model(path), path=Path(node.schema.name))
    if any(layer.unsupported for layer in model.layers):
        raise Unsupported(f"no code can be generated for the ONNX operator {node.schema.name}")
    return Binder(select(model)).convert([*feeds.values()]), [*feeds.values()]
