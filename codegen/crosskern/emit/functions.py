"""Writes one step of a plan as a C++ function."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from crosskern.emit.literals import number
from crosskern.ir.dtypes import C_TYPES, INT32, DType
from crosskern.ir.expr import Expr, const_value, walk
from crosskern.ir.index import Index
from crosskern.ir.scalars import identity
from crosskern.ir.traversal import postorder
from crosskern.lowering.memory import Buffer, address
from crosskern.lowering.plan import Loop, Nest, Step
from crosskern.lowering.units import is_caller_owned

_INLINE_LENGTH = 48  # a longer expression gets a line of its own


@dataclass(frozen=True)
class Function:
    """A step's C++ code. Equal steps give equal functions, whose parameters are the step's buffers."""

    parameters: str
    body: tuple[str, ...]


def pointer_type(step: Step, buffer: Buffer) -> str:
    return C_TYPES[buffer.dtype] if step.writes(buffer) else f"const {C_TYPES[buffer.dtype]}"


def origins(step: Step) -> dict[Buffer, int]:
    """Returns the element that each parameter points at: the first used, so an unrolled loop's steps are equal."""
    if step.unit.has_hvx:  # its parameters are aligned
        return dict.fromkeys(step.buffers, 0)
    return {e.value: address(e).low for e in sorted(step.loads, key=lambda e: -address(e).low)}


def function(step: Step) -> Function:
    names = {buffer: _name(step, buffer, n) for n, buffer in enumerate(step.buffers)}
    body: list[str] = []
    starts = origins(step)
    if step.band and (slide := step.band.slide):
        window = slide.first.value
        moving = f"slide_up<{window.size}, {slide.pitch}>({names[window]})"
        body.append(f"if ({slide.rows.start} <= row && row < {slide.rows.stop}) {moving};")
    for shared, nests in groupby(step.nests, lambda nest: nest.shared):
        writers = [_NestWriter(nest, names, starts, step) for nest in nests]
        lines = [line for writer in writers for line in (writer.lines if len(step.nests) == 1 else writer.scoped)]
        for loop in reversed(shared):
            lines = _enclosed(lines, *writers[0].loop(loop))
        body += lines
    parameters = [_parameter(step, buffer, name) for buffer, name in names.items()]
    declared = (f"[[maybe_unused]] Index {name}" for name in indices(step).values())
    return Function(", ".join([*parameters, *declared]), tuple(body))


def indices(step: Step) -> dict[Expr, str]:
    """Returns the index parameters that a step takes after its buffers."""
    named = (step.part, "part"), (step.thread, "thread"), (step.band.row if step.band else None, "row")
    return {axis: name for axis, name in named if axis is not None}


def _name(step: Step, buffer: Buffer, position: int) -> str:
    letter = "t" if buffer.is_scratch else "w" if buffer.space == "weights" else "x"
    return "y" if step.writes(buffer) and not buffer.is_scratch else f"{letter}{position}"


def _enclosed(lines: list[str], opening: str, closing: str) -> list[str]:
    return [opening, *(f"  {line}" for line in lines), closing]


def _parameter(step: Step, buffer: Buffer, name: str) -> str:
    # Nothing writes to the weights. Knowing that, the compiler loads a constant once for all the rows of a tile.
    restrict = " __restrict" if buffer.space == "weights" else ""
    aligned = " CROSSKERN_ALIGNED" if step.unit.has_hvx and not is_caller_owned(buffer) else ""
    return f"{pointer_type(step, buffer)}*{restrict} {name}{aligned}"


def _widens(source: DType, result: DType) -> bool:
    return source.kind in "iu" and result.kind in "iu" and np.can_cast(source, result)


def _is_table_within(e: Expr, extent: int) -> bool:
    """Whether `e` is read from constant positions that all lie on an axis of this extent."""
    if e.op != "load" or e.value.space != "weights" or e.dtype != INT32:
        return False
    positions = e.value.data
    return bool(positions.min() >= 0 and positions.max() < extent)


class _NestWriter:
    def __init__(self, nest: Nest, buffers: dict[Buffer, str], origins: dict[Buffer, int], step: Step) -> None:
        self.nest, self.buffers, self.origins, self.given = nest, buffers, origins, indices(step)
        self.lines: list[str] = []
        self.depth = 0
        self.texts: dict[Expr, str] = {}  # of the values that are in scope
        self.variables = 0
        parts = list(walk(nest.destination, nest.value))
        self.uses = Counter([nest.value, *(arg for e in parts for arg in e.args)])
        axes = dict.fromkeys(
            [*(loop.axis for loop in (*nest.shared, *nest.loops)), *(e for e in parts if e.op == "axis")]
        )
        self.axes = {axis: n for n, axis in enumerate(axes)}
        self.vectors: set[Expr] = set()  # what varies along the lanes, or comes from a kernel's vectors
        for e in parts:
            if e.op == "operand" or nest.lane in e.axes or (nest.kernel and self.vectors.intersection(e.args)):
                self.vectors.add(e)
        if nest.table is not None:
            self.line(f"const ByteTable table(reinterpret_cast<const uint8_t*>(&{self.element(nest.table)}));")
        with ExitStack() as blocks:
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
            self.store()

    @property
    def scoped(self) -> list[str]:
        return self.lines if self.nest.loops else _enclosed(self.lines, "{", "}")

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def block(self, opening: str, closing: str) -> Iterator[None]:
        self.line(opening)
        outside = dict(self.texts)
        self.depth += 1
        yield
        self.depth -= 1
        self.texts = outside
        self.line(closing)

    def variable(self, axis: Expr) -> str:
        return self.given.get(axis) or f"i{self.axes[axis]}"

    def count(self, axis: Expr | None) -> str:
        """Names the variable whose type gives the length of the current tile."""
        assert axis is not None
        return f"n{self.axes[axis]}"

    def parameter(self, axis: Expr, *users: Expr) -> str:
        """Declares an index parameter. An unused one has no name, or the compiler would warn."""
        return f"Index {self.variable(axis)}" if any(axis in e.axes for e in users) else "Index"

    def loop(self, loop: Loop) -> tuple[str, str]:
        """Returns the opening and the closing line of a loop."""
        i, extent, share, kernel = self.variable(loop.axis), loop.axis.extent, loop.share, self.nest.kernel
        span, which = (share.span, self.variable(share.index)) if share else (extent, "")
        if loop.only is not None:
            return f"if (const Index {i} = {self.index(loop.only)}; 0 <= {i} && {i} < {extent}) {{", "}"
        if loop.tile is None:
            start, stop = (f"{span} * {which}", f"end_of_share<{extent}, {span}>({which})") if share else (0, extent)
            return f"for (Index {i} = {start}; {i} < {stop}; ++{i}) {{", "}"
        is_counted = not kernel or loop.axis in (*kernel.counts, self.nest.lane)
        users = (*kernel.rows, *kernel.operands) if kernel and loop.axis is not self.nest.lane else (loop.axis,)
        index = self.parameter(loop.axis, self.nest.destination, self.nest.value, *users)
        count = f"auto {self.count(loop.axis)}" if is_counted else "auto"
        body = f"[&]({index}, {count}) {{"
        return f"tiles<{extent}, {loop.tile}{f', {span}>({which}, ' if share else '>('}{body}", "});"

    def call_kernel(self) -> None:
        kernel, lane = self.nest.kernel, self.nest.lane
        assert kernel and lane is not None
        counts = [self.count(a) for a in (*kernel.counts, lane)]
        for e in kernel.fetched:
            self.line(f"fetch<{address(e).stride(kernel.rows[0])}>({', '.join(counts)}, &{self.element(e)});")
        arguments = [*counts, *(f"&{self.element(e)}" for e in kernel.operands)]
        if kernel.ahead:
            count, first = kernel.ahead
            if len(kernel.operands) == 2:
                arguments.append("nullptr")  # no bias
            arguments.append(f"Ahead<{count}>{{&{self.element(first)}}}")
        self.line(f"auto tile = {kernel.name}<{', '.join(kernel.parameters)}>({', '.join(arguments)});")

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

    def element(self, load: Expr) -> str:
        return f"{self.buffers[load.value]}[{self.index(address(load) - self.origins[load.value])}]"

    def access(self, name: str, load: Expr) -> str:
        assert self.nest.lane is not None
        stride = address(load).stride(self.nest.lane)
        return f"{name}{'' if stride in (0, 1) else f'<{stride}>'}({self.count(self.nest.lane)}, &{self.element(load)}"

    def index(self, index: Index) -> str:
        terms = sorted(index.terms.items(), key=lambda term: -abs(term[1]))
        summands = [self.text(atom) if factor == 1 else f"{factor} * {self.text(atom)}" for atom, factor in terms]
        return " + ".join([*summands, *([str(index.offset)] if index.offset or not terms else [])]).replace("+ -", "- ")

    def scalar(self, e: Expr) -> str:
        """Writes a scalar expression. An index is cast, since its C++ type is not that of its value."""
        return f"int32_t({self.text(e)})" if isinstance(e, Index) else self.text(e)

    def vector(self, e: Expr) -> str:
        return self.text(e) if e in self.vectors else f"splat({self.scalar(e)})"

    def text(self, root: Expr) -> str:
        def needs(e: Expr) -> tuple[Expr, ...]:
            return () if e in self.texts or e.op == "reduce" else e.args

        for e in postorder([root], needs):
            if e not in self.texts:
                text = self.reduction(e) if e.op == "reduce" else self.operation(e)
                is_plain = isinstance(e, Index) or not e.args or e.op == "reduce"
                if not is_plain and (self.uses[e] > 1 or len(text) > _INLINE_LENGTH):
                    name = self.new_variable()
                    self.line(f"const auto {name} = {text};")
                    text = name
                self.texts[e] = text
        return self.texts[root]

    def new_variable(self) -> str:
        self.variables += 1
        return f"v{self.variables}"

    def operation(self, e: Expr) -> str:
        match e.op:
            case "const":
                return number(const_value(e))
            case "operand":
                return "result"
            case "axis":
                return self.variable(e)
            case "affine":
                return f"({self.index(e)})"  # type: ignore[arg-type]
            case "quotient" | "modulo":
                return f"({self.text(e.args[0])} {'/' if e.op == 'quotient' else '%'} {e.value})"
            case "clamp" if _is_table_within(e.args[0], e.value):
                return f"Index{{{self.text(e.args[0])}}}"
            case "clamp":
                return f"clamp_index<{e.value}>({self.text(e.args[0])})"
            case "load":
                return f"{self.access('load', e)})" if e in self.vectors else self.element(e)
        if e.op == "cast" and e in self.vectors and (e.value or _widens(e.args[0].dtype, e.dtype)):
            # Every integer fills a whole lane already.
            return f"truncated({self.text(e.args[0])})" if e.args[0].dtype.kind == "f" else self.text(e.args[0])
        name = f"convert<{C_TYPES[e.dtype]}, {C_TYPES[e.args[0].dtype]}>" if e.op == "cast" else e.op
        name += f"<{C_TYPES[e.dtype]}>" if e.op == "reinterpret" else ""
        return f"{name}({', '.join(map(self.vector if e in self.vectors else self.scalar, e.args))})"

    def reduction(self, e: Expr) -> str:
        term, axis = e.args
        assert isinstance(axis, Index)
        for outside in postorder([term], lambda part: () if part.axes <= e.axes else part.args):
            if outside.axes <= e.axes:
                self.text(outside)
        name, start = self.new_variable(), number(np.asarray(identity(e.value, e.dtype), e.dtype))
        head = f"{e.value.title()}, {axis.extent}>({f'splat({start})' if e in self.vectors else start}"
        if axis is self.nest.lane:
            opening = f"fold_lanes<{head}, [&]({self.parameter(axis, term)}, auto {self.count(axis)}) {{"
        else:
            opening = f"fold<{head}, [&]({self.parameter(axis, term)}) {{"
        with self.block(f"const auto {name} = {opening}", "});"):
            self.line(f"return {self.scalar(term)};")
        return name
