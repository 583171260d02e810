"""Writes one step of a plan as a C++ function."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from itertools import groupby

from crosskern.emit.expressions import Names, Writer
from crosskern.ir.dtypes import C_TYPES
from crosskern.ir.expr import Expr, substitute
from crosskern.ir.index import as_index
from crosskern.ir.sizes import Size
from crosskern.lowering.memory import Buffer, address
from crosskern.lowering.plan import Loop, Nest, Step
from crosskern.lowering.units import is_caller_owned


@dataclass(frozen=True)
class Function:
    """A step's C++ code. Equal steps give equal functions, whose parameters are the step's buffers."""

    parameters: str
    body: tuple[str, ...]


def pointer_type(step: Step, buffer: Buffer) -> str:
    return C_TYPES[buffer.dtype] if step.writes(buffer) else f"const {C_TYPES[buffer.dtype]}"


def origins(step: Step) -> dict[Buffer, int]:
    """Returns the element that each parameter points at: the first used, so that more steps are equal."""
    if step.unit.has_hvx:  # its parameters are aligned
        return dict.fromkeys(step.buffers, 0)
    return {e.value: max(address(e).low, 0) for e in sorted(step.loads, key=lambda e: -address(e).low)}


def function(step: Step) -> Function:
    names = {buffer: _name(step, buffer, n) for n, buffer in enumerate(step.buffers)}
    body: list[str] = []
    starts = origins(step)
    if step.band and (slide := step.band.slide):
        window = slide.first.value
        moving = f"slide_up<{window.size}, {slide.pitch}>({names[window]})"
        body.append(f"if ({slide.rows.start} <= row && row < {slide.rows.stop}) {moving};")
    given = Names(names, starts, indices(step), {symbol: f"s{n}" for n, (symbol, _) in enumerate(step.sizes)})
    head = Writer(given, step.guards)
    for symbol, value in step.sizes:
        head.line(f"[[maybe_unused]] const Index {given.symbols[symbol]} = {head.element(value)};")
    for guard in step.guards:
        head.line(f"if (!holds({head.text(guard)})) return;")
    nests = _nested([_NestWriter(nest, given) for nest in step.nests], 0, len(step.nests) > 1 or head.variables > 0)
    body += head.lines + nests
    parameters = [_parameter(step, buffer, name) for buffer, name in names.items()]
    declared = (f"[[maybe_unused]] Index {name}" for name in indices(step).values())
    return Function(", ".join([*parameters, *declared]), tuple(body))


def _nested(writers: Sequence["_NestWriter"], depth: int, is_scoped: bool) -> list[str]:
    """The nests' lines, within their shared loops from this depth on."""
    lines = []
    for loops, neighbours in groupby(writers, lambda writer: writer.nest.shared[depth : depth + 1]):
        first, *others = neighbours
        if loops:
            lines += _enclosed(_nested([first, *others], depth + 1, is_scoped), *first.loop(*loops))
        else:
            lines += [line for writer in (first, *others) for line in (writer.scoped if is_scoped else writer.lines)]
    return lines


def indices(step: Step) -> dict[Expr, str]:
    """Returns the index parameters that a step takes after its buffers."""
    named = (step.part, "part"), (step.thread, "thread"), (step.band.row if step.band else None, "row")
    return {axis: name for axis, name in named if axis is not None}


def _name(step: Step, buffer: Buffer, position: int) -> str:
    letter = "t" if buffer.is_scratch else "w" if buffer.space == "weights" else "x"
    is_result = step.writes(buffer) and not buffer.is_scratch
    return "y" if is_result and buffer is step.nests[-1].destination.value else f"{letter}{position}"


def _enclosed(lines: list[str], opening: str, closing: str) -> list[str]:
    return [opening, *(f"  {line}" for line in lines), closing]


def _parameter(step: Step, buffer: Buffer, name: str) -> str:
    # Nothing writes to the weights. Knowing that, the compiler loads a constant once for all the rows of a tile.
    restrict = " __restrict" if buffer.space == "weights" else ""
    aligned = " CROSSKERN_ALIGNED" if step.unit.has_hvx and not is_caller_owned(buffer) else ""
    return f"{pointer_type(step, buffer)}*{restrict} {name}{aligned}"


class _NestWriter(Writer):
    def __init__(self, nest: Nest, names: Names) -> None:
        loops = [loop.axis for loop in (*nest.shared, *nest.loops)]
        super().__init__(names, (nest.destination, nest.value), loops, nest.lane, bool(nest.kernel))
        self.nest = nest
        if nest.table is not None:
            self.line(f"const ByteTable table(reinterpret_cast<const uint8_t*>(&{self.element(nest.table)}));")
        with ExitStack() as blocks:
            if nest.guard is not None:
                blocks.enter_context(self.block(f"if ({self.text(nest.guard)}) {{", "}"))
            for loop in nest.loops:
                blocks.enter_context(self.block(*self.loop(loop)))
                if test := loop.condition:
                    addresses = ", ".join(f"&{self.element(e)}" for e in test.operands)
                    self.line(f"if (!{test.name}<{', '.join(test.parameters)}>({addresses})) continue;")
            if kernel := nest.kernel:
                self.call_kernel()
                if kernel.rows_at_once:
                    row = self.variable(kernel.rows[0])
                    opening = f"by_rows<{kernel.rows_at_once}>(tile, {row}, [&](Index {row}, auto& tile) {{"
                    blocks.enter_context(self.block(opening, "});"))
                blocks.enter_context(self.epilogue())
            if nest.routine:
                arguments = map(self.argument, (*nest.routine.operands, nest.destination))
                self.line(f"{nest.routine.name}({', '.join(arguments)});")
            else:
                self.store()

    @property
    def scoped(self) -> list[str]:
        return self.lines if self.nest.loops and self.nest.guard is None else _enclosed(self.lines, "{", "}")

    def loop(self, loop: Loop) -> tuple[str, str]:
        """Returns the opening and the closing line of a loop."""
        i, extent, share = self.variable(loop.axis), loop.axis.extent, loop.share
        span, which = (share.span, self.variable(share.index)) if share else (extent, "")
        if loop.only is not None:
            return f"if (const Index {i} = {self.index(loop.only)}; 0 <= {i} && {i} < {extent}) {{", "}"
        if isinstance(length := loop.axis.length, Size):
            return self.open_loop(loop, length)
        if loop.tile is None:
            start, stop = (f"{span} * {which}", f"end_of_share<{extent}, {span}>({which})") if share else (0, extent)
            return f"for (Index {i} = {start}; {i} < {stop}; ++{i}) {{", "}"
        return f"tiles<{extent}, {loop.tile}{f', {span}>({which}, ' if share else '>('}{self.tile_body(loop)}", "});"

    def open_loop(self, loop: Loop, length: Size) -> tuple[str, str]:
        i, start, stop = self.variable(loop.axis), "0", self.size(length)
        if share := loop.share:
            start = f"{share.span} * {self.variable(share.index)}"
            stop = f"least({start} + {share.span}, {stop})"
        if loop.tile is None:
            return f"for (Index {i} = {start}; {i} < {stop}; ++{i}) {{", "}"
        unit = math.gcd(loop.tile, *length.terms.values())
        return f"open_tiles<{loop.tile}, {length.high}, {unit}>({start}, {stop}, {self.tile_body(loop)}", "});"

    def tile_body(self, loop: Loop) -> str:
        kernel = self.nest.kernel
        is_counted = not kernel or loop.axis in (*kernel.counts, self.nest.lane)
        users = (*kernel.rows, *kernel.operands) if kernel and loop.axis is not self.nest.lane else (loop.axis,)
        index = self.parameter(loop.axis, self.nest.destination, self.nest.value, *users)
        count = f"auto {self.count(loop.axis)}" if is_counted else "auto"
        mark = "[[maybe_unused]] " * (loop.axis.extent == 1 and bool(loop.axis.symbols))  # no address has the axis
        return f"[&]({mark}{index}, {mark}{count}) {{"

    def call_kernel(self) -> None:
        kernel, lane = self.nest.kernel, self.nest.lane
        assert kernel and lane is not None
        counts = [self.count(a) for a in (*kernel.counts, lane)]
        for e in kernel.fetched:
            self.line(f"fetch<{address(e).stride(kernel.rows[0])}>({', '.join(counts)}, &{self.element(e)});")
        arguments = [*counts, *(f"&{self.element(e)}" for e in kernel.operands)]
        if kernel.depth is not None:
            arguments.append(self.size(kernel.depth.length))
        if kernel.ahead:
            count, first = kernel.ahead
            if len(kernel.operands) == 2:
                arguments.append("nullptr")  # no bias
            arguments.append(f"Ahead<{count}>{{&{self.element(first)}}}")
        self.line(f"auto tile = {kernel.name}<{', '.join(kernel.parameters)}>({', '.join(arguments)});")

    def argument(self, e: Expr) -> str:
        """Writes a routine's size, or the address of a tensor's first element."""
        if e.op != "load":
            return self.text(e)
        return f"&{self.element(substitute(e, dict.fromkeys(e.axes, as_index(0))))}"

    def epilogue(self) -> AbstractContextManager[None]:
        nest, kernel, lane = self.nest, self.nest.kernel, self.nest.lane
        assert kernel and lane is not None
        users = (nest.value,) if nest.packing else (nest.destination, nest.value)
        position = ", ".join(self.parameter(a, *users) for a in (*kernel.rows, lane))
        result = "auto result" if any(e.op == "operand" for e in self.uses) else "auto"
        origin = ", ".join(map(self.variable, (*kernel.rows, lane)))
        if codes := nest.packing:
            stride = address(nest.destination).stride(kernel.rows[0])
            terms, place = f"{stride}, {codes.low}, {codes.high}, {codes.offset}", self.element(nest.destination)
            store = f"store_codes<{terms}>(&{place}"
            lanes = f"[[maybe_unused]] auto {self.count(lane)}"
            return self.block(f"{store}, tile.map({origin}, [&]({position}, {lanes}, {result}) {{", "}));")
        return self.block(f"tile.each({origin}, [&]({position}, auto {self.count(lane)}, {result}) {{", "});")

    def store(self) -> None:
        destination, value = self.nest.destination, self.nest.value
        if self.nest.packing:
            self.line(f"return {self.vector(value)};")
        elif (table := self.nest.table) is not None:
            call = self.access(f"translate<{C_TYPES[table.dtype]}>", destination)
            self.line(f"{call}, &{self.element(value)}, table);")
        elif self.nest.is_move:
            name, source = ("move", f"&{self.element(value)}") if value.op == "load" else ("fill", self.text(value))
            self.line(f"{self.access(name, destination)}, {source});")
        elif self.nest.kernel or destination in self.vectors:
            self.line(f"{self.access('store', destination)}, {self.vector(value)});")
        else:
            self.line(f"{self.element(destination)} = {self.scalar(value)};")
