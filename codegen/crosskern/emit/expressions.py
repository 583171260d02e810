"""Writes scalar expressions as C++, on scalars or on vectors."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from crosskern.emit.literals import number
from crosskern.ir.dtypes import C_TYPES, INT32, DType
from crosskern.ir.expr import Expr, const_value, walk
from crosskern.ir.index import Index
from crosskern.ir.scalars import identity
from crosskern.ir.sizes import Atom, Quotient, Size, Symbol
from crosskern.ir.traversal import postorder
from crosskern.lowering.memory import Buffer, address

_INLINE_LENGTH = 48  # a longer expression gets a line of its own


def _widens(source: DType, result: DType) -> bool:
    return source.kind in "iu" and result.kind in "iu" and np.can_cast(source, result)


def _is_table_within(e: Expr, extent: int) -> bool:
    """Whether `e` is read from constant positions that all lie on an axis of this extent."""
    if e.op != "load" or e.value.space != "weights" or e.dtype != INT32:
        return False
    positions = e.value.data
    return bool(positions.min() >= 0 and positions.max() < extent)


@dataclass(frozen=True)
class Names:
    """What a step's function calls the things that it is given."""

    buffers: Mapping[Buffer, str]
    origins: Mapping[Buffer, int]  # the element that each points at
    indices: Mapping[Expr, str]
    symbols: Mapping[Symbol, str]


class Writer:
    """Collects the lines that evaluate some expressions, within loops over some axes."""

    def __init__(
        self,
        names: Names,
        roots: Sequence[Expr],
        loops: Sequence[Index] = (),
        lane: Index | None = None,
        has_kernel: bool = False,
    ) -> None:
        self.names, self.lane = names, lane
        self.lines: list[str] = []
        self.depth = 0
        self.texts: dict[Expr, str] = {}  # of the values that are in scope
        self.variables = 0
        parts = list(walk(*roots))
        self.uses = Counter([*roots[-1:], *(arg for e in parts for arg in e.args)])
        self.axes = {axis: n for n, axis in enumerate(dict.fromkeys([*loops, *(e for e in parts if e.op == "axis")]))}
        self.vectors: set[Expr] = set()  # what varies along the lanes, or comes from a kernel's vectors
        for e in parts:
            if e.op == "operand" or lane in e.axes or (has_kernel and self.vectors.intersection(e.args)):
                self.vectors.add(e)

    def size(self, size: int) -> str:
        """Writes an open size, or a number, as an Index."""

        def atom(part: Atom) -> str:
            if isinstance(part, Symbol):
                return self.names.symbols[part]
            if isinstance(part, Quotient):
                return f"floor_quotient<{part.divisor}>({self.size(part.dividend)})"
            return f"least({self.size(part.a)}, {self.size(part.b)})"

        if not isinstance(size, Size):
            return str(size)
        terms = (
            " * ".join([*([str(c)] if c != 1 or not own else []), *map(atom, own)]) for own, c in size.terms.items()
        )
        return " + ".join(terms).replace("+ -", "- ")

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
        return self.names.indices.get(axis) or f"i{self.axes[axis]}"

    def count(self, axis: Expr | None) -> str:
        """Names the variable whose type gives the length of the current tile."""
        assert axis is not None
        return f"n{self.axes[axis]}"

    def parameter(self, axis: Expr, *users: Expr) -> str:
        """Declares an index parameter. An unused one has no name, or the compiler would warn."""
        return f"Index {self.variable(axis)}" if any(axis in e.axes for e in users) else "Index"

    def element(self, load: Expr) -> str:
        return f"{self.names.buffers[load.value]}[{self.index(address(load) - self.names.origins[load.value])}]"

    def access(self, name: str, load: Expr) -> str:
        assert self.lane is not None
        stride = address(load).stride(self.lane)
        return f"{name}{'' if stride in (0, 1) else f'<{stride}>'}({self.count(self.lane)}, &{self.element(load)}"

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
            case "open":
                return f"({self.size(e.value)})" if " " in self.size(e.value) else self.size(e.value)
            case "size":
                return f"int64_t({self.size(e.value)})"
            case "product" | "ratio":
                return f"({self.text(e.args[0])} {'*' if e.op == 'product' else '/'} ({self.text(e.args[1])}))"
            case "least":
                return f"least({self.text(e.args[0])}, {self.text(e.args[1])})"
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
        start = f"splat({start})" if e in self.vectors else start
        head = (
            f"{e.value.title()}>({self.size(axis.length)}, {start}"
            if axis.symbols
            else f"{e.value.title()}, {axis.extent}>({start}"
        )
        if axis is self.lane:
            opening = f"fold_lanes<{head}, [&]({self.parameter(axis, term)}, auto {self.count(axis)}) {{"
        else:
            opening = f"fold<{head}, [&]({self.parameter(axis, term)}) {{"
        with self.block(f"const auto {name} = {opening}", "});"):
            self.line(f"return {self.scalar(term)};")
        return name
