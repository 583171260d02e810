"""Writes the calls of users' C functions. Each C file is included by a unit, which has a function for each call.

So the compiler checks each call against the user's own prototype, and the functions may be static.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crosskern.emit import literals
from crosskern.ir.c_calls import Argument, CCall, Extent, Read, Written
from crosskern.ir.dtypes import C_TYPES, FLOAT64
from crosskern.ir.graph import Node
from crosskern.lowering.plan import Plan
from crosskern.plugins import CSource

HEADER = "custom/calls.h"


@dataclass(frozen=True)
class Wrapper:
    name: str
    parameters: str
    function: str
    arguments: str
    probes: str  # arguments on which the compiler checks that no number is changed


@dataclass(frozen=True)
class Unit:
    number: int
    source: CSource
    wrappers: Sequence[Wrapper]

    @property
    def path(self) -> str:
        return f"src/custom/calls_{self.number}.c"

    @property
    def included(self) -> str:
        return f"{self.number}/{self.source.files[0][0]}"

    @property
    def files(self) -> dict[str, bytes]:
        return {f"src/custom/{self.number}/{name}": content for name, content in self.source.files}


def units(plan: Plan) -> list[Unit]:
    """They are the same for every plan of one graph."""
    found: dict[CSource, dict[str, Wrapper]] = defaultdict(dict)
    for node in (store.node for store in plan.stores):
        if isinstance(kind := node.kind, CCall):
            found[kind.source][kind.name] = _wrapper(node, kind)
    ordered = enumerate(sorted(found, key=lambda source: source.digest))
    return [Unit(n, source, [found[source][name] for name in sorted(found[source])]) for n, source in ordered]


def _wrapper(node: Node, kind: CCall) -> Wrapper:
    sizes = (f"ptrdiff_t size_{n}" for n in range(len(kind.sizes)))
    operands = (f"const {C_TYPES[x.dtype]}* operand_{n}" for n, x in enumerate(node.operands))
    parameters = ", ".join([*sizes, *operands, f"{C_TYPES[node.dtype]}* result_0"])
    arguments, probes = (", ".join(map(_argument, own)) for own in (kind.arguments, map(_probe, kind.arguments)))
    return Wrapper(kind.name, parameters, kind.function, arguments, probes)


def _probe(argument: Argument) -> Argument:
    """A constant that fits the same parameters. Unlike 0.1, it fits a `float` exactly."""
    match argument:
        case Extent(most=most):
            return most
        case float():
            narrow = float(np.float32(argument)) if abs(argument) < 2**64 else 0.5
            return narrow if narrow.is_integer() == argument.is_integer() else 0.5
    return argument


def _argument(argument: Argument) -> str:
    match argument:
        case Extent(position):
            return f"size_{position}"
        case Read(position):
            return f"operand_{position}"
        case Written(dtype, offset):
            return f"({C_TYPES[dtype]}*)(result_0 + {offset})"
        case str():
            return literals.string(argument)
        case float():
            return literals.number(np.asarray(argument, FLOAT64))
        case int():
            return "INT64_MIN" if argument == -(2**63) else f"{argument:d}u" if argument >= 2**63 else f"{argument:d}"
    return "NULL"
