"""Writes one step of a plan as a kernel for Huawei's AscendNPU IR compiler, in MLIR's own dialects.

It has the form that the compiler takes from Triton: each core copies tiles out of global memory, computes on them as
tensors, and copies the result back. The compiler chooses the on-chip buffers and synchronises the pipes.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from crosskern.emit.functions import origins
from crosskern.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, DType
from crosskern.ir.expr import Expr, const, const_value
from crosskern.ir.index import Index
from crosskern.ir.scalars import identity
from crosskern.ir.traversal import postorder
from crosskern.lowering.ascend import CORES, factors, reduction, stride, trips
from crosskern.lowering.ascend_ops import lookup_of
from crosskern.lowering.memory import address
from crosskern.lowering.plan import Loop, Nest, Step

_LONG_SUM = 256  # trips

# For floats, and for integers.
_OPERATIONS = {
    "add": ("arith.addf", "arith.addi"),
    "subtract": ("arith.subf", "arith.subi"),
    "multiply": ("arith.mulf", "arith.muli"),
    "divide": ("arith.divf", ""),
    "negate": ("arith.negf", ""),
    "abs": ("math.absf", ""),
    **dict.fromkeys(("max", "at_least"), ("arith.maximumf", "arith.maxsi")),
    **dict.fromkeys(("min", "at_most"), ("arith.minimumf", "arith.minsi")),
    "less": ("arith.cmpf olt,", "arith.cmpi slt,"),
    "less_equal": ("arith.cmpf ole,", "arith.cmpi sle,"),
    "equal": ("arith.cmpf oeq,", "arith.cmpi eq,"),
    "bit_and": ("", "arith.andi"),
    "bit_or": ("", "arith.ori"),
    "bit_xor": ("", "arith.xori"),
    "shift_left": ("", "arith.shli"),
    "shift_right": ("", "arith.shrsi"),
    **{name: (f"math.{name}", "") for name in ("floor", "sqrt", "exp", "log", "tanh", "erf")},
}


@dataclass(frozen=True)
class Kernel:
    """Equal steps give equal kernels, whose parameters are the step's buffers."""

    unit: str
    blocks: int  # how many cores share its tiles
    elements: tuple[str, ...]  # the type of each parameter's
    body: tuple[str, ...]


def kernel(step: Step) -> Kernel:
    writer = _Writer(step)
    for nest in step.nests:
        writer.nest(nest)
    unit, tiles = step.unit.unit, max(math.prod(map(trips, nest.loops)) for nest in step.nests)
    constants = (f"%c{n} = arith.constant {n} : index" for n in sorted(writer.numbers))
    elements = tuple(_stored(buffer.dtype) for buffer in step.buffers)
    return Kernel(unit, min(tiles, CORES[unit]), elements, (*constants, *writer.lines))


def _stored(dtype: DType) -> str:
    return "f32" if dtype == FLOAT32 else f"i{8 * dtype.itemsize}"


def _held(dtype: DType) -> str:
    return {BOOL: "i1", FLOAT32: "f32", INT64: "i64"}.get(dtype, "i32")


def _shaped(kind: str, sizes: Sequence[int], element: str) -> str:
    return f"{kind}<{'x'.join([*map(str, sizes), element])}>"


def _operation(name: str, dtype: DType) -> str:
    for_floats, for_integers = _OPERATIONS[name]
    return for_floats if dtype == FLOAT32 else for_integers


@dataclass(frozen=True)
class _Tile:
    starts: Mapping[Index, str]  # of each loop around it
    sizes: Mapping[Index, int]  # of the axes that its tensors have
    known: dict[Expr, str] = field(default_factory=dict)

    def type(self, element: str) -> str:
        return _shaped("tensor", [*self.sizes.values()], element)

    def along(self, *axes: Index) -> "_Tile":
        return _Tile(self.starts, {a: self.sizes[a] for a in axes})


class _Writer:
    def __init__(self, step: Step) -> None:
        self.lines: list[str] = []
        self.numbers: set[int] = set()
        self._names = {buffer: f"%arg{n}" for n, buffer in enumerate(step.buffers)}
        self._is_vector = step.unit.unit == "vector"
        self._origins, self._count, self._depth = origins(step), 0, 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self) -> str:
        self._count += 1
        return f"%{self._count}"

    def op(self, text: str) -> str:
        self.line(f"{(name := self.name())} = {text}")
        return name

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def number(self, value: int) -> str:
        self.numbers.add(value)
        return f"%c{value}"

    def index_op(self, name: str, x: str, value: int) -> str:
        if value == 1 and name in ("muli", "divsi"):
            return x
        return self.op(f"arith.{name} {x}, {self.number(value)} : index")

    def starts(self, counter: str, loops: Sequence[Loop], counts: Sequence[int]) -> dict[Index, str]:
        """Says where each loop is, when one counter runs through all their trips."""
        starts, inner = {}, 1
        for loop, count in reversed([*zip(loops, counts, strict=True)]):
            if count > 1:
                tile, trip = loop.tile or 1, self.index_op("divsi", counter, inner)
                inner *= count
                if inner < math.prod(counts):
                    trip = self.index_op("remsi", trip, count)
                start, overruns = self.index_op("muli", trip, tile), count * tile > loop.axis.extent
                starts[loop.axis] = self.index_op("minsi", start, loop.axis.extent - tile) if overruns else start
        return starts

    def nest(self, nest: Nest) -> None:
        counter, counts = self.name(), [*map(trips, nest.loops)]
        with self.block(f"scf.for {counter} = %first to {self.number(math.prod(counts))} step %cores"):
            tile = _Tile(self.starts(counter, nest.loops, counts), {x.axis: x.tile for x in nest.loops if x.tile})
            value, element = nest.value, _stored(nest.destination.dtype)
            if nest.run:
                result = self.reduced(value, tile, nest.run, self.multiplied if nest.is_product else self.folded)
            elif value.op == "const":
                result = self.filled(self.scalar(value, element), element, tile)
            elif value.op == "load":
                result = self.load(value, tile)
            else:
                result = self.converted(self.value(value, tile), _held(value.dtype), element, tile)
            place, kind = self.window(nest.destination, tile)
            self.line(
                f"bufferization.materialize_in_destination {result} in writable {place}"
                f" : ({tile.type(element)}, {kind}) -> ()"
            )

    def offset(self, access: Expr, tile: _Tile) -> str:
        where = address(access)
        total = self.number(where.offset - self._origins[access.value])
        for along, step in where.terms.items():
            if along in tile.starts:
                term = self.index_op("muli", tile.starts[along], step)
                total = term if total == "%c0" else self.op(f"arith.addi {total}, {term} : index")
        return total

    def window(self, access: Expr, tile: _Tile) -> tuple[str, str]:
        """Returns a tile's place in global memory, and the type of that."""
        sizes, strides, span = [*tile.sizes.values()], list[int](), 1
        for along, size in reversed([*tile.sizes.items()]):
            strides.insert(0, stride(access, along) if size > 1 else span)
            span = strides[0] * size
        element, offset = _stored(access.dtype), self.offset(access, tile)
        kind = _shaped("memref", sizes, f"{element}, strided<{strides}, offset: ?>")
        layout = f"offset: [{offset}], sizes: {sizes}, strides: {strides}"
        source = self._names[access.value]
        return self.op(f"memref.reinterpret_cast {source} to {layout} : memref<?x{element}> to {kind}"), kind

    def load(self, access: Expr, tile: _Tile) -> str:
        """Copies a tile onto the chip. Along an axis that its address ignores, it is read once and repeated."""
        element = _stored(access.dtype)
        if (lookup := lookup_of(access)) is not None:
            return self.looked_up(access, lookup, tile)
        if not any(stride(access, a) for a in tile.sizes):
            return self.filled(self.element(access, self.offset(access, tile)), element, tile)
        read = tile.along(*(a for a, size in tile.sizes.items() if size == 1 or stride(access, a)))
        tensor = self.copied(access, read)
        if not (repeated := [n for n, a in enumerate(tile.sizes) if a not in read.sizes]):
            return tensor
        operands = f"ins({tensor} : {read.type(element)}) outs({self.empty(element, tile)})"
        return self.op(f"linalg.broadcast {operands} dimensions = {repeated}")

    def copied(self, access: Expr, tile: _Tile) -> str:
        place, kind = self.window(access, tile)
        local = _shaped("memref", [*tile.sizes.values()], _stored(access.dtype))
        room = self.op(f"memref.alloc() : {local}")
        self.line(f"memref.copy {place}, {room} : {kind} to {local}")
        return self.op(f"bufferization.to_tensor {room} restrict writable : {local}")

    def element(self, access: Expr, offset: str) -> str:
        element = _stored(access.dtype)
        kind = f"memref<1x{element}, strided<[1], offset: ?>>"
        layout = f"offset: [{offset}], sizes: [1], strides: [1] : memref<?x{element}> to {kind}"
        place = self.op(f"memref.reinterpret_cast {self._names[access.value]} to {layout}")
        return self.op(f"memref.load {place}[{self.number(0)}] : {kind}")

    def looked_up(self, access: Expr, lookup: Index, tile: _Tile) -> str:
        """Reads a table an element at a time."""
        codes, integers, kind = self.value(lookup.args[0], tile), tile.type("i32"), tile.type(_stored(access.dtype))
        for name, bound in (("maxsi", lookup.low), ("minsi", lookup.high)):
            codes = self.op(f"arith.{name} {codes}, {self.value(const(bound, INT32), tile)} : {integers}")
        first = self.offset(access, tile)

        def fill(position: list[str], tensor: str) -> str:
            if sizes := [*tile.sizes.values()][len(position) :]:
                return self.loop(sizes[0], tensor, kind, lambda n, so_far: fill([*position, n], so_far))
            code = self.op(f"tensor.extract {codes}[{', '.join(position)}] : {integers}")
            step = self.op(f"arith.index_cast {code} : i32 to index")
            entry = self.element(access, self.op(f"arith.addi {first}, {step} : index"))
            return self.op(f"tensor.insert {entry} into {tensor}[{', '.join(position)}] : {kind}")

        return fill([], self.op(f"tensor.empty() : {kind}"))

    def empty(self, element: str, tile: _Tile) -> str:
        return f"{self.op(f'tensor.empty() : {tile.type(element)}')} : {tile.type(element)}"

    def scalar(self, constant: Expr, element: str) -> str:
        value = const_value(constant)
        literal = f"0x{int(value.view('uint32')):08X}" if element == "f32" else int(value)
        return self.op(f"arith.constant {literal} : {element}" + (f"  // {value}" if element == "f32" else ""))

    def filled(self, scalar: str, element: str, tile: _Tile) -> str:
        operands = f"ins({scalar} : {element}) outs({self.empty(element, tile)})"
        return self.op(f"linalg.fill {operands} -> {tile.type(element)}")

    def converted(self, x: str, source: str, element: str, tile: _Tile) -> str:
        if source == element:
            return x
        if "f32" in (source, element):
            name = "fptosi" if source == "f32" else "sitofp"
        else:
            name = "extsi" if int(source[1:]) < int(element[1:]) else "trunci"
        return self.op(f"arith.{name} {x} : {tile.type(source)} to {tile.type(element)}")

    def value(self, root: Expr, tile: _Tile) -> str:
        def operands(e: Expr) -> Sequence[Expr]:
            return () if e.op in ("load", "reduce") or e in tile.known else e.args

        for e in postorder([root], operands):
            if e not in tile.known:
                tile.known[e] = self.computed(e, tile)
        return tile.known[root]

    def computed(self, e: Expr, tile: _Tile) -> str:
        element = _held(e.dtype)
        if e.op == "const":
            return self.filled(self.scalar(e, element), element, tile)
        if e.op == "load":
            x = self.converted(self.load(e, tile), _stored(e.dtype), element, tile)
            if e.dtype == UINT8:
                return self.op(f"arith.andi {x}, {self.value(const(255, INT32), tile)} : {tile.type(element)}")
            return x
        if e.op == "reduce":
            return self.reduced(e, tile, None, self.accumulated)
        operands = ", ".join(tile.known[x] for x in e.args)
        if e.op == "cast":
            return self.converted(operands, _held(e.args[0].dtype), element, tile)
        if e.op == "select":
            return self.op(f"arith.select {operands} : {tile.type('i1')}, {tile.type(element)}")
        dtype = e.args[0].dtype
        return self.op(f"{_operation(e.op, dtype)} {operands} : {tile.type(_held(dtype))}")

    def loop(self, count: int | str, initial: str, kind: str, body: Callable[[str, str], str], first: str = "") -> str:
        """A loop that carries one tensor. The body gets the counter and that tensor, and returns the next."""
        result, counter, carried = self.name(), self.name(), self.name()
        stop = self.number(count) if isinstance(count, int) else count
        bounds = f"{first or self.number(0)} to {stop} step {self.number(1)}"
        with self.block(f"{result} = scf.for {counter} = {bounds} iter_args({carried} = {initial}) -> {kind}"):
            self.line(f"scf.yield {body(counter, carried)} : {kind}")
        return result

    def reduced(self, e: Expr, tile: _Tile, run: Loop | None, add: Callable[[Expr, _Tile, str], str]) -> str:
        """Goes through a reduction's axes, of which `run` is taken a tile at a time, with a shorter last tile."""
        taps = [Loop(a) for a in reduction(e)[1] if not (run and a is run.axis)]
        total, kind, counts = self.identity(e, tile), tile.type(_held(e.dtype)), [*map(trips, taps)]

        def through(loops: Sequence[Loop], counts: Sequence[int], inner: _Tile, initial: str) -> str:
            def trip(counter: str, so_far: str) -> str:
                return add(e, _Tile({**inner.starts, **self.starts(counter, loops, counts)}, inner.sizes), so_far)

            def block(number: str, so_far: str) -> str:
                first = self.index_op("muli", number, length)
                stop = self.index_op("minsi", self.index_op("addi", first, length), count)
                return self.op(
                    f"arith.addf {so_far}, {self.loop(stop, self.identity(e, tile), kind, trip, first)} : {kind}"
                )

            # A long sum of floats on the vector unit goes by blocks, to stay accurate.
            if (count := math.prod(counts)) > _LONG_SUM and (e.value, e.dtype) == ("add", FLOAT32) and self._is_vector:
                length = math.isqrt(count)
                return self.loop(-(-count // length), initial, kind, block)
            return self.loop(count, initial, kind, trip)

        if not (run and run.tile):
            return through(taps, counts, tile, total)
        whole, rest = divmod(run.axis.extent, run.tile)
        total = through([*taps, run], [*counts, whole], _Tile(tile.starts, {**tile.sizes, run.axis: run.tile}), total)
        if not rest:
            return total
        last = _Tile({**tile.starts, run.axis: self.number(whole * run.tile)}, {**tile.sizes, run.axis: rest})
        return through(taps, counts, last, total)

    def identity(self, e: Expr, tile: _Tile) -> str:
        element = _held(e.dtype)
        return self.filled(self.scalar(const(identity(e.value, e.dtype), e.dtype), element), element, tile)

    def accumulated(self, e: Expr, tile: _Tile, total: str) -> str:
        term = self.value(reduction(e)[0], tile)
        return self.op(f"{_operation(e.value, e.dtype)} {total}, {term} : {tile.type(_held(e.dtype))}")

    def folded(self, e: Expr, tile: _Tile, total: str) -> str:
        """Reduces each row of a tile along its lanes."""
        term, rows = self.value(reduction(e)[0], tile), tile.along(next(iter(tile.sizes)))
        element, operation = _held(e.dtype), _operation(e.value, e.dtype)
        operands = f"ins({term} : {tile.type(element)}) outs({self.identity(e, rows)} : {rows.type(element)})"
        result, a, b = self.name(), self.name(), self.name()
        with self.block(f"{result} = linalg.reduce {operands} dimensions = [1] ({a}: {element}, {b}: {element})"):
            self.line(f"linalg.yield {self.op(f'{operation} {a}, {b} : {element}')} : {element}")
        return self.op(f"{operation} {total}, {result} : {rows.type(element)}")

    def multiplied(self, e: Expr, tile: _Tile, total: str) -> str:
        (x, w), (rows, columns, depth) = factors(reduction(e)[0]), tile.sizes
        left, right = tile.along(rows, depth), tile.along(depth, columns)
        element, sums = _stored(x.dtype), tile.along(rows, columns).type(_held(e.dtype))
        operands = f"{self.copied(x, left)}, {self.copied(w, right)} : {left.type(element)}, {right.type(element)}"
        return self.op(f'linalg.matmul {{input_precision = "ieee"}} ins({operands}) outs({total} : {sums}) -> {sums}')
