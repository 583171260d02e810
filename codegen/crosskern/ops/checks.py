"""Conditions that a model's format makes an error, and that only a run can test, such as an index out of range."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

from crosskern.errors import InputError
from crosskern.ir.dtypes import BOOL, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Check, Node, current_sources
from crosskern.ir.kinds import Reduce
from crosskern.ops.basic import apply, reshape

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Scope:
    checks: list[Check]
    is_reached: Node | None = None  # inside a branch: whether the model takes it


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
    with _entered(_Scope([])) as checks:
        yield checks


def reached() -> Node | None:
    """The condition under which the model reaches the operators that are being built, if there is one."""
    scope = _scope.get()
    return scope.is_reached if scope else None


@contextmanager
def only_if(condition: Node, is_true: bool = True) -> Iterator[None]:
    """Generated code computes both sides of a branch, but only the side that is taken may reject its operands."""
    scope, is_taken = _scope.get() or _Scope([]), apply(lambda c: c if is_true else ~c, reshape(condition, ()))
    with _entered(replace(scope, is_reached=_both(scope.is_reached, is_taken))):
        yield


def both_branches(condition: Node, if_true: Callable[[], _T], if_false: Callable[[], _T]) -> tuple[_T, _T]:
    with only_if(condition):
        first = if_true()
    with only_if(condition, False):
        return first, if_false()


def _both(a: Node | None, b: Node) -> Node:
    if a is None:
        return b
    for one, other in ((a, b), (b, a)):
        if one.is_static:
            return other if static_value(one) else one
    return apply("bit_and", a, b)


def reject(is_wrong: Node, reason: str) -> None:
    """Adds a check that ends the run if any element is true. If that is certain already, the model is refused."""
    scope = _scope.get() or _Scope([])
    if not is_wrong.size or (is_wrong.is_static and not static_value(is_wrong).any()):
        return
    fails = reshape(is_wrong, (-1,))
    fails = reshape(Node(Reduce("max", (0,)), (fails,), (1,), BOOL) if fails.size > 1 else fails, ())
    fails = _both(scope.is_reached, fails)
    if not fails.is_static:
        layers = "".join(f"{source.op} {source.layer!r}: " for source in current_sources()[:1])
        scope.checks.append(Check(fails, layers + reason))
    elif static_value(fails):
        raise InputError(reason)


def reject_outside(x: Node, lowest: int, highest: int, role: str) -> None:
    """Adds a check that integers lie in a range. `role` names one of them, as in "an index"."""
    least, most = limits(x.dtype)
    if lowest > least or highest < most:
        is_outside = apply(lambda v: (v < max(lowest, least)) | (v > min(highest, most)), x)
        reject(is_outside, f"{role} is not within {lowest} to {highest}")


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
