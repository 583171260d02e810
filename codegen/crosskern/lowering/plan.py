"""The plan: the steps, loop nests and buffers that lowering decides on and `emit` writes as C++."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from crosskern.ir.dtypes import DType, Shape
from crosskern.ir.expr import Expr, load, transform, walk
from crosskern.ir.graph import Node, Source
from crosskern.ir.index import Index
from crosskern.ir.sizes import Symbol, highest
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
    only: Index | None = None  # it makes just this one trip, or none if it has no such trip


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
    has_registers: bool = True  # its results are in registers, as a `Tile`
    depth: Index | None = None  # the axis of its sum, if that is open: it gets the length last


@dataclass(frozen=True)
class Call:
    """A function of templates/kernels that writes all of its nest's destination, whose address it gets last."""

    name: str
    header: str
    operands: tuple[Expr, ...]  # sizes, and loads that run over a whole tensor: it gets the address of the first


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
    Each of the `shared` loops goes around it and those of its neighbours that have the same ones up to there.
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
    row: Index | None = None  # an axis that has a plain loop to itself, so that a chain can run one trip at a time
    guard: Expr | None = None  # a boolean scalar, without which it does nothing
    routine: Call | None = None  # it takes the place of the loops and the value
    run: Loop | None = None  # in an Ascend kernel: the last axis that `value` reduces, if it is taken a tile at a time
    is_product: bool = False  # and whether the cube unit multiplies those tiles

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """A nest that has any is a fallback for unusual data, and does not count as its step's work."""
        return tuple(loop.condition for loop in self.loops if loop.condition)

    @property
    def reads(self) -> list[Expr]:
        """The loads of its kernel, at every tap, and of its value."""
        called = self.kernel.reads if self.kernel else self.routine.operands if self.routine else ()
        return [e for e in walk(*called, self.value) if e.op == "load"]

    @property
    def headers(self) -> list[str]:
        """The files of templates/kernels that it needs."""
        headers = [call.header for call in self.calls]
        if self.table is not None:
            headers.append("translate.h")
        return [*headers, "codes.h"] if self.packing else headers

    @property
    def calls(self) -> tuple[Condition | TileKernel | Call, ...]:
        """The functions of templates/kernels that it needs."""
        return *self.conditions, *(call for call in (self.kernel, self.routine) if call)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """All that its code evaluates, with the destination last."""
        operands = (x for call in self.calls for x in call.operands)
        return *operands, self.value, *(e for e in (self.table, self.guard) if e is not None), self.destination

    @property
    def symbols(self) -> frozenset[Symbol]:
        lengths = [loop.axis for loop in (*self.shared, *self.loops)]
        depth = [self.kernel.depth] if self.kernel and self.kernel.depth is not None else []
        return frozenset[Symbol]().union(*(e.symbols for e in (*self.expressions, *lengths, *depth)))

    def redirected(self, buffers: Mapping[Buffer, Buffer], writes: bool = True) -> "Nest":
        """With other buffers in place of these."""

        def moved(root: Expr) -> Expr:
            return redirected(root, buffers)

        kernel = self.kernel and replace(
            self.kernel,
            **{part: tuple(map(moved, getattr(self.kernel, part))) for part in ("operands", "reads", "fetched")},  # type: ignore[arg-type]
            ahead=self.kernel.ahead and (self.kernel.ahead[0], moved(self.kernel.ahead[1])),
        )
        tests = (
            x.condition and replace(x.condition, operands=tuple(map(moved, x.condition.operands))) for x in self.loops
        )
        return replace(
            self,
            loops=tuple(replace(loop, condition=test) for loop, test in zip(self.loops, tests, strict=True)),
            destination=moved(self.destination) if writes else self.destination,
            value=moved(self.value),
            kernel=kernel,
            routine=self.routine and replace(self.routine, operands=tuple(map(moved, self.routine.operands))),
            guard=None if self.guard is None else moved(self.guard),
        )


def redirected(root: Expr, buffers: Mapping[Buffer, Buffer]) -> Expr:
    return transform(
        root, lambda e: load(buffers[e.value], e.dtype, e.args) if e.op == "load" and e.value in buffers else None
    )


@dataclass(frozen=True)
class Slide:
    """Before each of these rows is written to a window, the rows that it holds move up by one."""

    first: Expr  # a load of the window's first element
    pitch: int  # elements in a row
    rows: range


@dataclass(frozen=True)
class Band:
    """When a step of a chain runs: it writes row r of its buffer at the tick `phase + period * r`."""

    row: Index
    period: int
    phase: int
    pitch: int  # elements in a row
    whole: tuple[Nest, ...]  # the step's nests outside a chain, which show all that it reads and writes
    slide: Slide | None = None


@dataclass(frozen=True)
class Step:
    name: str  # of the kernel, or of what the loops do
    sources: tuple[Source, ...]
    dtype: DType
    shape: Shape
    nests: tuple[Nest, ...]
    unit: Target  # the target, its scalar core, or the target with the name of one of its units
    products: int  # the multiply-accumulates of one call, which may be open
    reason: str  # why it is on a scalar core or a host, if it is
    part: Index | None = None  # if threads divide it: which of its parts is running
    thread: Index | None = None  # and on which of them, if each has scratch of its own
    check: int | None = None  # the number of the graph's check whose verdict it writes, as one bool
    band: Band | None = None
    guards: tuple[Expr, ...] = ()  # it does nothing unless all hold. Each is valid only if those before it hold.
    sizes: tuple[tuple[Symbol, Expr], ...] = ()  # a load of the value of each symbol that it uses
    goes_on: Buffer | None = None  # for the step before a loop and for its last: the bool that asks for another trip
    trips: int = 1  # how often the loops around it call it at most, or 1 if that has no bound

    @property
    def multiply_accumulates(self) -> int:
        """In a whole run, with every size at its bound."""
        return highest(self.products) * self.trips

    @property
    def is_offloaded(self) -> bool:
        return self.unit.can_offload and not self.reason

    @property
    def usual_nests(self) -> tuple[Nest, ...]:
        return tuple(nest for nest in self.nests if not nest.conditions)

    @cached_property
    def loads(self) -> tuple[Expr, ...]:
        """Its accesses to memory, destinations included."""
        read = (e for nest in self.nests for e in nest.expressions[:-1])
        slid = [self.band.slide.first] if self.band and self.band.slide else []
        others = *slid, *self.guards, *(e for _, e in self.sizes), *(nest.destination for nest in self.nests)
        return tuple(e for e in walk(*read, *others) if e.op == "load")

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """All that it touches; those that it only reads come first."""
        return tuple(sorted(dict.fromkeys(e.value for e in self.loads), key=self.writes))

    def writes(self, buffer: Buffer) -> bool:
        return buffer.is_scratch or any(nest.destination.value is buffer for nest in self.nests)


def repeats(steps: Sequence[Step]) -> list[range]:
    """The steps of each loop, the inner ones first. The step before them decides on the first trip."""
    firsts: dict[Buffer, int] = {}
    return [
        range(firsts[step.goes_on], n + 1)
        for n, step in enumerate(steps)
        if step.goes_on and firsts.setdefault(step.goes_on, n + 1) <= n
    ]


@dataclass(frozen=True, eq=False)
class Store:
    """After these steps, a node's value is in a view. There are none for a value that was there already."""

    node: Node
    view: View
    steps: range
    guards: tuple[Expr, ...] = ()  # as for its steps
    becomes: Node | None = None  # what a loop carries into the next trip in this view


@dataclass(frozen=True)
class Overlap:
    """A chain's result may lie over its operand, if it starts at least `gap` bytes lower. That may be negative."""

    result: Buffer
    operand: Buffer
    gap: int

    @property
    def saving(self) -> int:
        return min(self.result.nbytes - max(self.gap, 0), self.operand.nbytes)


@dataclass(frozen=True, eq=False)
class Chain:
    """Steps that take turns: at each tick, each one is called, and computes a row or nothing."""

    steps: range
    ticks: int = 1
    windows: Mapping[Buffer, Buffer] = field(default_factory=dict)  # for a tensor, the few rows of it that exist
    overlap: Overlap | None = None


@dataclass(frozen=True)
class Piece:
    """After so many calls, these elements of a tensor's buffer lie in `buffer`, from `start` on."""

    calls: int
    elements: range
    buffer: Buffer
    start: int


@dataclass(frozen=True)
class Plan:
    """A run is a sequence of calls, by which the runner counts. Outside the chains, each step is one call.

    A loop makes its calls again for each trip.
    """

    target: Target
    steps: tuple[Step, ...]
    offsets: dict[Buffer, int]  # in bytes, into the arena, the state or the weights
    arena_size: int
    weights: bytes
    initial_state: bytes  # of the tensors that do not start at zeros, which come first
    live_size: int = 0  # the most bytes of tensors that are alive in the arena at once
    scratch_size: int = 0  # the most that one step needs beside those
    stores: tuple[Store, ...] = ()  # in order: the inputs, the states, and then every step once
    chains: tuple[Chain, ...] = ()
    state_size: int = 0
    cleared_size: int = 0  # the bytes of the state that a reset sets. The rest is for tensors that start empty.
    sizes: Mapping[Symbol, View] = field(default_factory=dict)  # where the value of each symbol is

    @cached_property
    def loops(self) -> list[range]:
        return repeats(self.steps)

    def address(self, buffer: Buffer, element: int, inputs: int, outputs: int) -> tuple[int, int]:
        """The runner's number for the memory that holds a buffer, and the byte in that where an element is."""
        first = {"inputs": 0, "outputs": inputs, "arena": inputs + outputs, "state": inputs + outputs + 1}
        is_dims = (buffer.space, buffer.port) in (("inputs", inputs), ("outputs", outputs))
        number = inputs + outputs + 2 if is_dims else first[buffer.space] + buffer.port
        return number, self.offsets.get(buffer, 0) + element * buffer.dtype.itemsize

    def chain_of(self, step: int) -> Chain | None:
        return next((chain for chain in self.chains if step in chain.steps), None)

    def call(self, step: int, tick: int = 0) -> int:
        """The number of a step's call at a tick. For the step after the last, it is the number of calls."""
        earlier = sum(len(chain.steps) * (chain.ticks - 1) for chain in self.chains if chain.steps.stop <= step)
        return step + earlier + (tick * len(chain.steps) if (chain := self.chain_of(step)) else 0)

    def pieces(self, store: Store) -> list[Piece]:
        """Says when and where a store's buffer is complete: all at once or, in a chain, row by row."""
        last, buffer = store.steps.stop - 1, store.view.buffer
        if not (chain := self.chain_of(last)):
            return [Piece(self.call(last + 1), range(buffer.size), buffer, 0)]
        held = chain.windows.get(buffer, buffer)
        if not (
            band := next((self.steps[n].band for n in chain.steps if n <= last and self.steps[n].writes(held)), None)
        ):
            return [Piece(self.call(chain.steps.start), range(buffer.size), buffer, 0)]
        pieces = []
        for row, start in enumerate(range(0, buffer.size, band.pitch)):
            calls = self.call(last, min(max(band.phase + band.period * row, 0), chain.ticks - 1)) + 1
            elements = range(start, min(start + band.pitch, buffer.size))
            pieces.append(Piece(calls, elements, held, start if held is buffer else held.size - band.pitch))
        return pieces
