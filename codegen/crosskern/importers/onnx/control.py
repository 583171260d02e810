"""ONNX's If, Loop and Scan. Their operands end with the outer tensors that their bodies read, named by `captured`."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from crosskern.errors import InputError, NotSupported
from crosskern.importers.bodies import Body, Tensors, check_same_shape
from crosskern.importers.model import Converter, choice
from crosskern.ir.dtypes import BOOL, INT64
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, as_axis, constant, known, not_known, reshape
from crosskern.ops.checks import both_branches, only_if
from crosskern.ops.movement import gather, stack, take
from crosskern.ops.unrolling import counted_steps

Ints = Sequence[int]

MAX_STEPS = 1024  # of one loop, with those inside it: loops are unrolled, and the time to compile grows with the square


def _separate(operands: Sequence[Node | None], captured: Sequence[str]) -> tuple[Sequence[Any], Tensors]:
    own = len(operands) - len(captured)
    return operands[:own], dict(zip(captured, operands[own:], strict=True))


def _truth(condition: Node) -> bool | None:
    """Returns a constant condition's value, or None if only a run can tell."""
    return bool(static_value(condition).item()) if condition.is_static else None


def _either(condition: Node, if_true: Sequence[Node], if_false: Sequence[Node]) -> list[Node]:
    pairs = list(zip(if_true, if_false, strict=True))
    for a, b in pairs:
        check_same_shape(condition, a, b)
    return [a if a is b else apply(select, reshape(condition, ()), a, b) for a, b in pairs]


def _folded(values: Sequence[Node]) -> list[Node]:
    """Replaces small static values with constants, so that a step need not compute a counter from its start."""
    return [constant(static_value(x)) if x.is_static and x.operands and x.size <= 64 else x for x in values]


def _if(*operands: Node, captured: Sequence[str], then_branch: Body, else_branch: Body) -> list[Node]:
    (condition,), outer = _separate(operands, captured)
    if (truth := _truth(condition)) is None:  # no operation traps, so both branches can run
        results = both_branches(condition, lambda: then_branch((), outer), lambda: else_branch((), outer))
        return _either(condition, *results)
    return then_branch((), outer) if truth else else_branch((), outer)


def _loop(*operands: Node | None, captured: Sequence[str], body: Body) -> list[Node]:
    (limit, condition, *carried), outer = _separate(operands, captured)
    trips = known(limit, "trip count").item() if limit else math.inf
    going, count = condition or constant(True, BOOL), len(carried)
    rows: list[list[Node]] = []
    with counted_steps(MAX_STEPS) as steps:
        for step in steps:
            if step >= trips or (truth := _truth(going)) is False:
                break
            if truth is None and (trips > MAX_STEPS or len(body.outputs) > count + 1):
                raise not_known(
                    going,
                    "the model's input decides when it stops, which is supported only without scan outputs "
                    f"and with a trip count of at most {MAX_STEPS}",
                )
            with nullcontext() if truth else only_if(going):
                again, *results = _folded(body([constant(step, INT64), going, *carried], outer))
            if not condition and step + 1 < trips and not _truth(again):
                raise NotSupported(
                    "ONNX and ONNX Runtime disagree on whether it stops early; give it a condition input"
                )
            carried = results[:count] if truth else _either(going, results[:count], carried)
            going = again if truth else apply("bit_and", going, again)
            rows.append(results[count:])
    if not rows and len(body.outputs) > count + 1:
        with only_if(constant(False)):  # only their shapes are needed
            samples = body([constant(0, INT64), going, *carried], outer)[count + 1 :]
        return [*carried, *(take(stack([x], 0), {0: slice(0)}) for x in samples)]
    return [*carried, *(_stacked(column, 0) for column in zip(*rows, strict=True))]


def _stacked(parts: Sequence[Node], axis: int) -> Node:
    if len({x.shape for x in parts}) > 1:
        raise InputError("a scan output changes its shape between steps")
    return stack(parts, axis)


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
    own, outer = _separate(operands, captured)
    count = len(own) - num_scan_inputs
    carried, scanned = own[:count], _ways(own[count:], scan_input_axes, scan_input_directions)
    lengths = {x.shape[as_axis(axis, x.rank)] for x, axis, _ in scanned}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(f"its scan inputs must have one length above 0, not {sorted(lengths)}")
    rows = []
    with counted_steps(MAX_STEPS) as steps:
        for step, _ in zip(steps, range(*lengths), strict=False):
            items = [gather(x, constant(step if way > 0 else -1 - step), axis) for x, axis, way in scanned]
            results = _folded(body([*carried, *items], outer))
            carried = results[:count]
            rows.append(results[count:])
    columns = _ways(list(zip(*rows, strict=True)), scan_output_axes, scan_output_directions)
    return [*carried, *(_stacked(column[::way], axis) for column, axis, way in columns)]


def _ways(sequences: Sequence[Any], axes: Ints, directions: Ints) -> list[tuple[Any, int, int]]:
    """Pairs each sequence with its axis and its direction, which is 1 or -1."""
    zeros = [0] * len(sequences)
    ways = [choice("direction", direction, {0: 1, 1: -1}) for direction in directions or zeros]
    return list(zip(sequences, axes or zeros, ways, strict=True))


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}
