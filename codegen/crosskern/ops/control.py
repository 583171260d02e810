"""Branches and loops, which stay so in the generated code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

from crosskern.errors import InputError
from crosskern.ir import kinds
from crosskern.ir.dtypes import INT32, Shape
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import select
from crosskern.ir.fixing import fixed_shape
from crosskern.ir.graph import Check, Node
from crosskern.ir.sizes import Symbol, highest, lowest, size_of, symbols_of
from crosskern.ops.basic import apply, constant, length, not_known, reshape, simplified
from crosskern.ops.checks import add_checks, collecting_checks, if_reached, only_if
from crosskern.ops.movement import stack, take

MAX_TRIPS = 2**31 - 1

_trips: ContextVar[tuple[int, ...]] = ContextVar("trips", default=())


def current_trips() -> tuple[int, ...]:
    """The counters of the loops whose bodies are being built, outermost first."""
    return _trips.get()


@contextmanager
def _within(trip: int) -> Iterator[None]:
    token = _trips.set((*_trips.get(), trip))
    try:
        yield
    finally:
        _trips.reset(token)


def truth(condition: Node) -> bool | None:
    """Returns a constant condition's value, or None if only a run can tell."""
    return bool(static_value(condition).item()) if (condition := simplified(condition)).is_static else None


def either(condition: Node, if_true: Node, if_false: Node) -> Node:
    """One result of a branch. Where the two differ in an extent, that is open."""
    if if_true is if_false:
        return if_true
    if (if_true.dtype, if_true.rank) != (if_false.dtype, if_false.rank) or if_true.dtype.hasobject:
        raise not_known(condition, f"the model's input decides whether a result is {if_true} or {if_false}")
    condition = reshape(condition, ())

    def extent(a: int, b: int) -> int:
        chosen = Node(kinds.Branch(), (condition, constant(a, INT32), constant(b, INT32)), (), INT32)
        return a if a == b else length(chosen, min(lowest(a), lowest(b)), max(highest(a), highest(b)))

    shape = tuple(map(extent, if_true.shape, if_false.shape))
    return Node(kinds.Branch(), (condition, if_true, if_false), shape, if_true.dtype)


def branched(
    condition: Node, then: Callable[[], Sequence[Node]], otherwise: Callable[[], Sequence[Node]]
) -> list[Node]:
    """The results of an `if`. With a constant condition, only the side that is taken is built."""
    if (is_true := truth(condition)) is not None:
        return list(then() if is_true else otherwise())
    condition = reshape(condition, ())
    with only_if(condition):
        first = then()
    with only_if(condition, False):
        second = otherwise()
    return [either(condition, a, b) for a, b in zip(first, second, strict=True)]


class Trip(NamedTuple):
    """What the body of a loop gives."""

    updates: Sequence[Node]
    rows: Sequence[Node] = ()
    goes_on: Node | None = None


class Looped(NamedTuple):
    last: Sequence[Node]
    stacks: Sequence[Node]  # of the rows, along a new first axis
    trips: int
    goes_on: Node | None = None  # the condition after the last trip


def loop(
    body: Callable[[int, Sequence[Node]], Trip],
    initial: Sequence[Node],
    trips: int,
    starts: Node | None = None,
    growth: Sequence[Shape] | None = None,
) -> Looped:
    """Runs `body(counter, carried)` so many times, or fewer if it has a condition, which is at first `starts`.

    `growth` says by how much each trip lengthens each axis of each carried tensor.
    """
    if not starts and trips in (0, 1):
        with only_if(constant(trips == 1)):
            once = body(0, initial)
        stacks = [take(stack([row], 0), {0: slice(trips)}) for row in once.rows]
        return Looped(once.updates if trips else initial, stacks, trips)
    counter = Symbol("trip", 0, max(highest(trips) - 1, 1), trips=trips)
    steps, t = growth or [(0,) * x.rank for x in initial], size_of(counter)
    shapes = [
        tuple(n + d * t for n, d in zip(x.shape, own, strict=True)) for x, own in zip(initial, steps, strict=True)
    ]
    carried = [_carried(counter, x, shape) for x, shape in zip(initial, shapes, strict=True)]
    starts = starts and if_reached(reshape(starts, ()))  # outside its branch, it might never end
    is_entered = apply("less", 0, constant(trips))
    with only_if(starts or constant(True)), only_if(is_entered), _within(t), collecting_checks() as checks:
        trip = body(t, carried)
    _check_trip(counter, carried, trip)
    add_checks(check for check in checks if counter not in check.fails.loops)

    pairs = list(zip(carried, trip.updates, strict=True))
    goes_on = trip.goes_on and reshape(trip.goes_on, ())
    if inner := [check for check in checks if counter in check.fails.loops]:
        pairs.append(_first_failure(counter, inner))
        goes_on = goes_on and apply(lambda again, failure: again & (failure <= 0), goes_on, pairs[-1][1])
    if starts:
        assert goes_on
        pairs.insert(0, (_carried(counter, starts, ()), goes_on))
    operands = constant(trips, INT32), pairs[0][0] if starts else constant(True), *(x for x, _ in pairs)
    node = Node(kinds.Loop(counter, len(pairs)), (*operands, *(x for _, x in pairs), *trip.rows), (), INT32)
    made = length(node, 0, trips) if starts else trips

    shapes = [*(fixed_shape(x.shape, {counter: made}) for x, _ in pairs), *((made, *x.shape) for x in trip.rows)]
    likes = zip(shapes, [*(x for x, _ in pairs), *trip.rows], strict=True)
    results = [Node(kinds.Result(n), (node,), shape, like.dtype) for n, (shape, like) in enumerate(likes)]
    failure = results[len(pairs) - 1] if inner else node
    add_checks(replace(check, fails=apply("equal", failure, n)) for n, check in enumerate(inner, 1))
    first = 1 if starts else 0
    return Looped(results[first : first + len(initial)], results[len(pairs) :], made, starts and results[0])


def _carried(counter: Symbol, initial: Node, shape: Shape) -> Node:
    return Node(kinds.Carried(counter), (initial,), shape, initial.dtype)


def _check_trip(counter: Symbol, carried: Sequence[Node], trip: Trip) -> None:
    for x, update in zip(carried, trip.updates, strict=True):
        if x.dtype.hasobject:
            raise InputError("it carries a sequence")
        if (update.dtype, update.shape) != (x.dtype, fixed_shape(x.shape, {counter: size_of(counter) + 1})):
            raise InputError(f"it carries {x} into a trip, which makes it {update}")
    if any(counter in symbol.loops for row in trip.rows for symbol in symbols_of(row.shape)):
        raise InputError("a scan output changes its shape between steps")


def _first_failure(counter: Symbol, checks: Sequence[Check]) -> tuple[Node, Node]:
    """Carries the number of the first check that has failed, from 1, so that the run can end after the loop."""
    failure = update = _carried(counter, constant(0, INT32), ())
    for number, check in enumerate(checks, 1):
        update = apply(
            lambda earlier, fails, n: select(fails & (earlier <= 0), n, earlier), update, check.fails, number
        )
    return failure, update
