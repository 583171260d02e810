"""Converts `while_loop`, `scan` and `map`. Their graphs take what is carried, then the rows, and then the others."""

from collections.abc import Sequence
from typing import Any

from crosskern.errors import InputError
from crosskern.importers.bodies import Body
from crosskern.importers.loops import While, converted, while_loop
from crosskern.importers.torch.arithmetic import truth
from crosskern.importers.torch.program import Call, Ref
from crosskern.ir.dtypes import INT64
from crosskern.ir.graph import Node
from crosskern.ops.basic import common_extent, constant
from crosskern.ops.control import Trip
from crosskern.ops.movement import squeeze, take


def convert(*operands: Node, call: Call, bodies: Sequence[Body]) -> Sequence[Node]:
    remaining = iter(operands)

    def nodes(values: Sequence[Any]) -> list[Node]:
        return [next(remaining) if isinstance(value, Ref) else constant(value) for value in values]

    carried, sequences, others = (nodes(call.arguments.get(part, ())) for part in ("carried", "sequences", "others"))
    if "sequences" not in call.arguments:
        test, body = bodies
        return while_loop(lambda now: truth(test([*now, *others])[0]), lambda now: body([*now, *others]), carried)
    if (trips := common_extent([x.shape[0] for x in sequences])) is None:
        raise InputError("its sequences differ in length")
    true = constant(True)

    def step(trip: int, state: Sequence[Node]) -> Trip:
        rows = [squeeze(take(x, {0: slice(trip, trip + 1)}), [0]) for x in sequences]
        results = bodies[0]([*state, *rows, *others])
        return Trip(results[: len(state)], results[len(state) :], true)

    return converted(While(step, lambda *_: true, carried, true, constant(trips, INT64)))
