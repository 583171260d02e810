"""The plan: the steps, loop nests and buffers that lowering decides on and `emit` writes as C++."""

from dataclasses import dataclass
from functools import cached_property

from crosskern.ir.dtypes import DType, Shape
from crosskern.ir.expr import Expr, walk
from crosskern.ir.graph import Node, Source
from crosskern.ir.index import Index
from crosskern.lowering.memory import Buffer, View
from crosskern.targets import Target


@dataclass(frozen=True)
class Share:
    """The positions of a loop from `span * index` on, and at most `span` of them."""

    index: Index
    span: int


@dataclass(frozen=True)
class Condition:
    """A predicate of templates/kernels, which looks at the data when the code runs."""

    name: str
    header: str
    parameters: tuple[str, ...]  # its template arguments
    operands: tuple[Expr, ...]  # loads: it gets their addresses


@dataclass(frozen=True)
class Loop:
    axis: Index
    tile: int | None = None  # steps by this many, with a shorter last tile
    share: Share | None = None
    condition: Condition | None = None  # a trip for which it is false is skipped


@dataclass(frozen=True)
class TileKernel:
    """A function of templates/kernels that computes a tile of rows by channels in registers."""

    name: str
    header: str
    parameters: tuple[str, ...]  # its template arguments
    operands: tuple[Expr, ...]  # loads: it gets their addresses at the tile's first row and channel
    counts: tuple[Index, ...]  # it gets the tile's length along these, and then along the lanes
    rows: tuple[Index, ...]  # what its results run over, beside the lanes
    reads: tuple[Expr, ...]  # the same loads, at every tap
    fetched: tuple[Expr, ...] = ()  # accesses of the epilogue, to be brought into the cache while it runs
    ahead: tuple[int, Expr] | None = None  # and so many elements from this one on, which later tiles will read
    rows_at_once: int | None = None  # if the epilogue runs in a loop over the tile


@dataclass(frozen=True)
class Packing:
    """What is stored of a tile's values is `clip(value, low, high) + offset`, several vectors at a time."""

    low: int
    high: int
    offset: int = 0


@dataclass(frozen=True)
class Nest:
    """Loops around `destination = value`.

    `lane` is the axis that vectors run along: a loop's or a reduction's. With a kernel, `value` is its epilogue.
    The `shared` loops go around it and those of its neighbours that have the same ones.
    """

    loops: tuple[Loop, ...]
    destination: Expr
    value: Expr
    lane: Index | None = None
    kernel: TileKernel | None = None
    shared: tuple[Loop, ...] = ()
    is_move: bool = False  # narrow elements are copied or filled as they are, without a lane each
    packing: Packing | None = None
    table: Expr | None = None  # a load: the first of 256 bytes, in which a move looks each element up by its bits

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """A nest that has any is a fallback for unusual data, and does not count as its step's work."""
        return tuple(loop.condition for loop in self.loops if loop.condition)

    @property
    def headers(self) -> list[str]:
        """The files of templates/kernels that it needs."""
        headers = [call.header for call in self.calls]
        if self.table is not None:
            headers.append("translate.h")
        return [*headers, "codes.h"] if self.packing else headers

    @property
    def calls(self) -> tuple[Condition | TileKernel, ...]:
        """The functions of templates/kernels that it needs."""
        return (*self.conditions, self.kernel) if self.kernel else self.conditions


@dataclass(frozen=True)
class Step:
    name: str  # of the kernel, or of what the loops do
    sources: tuple[Source, ...]
    dtype: DType
    shape: Shape
    nests: tuple[Nest, ...]
    unit: Target  # the target, or its scalar core
    multiply_accumulates: int
    reason: str  # why it is on a scalar core, if it is
    part: Index | None = None  # if threads divide it: which of its parts is running
    thread: Index | None = None  # and on which of them, if each has scratch of its own
    check: int | None = None  # the number of the graph's check whose verdict it writes, as one bool

    @property
    def usual_nests(self) -> tuple[Nest, ...]:
        return tuple(nest for nest in self.nests if not nest.conditions)

    @cached_property
    def loads(self) -> tuple[Expr, ...]:
        """Its accesses to memory, destinations included."""
        read = (e for nest in self.nests for e in (*(x for call in nest.calls for x in call.operands), nest.value))
        tables = (nest.table for nest in self.nests if nest.table is not None)
        return tuple(e for e in walk(*read, *tables, *(nest.destination for nest in self.nests)) if e.op == "load")

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """All that it touches; those that it only reads come first."""
        return tuple(sorted(dict.fromkeys(e.value for e in self.loads), key=self.writes))

    def writes(self, buffer: Buffer) -> bool:
        return any(nest.destination.value is buffer for nest in self.nests)


@dataclass(frozen=True, eq=False)
class Store:
    """After these steps, a node's value is in a view. There are none for a value that was there already."""

    node: Node
    view: View
    steps: range


@dataclass(frozen=True)
class Plan:
    target: Target
    steps: tuple[Step, ...]
    offsets: dict[Buffer, int]  # in bytes, into the arena, the state or the weights
    arena_size: int
    weights: bytes
    initial_state: bytes
    live_size: int = 0  # the most bytes of tensors that are alive in the arena at once
    scratch_size: int = 0  # the most that one step needs beside those
    stores: tuple[Store, ...] = ()  # in order: the inputs, the states, and then every step once
