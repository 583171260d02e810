"""Converts the loops of all formats, whose bodies see their counters and lists as plain tensors.

A trial of the first trip suggests which tensors stay as they are, count, or grow. The body is then converted once for
all trips, which proves or refutes each guess. A loop that cannot be one in the IR is unrolled, if its trips are known.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.limits import TooManyLayers
from crosskern.ir import kinds
from crosskern.ir.dtypes import INT64, Array
from crosskern.ir.graph import Node, current_sources
from crosskern.ir.sizes import Symbol, assuming, highest, is_open, lowest, maximum, minimum, resolved, size_of
from crosskern.ir.symbolic import MAX_SIZES, symbolic_value
from crosskern.ops.basic import apply, cast, constant, known, length, not_known, reshape
from crosskern.ops.checks import add_checks, collecting_checks, only_if, reject
from crosskern.ops.control import MAX_TRIPS, Trip, loop, truth
from crosskern.ops.lists import TensorList, stacked
from crosskern.ops.movement import stack

MAX_UNROLLED = 1024  # trips of one loop, with those inside it: the time to compile grows with their square
_MAX_STACKED = 2**24  # trips: exporters write a far larger count to mean that there is none

_most_trips: ContextVar[int | None] = ContextVar("most trips", default=None)
_unrolled: ContextVar[Iterator[int] | None] = ContextVar("unrolled", default=None)


@contextmanager
def at_most(trips: int | None) -> Iterator[None]:
    """Gives the user's bound to the loops that need one."""
    token = _most_trips.set(trips)
    try:
        yield
    finally:
        _most_trips.reset(token)


@dataclass(frozen=True)
class While:
    """A loop as a format has it. Both functions take the number of the trip, and the state before it."""

    step: Callable[[int, Sequence[Node]], Trip]  # its `goes_on` is for the next trip
    test: Callable[[int, Sequence[Node]], Node]  # `goes_on` alone, which takes less to convert
    state: Sequence[Node]
    starts: Node
    most: Node | None = None  # trips


def while_loop(
    goes_on: Callable[[Sequence[Node]], Node], step: Callable[[Sequence[Node]], Sequence[Node]], state: Sequence[Node]
) -> Sequence[Node]:
    """Converts a loop that tests its state before each trip, and returns its last state."""

    def trip(_: int, before: Sequence[Node]) -> Trip:
        return Trip(after := step(before), (), goes_on(after))

    given = While(trip, lambda _, after: goes_on(after), state, goes_on(state))
    return converted(given, tests_state=True)


def converted(given: While, tests_state: bool = False) -> list[Node]:
    """Returns the last state, and then the stacked rows. With `tests_state`, `test` takes the state after the trip."""
    if tests_state and truth(given.starts) is False:
        return list(given.state)
    failure: InputError | None = None
    try:
        with collecting_checks() as checks:
            results, is_settled = _Rolling(given, tests_state).results()
        if is_settled:
            add_checks(checks)
            return results
    except TooManyLayers:
        raise
    except InputError as error:
        failure = error
    try:
        with collecting_checks() as own:
            unrolled = _unroll(given)
        add_checks(own)
        return unrolled
    except TooManyLayers:
        raise
    except InputError:
        if failure:
            raise failure from None
    add_checks(checks)
    return results


@contextmanager
def _trial() -> Iterator[None]:
    """For a conversion whose nodes are only looked at."""
    with only_if(constant(False)), collecting_checks(), assuming():
        yield


class _Rolling:
    def __init__(self, given: While, tests_state: bool) -> None:
        self._given, self._tests_state = given, tests_state
        with _trial():
            self._first = given.step(0, given.state)
        pairs = list(enumerate(zip(given.state, self._first.updates, strict=True)))
        self._state = [self._as_tensor(x, update) for _, (x, update) in pairs]
        self._kept = {n for n, (x, update) in pairs if x is update}
        self._strides = {n: d for n, pair in pairs if n not in self._kept and (d := _stride(*pair)) is not None}

    def results(self) -> tuple[list[Node], bool]:
        """Also says whether they are as good as unrolling would give, which may find a constant or a fixed shape."""
        while True:
            with collecting_checks() as checks:
                found = self._attempt()
            if found:
                add_checks(checks)
                return found

    def _as_tensor(self, x: Node, update: Node) -> Node:
        """Each format's operators on lists also take their items stacked."""
        if not isinstance(x, TensorList) or x is update:
            return x
        if isinstance(update, TensorList):
            return stacked(x, item.shape, item.dtype) if (item := next(filter(None, update.items), None)) else x
        return stacked(x, update.shape[1:], update.dtype)

    def _growth(self, n: int) -> tuple[int, ...]:
        x, update = self._state[n], self._first.updates[n]
        if isinstance(update, TensorList):
            return (update.length - x.shape[0], *[0] * (x.rank - 1)) if x.rank else ()
        return (
            tuple(b - a for a, b in zip(x.shape, update.shape, strict=True)) if x.rank == update.rank else (0,) * x.rank
        )

    def _at(self, trip: int, carried: dict[int, Node]) -> list[Node]:
        """The state before a trip."""
        counted = {
            n: constant(_values(self._state[n]) + d * trip, self._state[n].dtype) for n, d in self._strides.items()
        }
        return [carried.get(n) or counted.get(n) or x for n, x in enumerate(self._state)]

    def _attempt(self) -> tuple[list[Node], bool] | None:
        """Returns None if a guess was wrong, and has been dropped."""
        places = [n for n in range(len(self._state)) if n not in self._kept and n not in self._strides]
        growth = [self._growth(n) for n in places]
        if any(is_open(step) and lowest(step) < 0 for own in growth for step in own):
            raise InputError("data decides how a tensor that it carries changes its shape; use a mask instead")
        trips, is_exact = self._trips(places)
        if is_exact and trips == MAX_TRIPS:
            raise InputError(f"it takes {MAX_TRIPS} trips or more")
        is_shaping = bool(self._first.rows) or any(map(any, growth))
        limit = self._limit(trips) if is_shaping else trips
        wrong: set[int] = set()

        def body(t: int, carried: Sequence[Node]) -> Trip:
            before = self._at(t, dict(zip(places, carried, strict=True)))
            updates, rows, goes_on = self._given.step(t, before)
            after = self._at(t + 1, {})
            wrong.update(n for n in self._kept if updates[n] is not before[n])
            wrong.update(n for n in self._strides if not _are_equal(updates[n], after[n]))
            return Trip([updates[n] for n in places], rows, None if is_exact else goes_on)

        try:
            done = loop(body, [self._state[n] for n in places], limit, None if is_exact else self._given.starts, growth)
        except InputError:
            if not wrong:
                raise
        if wrong:
            self._kept -= wrong
            self._strides = {n: d for n, d in self._strides.items() if n not in wrong}
            return None
        if limit is not trips:
            goes_on, more = done.goes_on or constant(True), constant(trips - limit)
            reject(apply(lambda on, n: on & (n > 0), goes_on, more), f"its loop takes more than {highest(limit)} trips")
        elif highest(trips) == MAX_TRIPS:
            reject(apply("equal", constant(done.trips), MAX_TRIPS), f"its loop takes {MAX_TRIPS} trips or more")
        results = [*self._at(done.trips, dict(zip(places, done.last, strict=True))), *done.stacks]
        lists = (x.items if isinstance(x, TensorList) else [x] for x in (*self._first.updates, *self._first.rows))
        first = [x for items in lists for x in items if x]
        is_constant = all(x.is_static for x in first) or (not is_exact and is_shaping)
        return results, not (is_constant and self._given.starts.is_static)

    def _trips(self, places: Sequence[int]) -> tuple[int, bool]:
        """The most trips, and whether it makes them all."""
        given, counter = self._given, Symbol("trip", 0, _MAX_STACKED)
        trips = length(given.most, 0, MAX_TRIPS) if given.most else MAX_TRIPS
        if (starts := truth(given.starts)) is False:
            return 0, True
        t, is_exact = size_of(counter), False
        unknown = {n: Node(kinds.Input(), (), self._state[n].shape, self._state[n].dtype) for n in places}
        with _trial(), suppress(InputError):
            counts = [_count(x, counter) for x in _conditions(given.test(t, self._at(t + self._tests_state, unknown)))]
            is_exact = bool(starts) and None not in counts
            for found in counts:
                trips = trips if found is None else minimum(trips, minimum(found, MAX_TRIPS - 1) + 1)
        return trips, is_exact

    def _limit(self, trips: int) -> int:
        """A bound on the trips that is small enough for what they stack up."""
        if (bound := _most_trips.get()) is not None and bound < highest(trips):
            return minimum(trips, bound)
        if highest(trips) <= _MAX_STACKED:
            return trips
        name = next((source.layer for source in current_sources()), "NAME")
        reason = f"its results grow with its trips, which have no bound; give one as the dimension {name!r}, from 0"
        raise not_known(most, reason) if (most := self._given.most) and not most.is_static else InputError(reason)


def _values(x: Node) -> Array:
    return known(x, "counter").astype(object)


def _stride(x: Node, update: Node) -> Array | None:
    """By how much the first trip changes a small tensor that is known. Only integers may count."""
    if (x.shape, x.dtype) != (update.shape, update.dtype) or x.dtype.kind not in "iub" or x.capacity > MAX_SIZES:
        return None
    if symbolic_value(x) is None or symbolic_value(update) is None:
        return None
    stride = np.asarray(_values(update) - _values(x), object)
    return stride if x.dtype.itemsize >= 4 or not stride.any() else None


def _are_equal(a: Node, b: Node) -> bool:
    return (value := symbolic_value(a)) is not None and a.shape == b.shape and value.tolist() == _values(b).tolist()


def _conditions(node: Node) -> list[Node]:
    """The conditions that must all hold."""
    is_both = isinstance(node.kind, kinds.Elementwise) and node.kind.body.op == "bit_and"
    if isinstance(node.kind, kinds.Reshape) or (is_both and all(arg.op == "operand" for arg in node.kind.body.args)):  # type: ignore[union-attr]
        return [found for x in node.operands for found in _conditions(x)]
    return [node]


def _count(condition: Node, counter: Symbol) -> int | None:
    """For how many trips a condition holds, if it compares the counter with a size."""
    if condition.is_static:
        return MAX_TRIPS if truth(condition) else 0
    if not isinstance(condition.kind, kinds.Elementwise) or (body := condition.kind.body).op not in (
        "less",
        "less_equal",
    ):
        return None
    sides = [
        symbolic_value(replace(condition, kind=kinds.Elementwise(side), dtype=side.dtype))
        if side.dtype.kind in "iu"
        else None
        for side in body.args
    ]
    if sides[0] is None or sides[1] is None:
        return None
    room = sides[1].item() - sides[0].item() + (body.op == "less_equal")
    first = resolved(room, {counter: 0})
    stride = first - resolved(room, {counter: 1})
    if is_open(stride) or stride <= 0 or room != first - stride * size_of(counter):
        return None
    return maximum(-(-first // stride), 0)


def _unroll(given: While) -> list[Node]:
    trips = known(cast(reshape(given.most, ()), INT64), "trip count").item() if given.most else MAX_TRIPS
    state, goes_on, rows = given.state, given.starts, []
    token = _unrolled.set(taken := _unrolled.get() or count(1))
    try:
        for t in range(trips):
            if not known(goes_on, "loop's condition").item():
                break
            if next(taken) > MAX_UNROLLED:
                raise InputError(f"it takes more than {MAX_UNROLLED} trips")
            trip = given.step(t, state)
            state, goes_on = [*map(_folded, trip.updates)], trip.goes_on or goes_on
            rows.append(trip.rows)
    finally:
        _unrolled.reset(token)
    if not rows:
        raise InputError("it takes no trip")
    columns = list(zip(*rows, strict=True))
    if any(len({x.shape for x in column}) > 1 for column in columns):
        raise InputError("a scan output changes its shape between steps")
    return [*state, *(stack(column, 0) for column in columns)]


def _folded(x: Node) -> Node:
    """Folds a constant state, such as a counter, which each trip would otherwise compute again from the first."""
    return constant(known(x, "state")) if x.is_static and x.operands else x
