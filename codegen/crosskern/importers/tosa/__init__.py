"""The reader of TOSA 1.0. Integer operators give the same bits as Arm's reference model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.bodies import Body, all_supported, layers_of
from crosskern.importers.model import Converter, Declared, Layer, Model
from crosskern.importers.tosa import arithmetic, control, networks, tensors
from crosskern.importers.tosa.schema import DTYPES, SUPPORTED, Block, File, InvalidGraph, Operator, Tensor, parse
from crosskern.importers.tosa.validity import check
from crosskern.ir.dtypes import describe
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant

__all__ = ["CONVERTERS", "InvalidGraph", "read"]

CONVERTERS: dict[str, Converter] = arithmetic.CONVERTERS | control.CONVERTERS | networks.CONVERTERS | tensors.CONVERTERS


@dataclass(frozen=True, eq=False)
class _TypedLayer(Layer):
    """A layer that checks its results against the file, since a cut or a binding can change its operands."""

    results: Sequence[Tensor] = ()

    def convert(self, operands: Sequence[Node | None]) -> Sequence[Node]:
        nodes = super().convert(operands)
        for node, declared in zip(nodes, self.results, strict=True):
            if (node.dtype, node.shape) != (SUPPORTED[declared.type], declared.shape):
                raise InputError(f"it gives {describe(node.dtype, node.shape)}, but {declared.name!r} is {declared}")
        return nodes


def read(path: Path) -> Model | None:
    """Raises InvalidGraph for a graph that breaks TOSA's rules."""
    if not (file := parse(path.read_bytes())):
        return None
    if file.version[:2] != (1, 0):
        version = ".".join(map(str, file.version))
        raise InputError(f"it is TOSA {version}, and only 1.0 is supported; export it for that version")
    main = file.main
    for x in main.tensors.values():
        if x.is_unranked or (x.name in main.inputs and -1 in x.shape):
            raise InputError(f"dynamic shapes, as of {x.name!r}, are not supported; export it with fixed ones")
        if x.name in main.inputs and x.type not in DTYPES:
            raise InputError(f"inputs of {x.type}, such as {x.name!r}, are not supported")
    try:
        check(file)
    except InvalidGraph as error:
        raise InvalidGraph(f"it is not valid TOSA: {error}; mend what wrote it") from None
    layers, states = _with_variables(file)
    return Model(
        path,
        layers,
        inputs=main.inputs,
        outputs=main.outputs,
        declared={name: Declared(DTYPES.get(x.type), x.shape) for name, x in main.tensors.items()},
        states=states,
    )


def _with_variables(file: File) -> tuple[list[Layer], dict[str, str]]:
    """Makes the layers. Each write gives its variable a new version, and the last has the variable's own name.

    Gives the layers, and the last version for the first.
    """
    main = file.main
    operators = [op for op in main.operators if op.name != "VARIABLE" and op.outputs]
    variables = {name: x for name, x in main.tensors.items() if x.is_variable and name not in main.inputs}
    writes = Counter(name for op in operators for name in op.outputs if name in variables)

    def version(name: str) -> str:
        return f"{name} (with {writes[name]} write(s) to come)" if writes[name] else name

    states = {version(name): name for name in writes}
    layers = [
        Layer(name, "VARIABLE", (), (version(name),), partial(_initial, x) if x.type in SUPPORTED else None)
        for name, x in variables.items()
    ]
    for op in operators:
        inputs = tuple(map(version, op.inputs))
        writes -= Counter(op.outputs)
        layers.append(replace(_layer(op, main, file), inputs=inputs, outputs=tuple(map(version, op.outputs))))
    return layers, states


def _initial(variable: Tensor) -> Node:
    return constant(variable.stored if variable.data.size else np.zeros(variable.shape, DTYPES[variable.type]))


def _layer(op: Operator, block: Block, file: File) -> Layer:
    name = next(iter(op.outputs), "")
    used = [block.tensors.get(tensor) or file.main.tensors[tensor] for tensor in (*op.inputs, *op.outputs)]
    if obstacle := _obstacle(op, used, is_inner=block is not file.main):
        return Layer(name, obstacle, op.inputs, op.outputs, None)
    bodies = {key: _body(file.blocks[value], file) for key, value in op.attributes.items() if key.endswith("_graph")}
    results = used[len(op.inputs) :]
    return _TypedLayer(
        name,
        op.name,
        op.inputs,
        op.outputs,
        CONVERTERS.get(op.name) if all_supported(*bodies.values()) else None,
        lambda: {**op.attributes, **bodies},
        {"out": next(iter(results), None)},
        results,
        inner=partial(layers_of, *bodies.values()),
    )


def _obstacle(op: Operator, used: Sequence[Tensor], is_inner: bool) -> str:
    """Returns the operator's name with what rules this use of it out, or "" if nothing does."""
    if op.name == "CUSTOM":
        return f"CUSTOM {op.attributes['operator_name']}"
    if types := [x.type for x in used if x.type not in SUPPORTED]:
        return f"{op.name} of {types[0]}"
    return f"{op.name} of a variable in a branch or a loop" if is_inner and any(x.is_variable for x in used) else ""


def _body(block: Block, file: File) -> Body:
    return Body([_layer(op, block, file) for op in block.operators], block.inputs, block.outputs)
