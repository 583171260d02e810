"""ONNX's If, Loop and Scan. Their operands end with the outer tensors that their bodies read, named by `captured`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from crosskern.errors import InputError, NotSupported
from crosskern.importers.bodies import Body, Tensors
from crosskern.importers.loops import While, converted
from crosskern.importers.model import Converter, choice
from crosskern.ir.dtypes import BOOL, INT64
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, as_axis, broadcast, common_extent, constant
from crosskern.ops.control import Trip, branched, truth
from crosskern.ops.movement import move_axis, squeeze, take

Ints = Sequence[int]


def separate(operands: Sequence[Node | None], captured: Sequence[str]) -> tuple[Sequence[Any], Tensors]:
    own = len(operands) - len(captured)
    return operands[:own], dict(zip(captured, operands[own:], strict=True))


def _if(*operands: Node, captured: Sequence[str], then_branch: Body, else_branch: Body) -> list[Node]:
    (condition,), outer = separate(operands, captured)
    return branched(condition, partial(then_branch, (), outer), partial(else_branch, (), outer))


def _loop(*operands: Node | None, captured: Sequence[str], body: Body) -> list[Node]:
    (limit, condition, *state), outer = separate(operands, captured)
    test, true = Body(body.layers, body.inputs, body.outputs[:1]), constant(True, BOOL)
    given = broadcast(true, condition.shape) if condition else true

    def run(part: Body, trip: int, state: Sequence[Node]) -> list[Node]:
        return part([constant(trip, INT64), given, *state], outer)

    def step(trip: int, before: Sequence[Node]) -> Trip:
        again, *results = run(body, trip, before)
        if not (condition or truth(again) or (limit and truth(apply("less_equal", limit, trip + 1)))):
            raise NotSupported("ONNX and ONNX Runtime disagree on whether it stops early; give it a condition input")
        return Trip(results[: len(state)], results[len(state) :], again)

    return converted(While(step, lambda *before: run(test, *before)[0], state, condition or true, limit))


def _scan(
    *operands: Node,
    captured: Sequence[str],
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Node]:
    own, outer = separate(operands, captured)
    count, true = len(own) - num_scan_inputs, constant(True, BOOL)
    scanned = _ways(own[count:], scan_input_axes, scan_input_directions)
    lengths = [x.shape[as_axis(axis, x.rank)] for x, axis, _ in scanned]
    if not (steps := common_extent(lengths)):
        raise InputError(f"its scan inputs must have one length above 0, not {list(dict.fromkeys(lengths))}")

    def step(trip: int, state: Sequence[Node]) -> Trip:
        times = ((x, axis, trip if way > 0 else steps - 1 - trip) for x, axis, way in scanned)
        rows = [squeeze(take(x, {axis: slice(t, t + 1)}), [axis]) for x, axis, t in times]
        results = body([*state, *rows], outer)
        return Trip(results[:count], results[count:], true)

    results = converted(While(step, lambda *_: true, own[:count], true, constant(steps, INT64)))
    stacks = _ways(results[count:], scan_output_axes, scan_output_directions)
    return [*results[:count], *(move_axis(take(x, {0: slice(None, None, way)}), 0, axis) for x, axis, way in stacks)]


def _ways(sequences: Sequence[Any], axes: Ints, directions: Ints) -> list[tuple[Any, int, int]]:
    """Pairs each sequence with its axis and its direction, which is 1 or -1."""
    zeros = [0] * len(sequences)
    ways = [choice("direction", direction, {0: 1, 1: -1}) for direction in directions or zeros]
    return list(zip(sequences, axes or zeros, ways, strict=True))


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}
