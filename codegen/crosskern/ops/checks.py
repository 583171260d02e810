"""Conditions that a model's format makes an error, and that only a run can test, such as an index out of range."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from crosskern.errors import InputError
from crosskern.ir.dtypes import BOOL, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import call
from crosskern.ir.graph import Check, Node, current_sources
from crosskern.ir.kinds import Branch, Reduce
from crosskern.ir.sizes import agreed, assuming, is_open, maximum, minimum
from crosskern.ops.basic import apply, constant, reshape, simplified


@dataclass(frozen=True, eq=False)
class _Scope:
    checks: list[Check]
    conditions: tuple[tuple[Node, bool], ...] = ()  # the values that these must have for the model to get here


_scope: ContextVar[_Scope | None] = ContextVar("checks", default=None)


@contextmanager
def _entered(scope: _Scope) -> Iterator[list[Check]]:
    token = _scope.set(scope)
    try:
        yield scope.checks
    finally:
        _scope.reset(token)


@contextmanager
def collecting_checks() -> Iterator[list[Check]]:
    """Gives the list that `reject` adds to. Operators that are built outside this context check nothing at run time."""
    with _entered(replace(_scope.get() or _Scope([]), checks=[])) as checks:
        yield checks


def current_scope() -> object:
    """Is the same object for as long as checks go to one list, under one condition."""
    return _scope.get()


def add_checks(checks: Iterable[Check]) -> None:
    (_scope.get() or _Scope([])).checks.extend(checks)


def is_conditional() -> bool:
    """Whether a run may skip the operators that are being built."""
    return not if_reached(constant(True)).is_static


@contextmanager
def only_if(condition: Node, is_true: bool = True) -> Iterator[None]:
    """For the side of a branch or the body of a loop, which may reject its operands only if it runs."""
    scope = _scope.get() or _Scope([])
    with _entered(replace(scope, conditions=(*scope.conditions, (simplified(reshape(condition, ())), is_true)))):
        yield


def if_reached(holds: Node) -> Node:
    """A boolean scalar that is false where the model does not reach the operators that are being built."""
    for condition, is_true in reversed((_scope.get() or _Scope([])).conditions):
        if not condition.is_static:
            sides = (holds, constant(False)) if is_true else (constant(False), holds)
            holds = Node(Branch(), (condition, *sides), (), BOOL)
        elif static_value(condition) != is_true:
            return constant(False)
    return holds


def reject(is_wrong: Node, reason: str) -> None:
    """Adds a check that ends the run if any element is true. If that is certain already, the model is refused."""
    scope, is_wrong = _scope.get() or _Scope([]), simplified(is_wrong)
    if not is_wrong.size or (is_wrong.is_static and not static_value(is_wrong).any()):
        return
    fails = reshape(is_wrong, (-1,))
    fails = reshape(Node(Reduce("max", (0,)), (fails,), (1,), BOOL) if fails.size != 1 else fails, ())
    fails = if_reached(fails)
    if not fails.is_static:
        layers = "".join(f"{source.op} {source.layer!r}: " for source in current_sources()[:1])
        scope.checks.append(Check(fails, layers + reason))
    elif static_value(fails):
        raise InputError(reason)


def reject_outside(x: Node, lowest: int, highest: int, role: str) -> None:
    """Adds a check that integers lie in a range. `role` names one of them, as in "an index"."""
    least, most = limits(x.dtype)
    if is_open(lowest, highest) or lowest > least or highest < most:
        is_outside = apply(lambda v: (v < maximum(lowest, int(least))) | (v > minimum(highest, int(most))), x)
        reject(is_outside, f"{role} is not within {lowest} to {highest}")


@contextmanager
def checking_sizes() -> Iterator[None]:
    """Checks the sizes that the operators take to be equal. An outer `assuming` learns of those that all runs need."""
    with assuming() as pairs:
        yield
    for a, b in dict.fromkeys(pairs):
        reject(apply(lambda gap: ~call("equal", gap, 0), constant(a - b)), f"the sizes {a} and {b} differ")
        if not (is_conditional() or constant(a - b).loops):
            agreed(a, b)


def divisor(x: Node) -> Node:
    """Returns `x`, and checks that an integer divisor is not zero, for the formats that make that an error."""
    if x.dtype.kind in "iu":
        reject(apply("equal", x, 0), "an integer is divided by zero")
    return x


def exponent(x: Node) -> Node:
    """Returns `x`, and checks that an integer exponent is not negative, for the formats that make that an error."""
    if x.dtype.kind == "i":
        reject(apply("less", x, 0), "an integer is raised to a negative power")
    return x
