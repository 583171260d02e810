"""The kinds of node. An operator gets a kind only if a pass or a kernel must recognise it; the rest are `Compute`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from crosskern.ir.coding import Coding
from crosskern.ir.dtypes import Array, Shape
from crosskern.ir.expr import Expr
from crosskern.ir.index import Index
from crosskern.ir.sizes import Symbol

FEW_CHANNELS = 4  # an image's: so few that a convolution can read each from a plane of its own


@dataclass(frozen=True, eq=False)
class Input:
    pass


@dataclass(frozen=True, eq=False)
class Const:
    value: Array


@dataclass(frozen=True, eq=False)
class Coded:
    """A float32 constant that stays narrow: a table with a channel in each row, or weights with one in each column."""

    coding: Coding
    is_table: bool

    def values(self, shape: Shape) -> Array:
        matrix = self.coding.values()
        return (matrix if self.is_table else matrix.T).reshape(shape)


@dataclass(frozen=True)
class Elementwise:
    """`body` over the operands, which have the node's rank and broadcast to its shape."""

    body: Expr


@dataclass(frozen=True, eq=False)
class Dequantize(Elementwise):
    """Equal, but for rounding, to `(first operand - zero_point) * scale`. The other operands are constant."""

    scale: Array
    zero_point: Array
    span: tuple[int, int]  # the lowest and highest code that can occur
    is_low_bit: bool  # it comes from a low-bit quantiser, not from an 8-bit QDQ graph


@dataclass(frozen=True)
class Reshape:
    pass


@dataclass(frozen=True)
class Transpose:
    perm: Shape


@dataclass(frozen=True)
class Slice:
    starts: Shape
    steps: Shape


@dataclass(frozen=True)
class Pad:
    """The operand at `starts`, surrounded by the constant `fill`."""

    starts: Shape
    fill: Expr


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Reduce:
    """By add, multiply, max or min. The reduced axes stay, with extent 1."""

    op: str
    axes: Shape


@dataclass(frozen=True)
class Window:
    """A window that slides over the axes between batch and channels. Padding is a `Pad` before it."""

    size: Shape
    strides: Shape
    dilations: Shape

    @property
    def span(self) -> Shape:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True))


@dataclass(frozen=True)
class Conv:
    """Operands `[batch, *space, channels]` and `[*window, channels / groups, outputs]`, summed in the node's type."""

    window: Window
    groups: int
    span: tuple[int, int] | None = None  # of low-bit data: the lowest and highest code that can occur


@dataclass(frozen=True)
class Pool:
    """The max or the sum (`add`) of each window of `[batch, *space, channels]`."""

    op: str
    window: Window


@dataclass(frozen=True)
class MatMul:
    """Operands `[*batch, m, k]` and `[*batch, k, n]` of the node's rank, summed in its type. Batch axes broadcast."""


@dataclass(frozen=True)
class Compute:
    """Element `axes` is `body`, whose loads name operands by position."""

    axes: tuple[Index, ...]
    body: Expr


@dataclass(frozen=True)
class Lookup(Compute):
    """The first operand's 8-bit codes, looked up in the second: a constant with an entry for each code, rising."""


@dataclass(frozen=True)
class Sizes(Compute):
    """Integers that follow from open sizes alone, such as a shape. `values` is an array of ints and sizes."""

    values: Array = field(compare=False)


@dataclass(frozen=True)
class Routine:
    """Calls `name(sizes..., operands..., work, result)` in a header of templates/kernels, on dense tensors.

    The sizes are `Index` values, which may be open. It writes all of its result.
    Routines with one name, which includes any template arguments, must compute the same.
    """

    name: str
    header: str
    sizes: Shape
    numpy: Callable[..., Array] = field(compare=False)  # the result, in any shape, from the sizes and the operands
    # The bytes that it works in, given the target's lanes. It gets them as a `uint64_t*`, if this is not None.
    work: Callable[[int], int] | None = field(default=None, compare=False)
    # If it rounds: the typical error of each element, from the operands, in any shape of its size.
    error: Callable[..., Array] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Branch:
    """The second operand if the first, a boolean scalar, is true, and else the third. The other is not computed."""


@dataclass(frozen=True, eq=False)
class Carried:
    """What a loop carries into a trip: at first its operand, and then the last trip's update."""

    counter: Symbol


@dataclass(frozen=True)
class Loop:
    """Repeats the nodes that depend on its counter or on what it carries. Its value is the number of its trips.

    Its operands are the most trips, a boolean scalar that must hold before each one, and then three groups: the
    `Carried` nodes, their updates, and the rows that it stacks. The boolean is true, or is the first `Carried` node.
    """

    counter: Symbol
    carried: int  # how many


@dataclass(frozen=True)
class Result:
    """The last value of what a loop carries or, counting on from those, a stack of its rows."""

    position: int


View: TypeAlias = Reshape | Transpose | Slice
Arithmetic: TypeAlias = Reduce | Conv | Pool | MatMul
Control: TypeAlias = Branch | Carried | Loop | Result
Kind: TypeAlias = Input | Const | Coded | Elementwise | View | Pad | Concat | Arithmetic | Compute | Routine | Control
