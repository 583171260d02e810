"""The reader of `torch.export` programs. It needs no PyTorch, and runs nothing that is stored in the file."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from crosskern.errors import InputError
from crosskern.importers.model import Declared, Layer, Model
from crosskern.importers.torch.archive import Stored, load
from crosskern.importers.torch.calls import CONVERTERS
from crosskern.importers.torch.program import Meta, Program, parse
from crosskern.importers.torch.sizes import Constraints, readable
from crosskern.importers.torch.writes import Versions
from crosskern.ir.graph import Node
from crosskern.ops.basic import constant

__all__ = ["CONVERTERS", "FINAL", "as_model", "read", "read_program"]

FINAL = ".final"  # ends the name of an output that is changed after the call that made it
_GUARDS = "input shapes"
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError),
)


def read(path: Path) -> Model | None:
    try:
        return as_model(path, program) if (program := read_program(path)) else None
    except _DAMAGE:
        return None


def read_program(path: Path) -> Program | None:
    return parse(archive) if (archive := load(path)) else None


def as_model(path: Path, program: Program) -> Model:
    dynamic = program.constraints.dynamic
    versions = Versions(program.metas, dict.fromkeys(dynamic, _GUARDS))
    for call in program.calls:
        versions.add(call)
    layers = [Layer(name, "weight", (), (name,), _weight, facts={"stored": x}) for name, x in program.weights.items()]
    if dynamic:
        layers.append(Layer(_GUARDS, "guards", dynamic, (_GUARDS,), _guards, facts={"rules": program.constraints}))
    ends = {name: versions.read(name) for name in program.outputs}
    outputs = [name if ends[name] == name else name + FINAL for name in program.outputs]
    last = {name: versions.read(program.updates.get(name, name)) for name in program.weights}
    states = {name: update for name, update in last.items() if update != name}
    layers += versions.layers
    layers += [Layer(x + FINAL, "aten.alias", (end,), (x + FINAL,), _same) for x, end in ends.items() if end != x]
    _refuse_shared_state(program, states)
    declared = {name: Declared(meta.dtype, None) for name, meta in program.metas.items()}
    for name in program.inputs:
        declared[name] = replace(_traced_type(program.metas[name]), example_shape=program.example_shapes.get(name))
    # PyTorch can give the tensors of the outermost graph.
    visible = [*(name for name in program.metas if "/" not in name), *outputs]
    positions = {name: position for position, name in enumerate(visible)}
    return Model(
        path,
        layers,
        program.inputs,
        outputs,
        declared,
        states=states,
        positions=positions,
        assertions=versions.assertions,
        infer_results=partial(_infer_results, program.metas),
    )


def _traced_type(meta: Meta) -> Declared:
    return Declared(meta.dtype, tuple(map(readable, meta.sizes)))


def _infer_results(metas: Mapping[str, Meta], layer: Layer, operands: Sequence[Node | None]) -> dict[str, Declared]:
    """Returns the traced types of a layer's results. A later version of a tensor has a suffix on its name."""
    found = {name: metas.get(name) or metas.get(name.rpartition(".")[0]) for name in layer.outputs}
    return {name: _traced_type(meta) for name, meta in found.items() if meta}


def _weight(*, stored: Stored) -> Node:
    if stored.value is None:
        raise InputError(stored.fault)
    return constant(stored.value)


def _guards(*inputs: Node, rules: Constraints) -> Node:
    rules.check({name: x.shape for name, x in zip(rules.dynamic, inputs, strict=True)})
    return constant(True)


def _same(x: Node) -> Node:
    return x


def _refuse_shared_state(program: Program, states: Mapping[str, str]) -> None:
    used = {*program.outputs, *(ref.name for call in program.calls for ref in call.refs)}
    for name in states:
        for other, stored in program.weights.items():
            if other != name and other in used and stored.record == program.weights[name].record:
                raise InputError(f"it changes {name!r}, which shares memory with {other!r}; clone one of them")
