"""A routine that is the user's own C function."""

from dataclasses import dataclass, field
from typing import TypeAlias

from crosskern.ir.dtypes import DType
from crosskern.ir.kinds import Routine
from crosskern.plugins import CSource


@dataclass(frozen=True)
class Extent:
    position: int  # among the routine's sizes
    most: int


@dataclass(frozen=True)
class Read:
    position: int  # among its operands


@dataclass(frozen=True)
class Written:
    dtype: DType
    offset: int  # in the elements of its result


Argument: TypeAlias = Extent | Read | Written | int | float | str | None


@dataclass(frozen=True, kw_only=True)
class CCall(Routine):
    """Its name is that of a generated function, which calls `function` in `source` with these arguments.

    It is never folded, even if its operands are constant. If the function writes several tensors, the result has them
    one after another, in 64-bit words. Without a twin, `numpy` raises.
    """

    source: CSource = field(compare=False)
    function: str
    arguments: tuple[Argument, ...] = field(compare=False)
    has_twin: bool
