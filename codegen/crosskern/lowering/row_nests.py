"""The step of a group of `Rows`. What lies between its first and its last node exists for one row, or one block."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from crosskern.ir import kinds
from crosskern.ir.define import broadcast_index, element
from crosskern.ir.dtypes import FLOAT32, INT32, DType
from crosskern.ir.expr import Expr, const, const_value, load, operand, substitute, transform
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, affine, as_index, axes, axis, dense_strides, reshaped
from crosskern.ir.sizes import lowest
from crosskern.lowering.arena import ALIGNMENT
from crosskern.lowering.bands import Banded, thread_axis
from crosskern.lowering.contraction import Contraction, Site
from crosskern.lowering.loops import nest_over
from crosskern.lowering.memory import Buffer, View, address
from crosskern.lowering.plan import Loop, Nest, Share
from crosskern.lowering.rows import Rows
from crosskern.lowering.threads import MIN_CYCLES, divide_loops, whole_parts
from crosskern.lowering.tiles import dot_tile

_BLOCK = 24  # queries, which share each tile of the keys while it is in the nearest cache
_MAX_FEW_QUERIES = 2  # for so few, it does not pay to transpose the keys

_Scratch = Callable[..., Expr]


def norm_nests(group: Rows, view: View, site: Site) -> Banded:
    rows, last = axes(view.shape[:-1]), group.last
    is_worth_threads = math.prod(a.extent for a in rows) > 1 and last.capacity > 2 * site.target.lanes * MIN_CYCLES / 8
    thread = axis(site.options.threads if is_worth_threads else 1)
    loops = tuple(Loop(a) for a in rows if a.length != 1)
    if thread.extent > 1:
        loops = divide_loops(loops, part := axis(thread.extent), thread.extent)
    nests = _row_nests(group, site, thread, rows, {last: lambda column: view.at((*rows, column))})
    return Banded(
        "rows", tuple(replace(x, shared=loops) for x in nests), *((part, thread) if thread.extent > 1 else (None, None))
    )


def attention_nests(group: Rows, site: Site) -> Banded:
    """For each head, it transposes the keys. For each block of queries, it computes scores, weights and results."""
    scores, last, target, thread = group.scores, group.last, site.target, thread_axis(site)
    assert scores
    *heads, query, feature = axes(last.shape)
    key, depth = axis(scores.shape[-1]), axis(scores.operands[0].shape[-1])
    padded = axis(-(-key.length // target.lanes) * target.lanes)
    sizes = (query.extent, padded.extent, depth.extent), (query.extent, feature.extent, key.extent)
    tiles = [dot_tile(*size, target, target.floats) for size in sizes]
    if (unit := math.lcm(tiles[0][0], tiles[1][0])) > _BLOCK:
        unit = min(tiles[0][0], tiles[1][0])
        tiles = [(unit, width) for _, width in tiles]
    height = unit * max(min(_BLOCK // unit, -(-query.extent // unit)), 1)
    block = axis(-(-query.length // height))
    share = Share(block, height)

    shared = *(Loop(a) for a in heads if a.length != 1), Loop(block)
    part = whole_parts(shared[:-1], thread.extent) if shared[1:] else thread
    if thread.extent > 1:
        part = axis(part.extent)
        shared = (
            (*divide_loops(shared[:-1], part, thread.extent), shared[-1])
            if shared[1:]
            else divide_loops(shared, part, thread.extent)
        )
    by_head, by_row = shared[:-1], (*shared, Loop(query, None, share))
    own = reshaped(heads, last.shape[:-2], scores.shape[:-2])
    in_block = partial(_scratch(FLOAT32, thread, height, padded.extent), query - block * height)

    def product(name: str, c: Contraction, tile: tuple[int, int], *parameters: str) -> Nest:
        loops = Loop(c.channels, tile[1]), Loop(query, tile[0], share)
        return replace(c.nest(name, f"{name}.h", tile, *parameters), loops=loops, shared=shared)

    def sums(c: Contraction, tile: tuple[int, int]) -> Nest:
        return product("open_dot", c, tile) if c.taps[0].symbols else product("dot", c, tile, "Exact")

    def plain(index: Sequence[Index], destination: Expr, value: Expr, loops: tuple[Loop, ...]) -> Nest:
        nest = nest_over(index, destination, value, target)
        assert nest
        return replace(nest, shared=loops)

    (q, k), v = scores.operands, last.operands[1]
    queries = site.view(q, None).at(broadcast_index((*own, query, depth), q.shape))
    transposed, rest = _scratch(FLOAT32, thread, depth.extent, padded.extent), axis(padded.length - key.length)
    many = [
        plain(
            (depth, key), transposed(depth, key), site.read(k, broadcast_index((*own, depth, key), k.shape)), by_head
        ),
        *(
            [plain((depth, rest), transposed(depth, rest + key.length), const(0, FLOAT32), by_head)]
            if rest.length
            else []
        ),
        sums(
            Contraction(
                (),
                query,
                padded,
                (depth,),
                (queries, transposed(depth, padded)),
                in_block(padded),
                operand(None, FLOAT32),
            ),
            tiles[0],
        ),
    ]
    few = [plain((key,), in_block(key), element(scores, (*own, query, key), site.read), by_row)]
    if lowest(query.length) <= _MAX_FEW_QUERIES < query.extent:
        is_few = const(query.length, INT32) <= _MAX_FEW_QUERIES
        first = [*(replace(nest, guard=~is_few) for nest in many), *(replace(nest, guard=is_few) for nest in few)]
    else:
        first = few if query.extent <= _MAX_FEW_QUERIES else many
    destination, value = site.epilogue((*heads, query, feature))
    places: dict[Node, _Scratch] = {scores: in_block, group.members[-1]: in_block}
    if parts := _quotient(group):  # it takes far fewer divisions to scale the results than the weights
        group, totals = replace(group, members=group.members[:-1]), _scratch(FLOAT32, thread, 1, height)
        places |= {parts[0]: in_block, parts[1]: lambda *_: totals(as_index(0), query - block * height)}
        total, result = places[parts[1]](), operand(None, FLOAT32)
        value = substitute(value, {result: result / total})
    weights = _row_nests(group, site, thread, (*heads, query), places)

    position = broadcast_index((*heads, key, feature), v.shape)
    values = site.read(v, position)
    if values.op != "load" or address(values).stride(key) is None or address(values).stride(feature) != 1:
        values = site.view(v, 1).at(position)
    results = Contraction((), query, feature, (key,), (in_block(key), values), destination, value)
    nests = *first, *(replace(nest, shared=by_row) for nest in weights), sums(results, tiles[1])
    return Banded("attention", nests, *((part, thread) if thread.extent > 1 else (None, None)))


def _quotient(group: Rows) -> tuple[Node, Node] | None:
    """The terms and the total, if the weights are a softmax that always has a term."""
    *others, weights = group.members
    if not (isinstance(weights.kind, kinds.Elementwise) and (body := weights.kind.body).op == "divide"):
        return None
    if any(arg.op != "operand" for arg in body.args):
        return None
    terms, total = (weights.operands[arg.value] for arg in body.args)
    is_total = isinstance(total.kind, kinds.Reduce) and total.kind.op == "add" and total.operands == (terms,)
    is_softmax = isinstance(terms.kind, kinds.Elementwise) and terms.kind.body.op == "exp" and _has_maximum(others)
    return (
        (terms, total)
        if is_total and is_softmax and others[-2:] == [terms, total] and lowest(terms.shape[-1])
        else None
    )


def _has_maximum(members: Sequence[Node]) -> bool:
    return any(isinstance(x.kind, kinds.Reduce) and x.kind.op == "max" for x in members)


def _row_nests(
    group: Rows, site: Site, thread: Index, rows: Sequence[Index], given: dict[Node, _Scratch]
) -> list[Nest]:
    """A nest for each member that has a given place or is kept. One that only a reduction reads is computed there."""
    readers = Counter(x for member in group.members for x in set(member.operands))
    reduced = {x for member in group.members if isinstance(member.kind, kinds.Reduce) for x in member.operands}
    places, nests, inside = {x: given[x] for x in [group.scores] if x}, [], set(group.members)

    def read(x: Node, index: Sequence[Index]) -> Expr:
        if x in places:
            return places[x](index[-1])
        return element(x, index, read) if x in inside else site.read(x, index)

    for x in group.members:
        if x in given or not (isinstance(x.kind, kinds.Reshape) or (x in reduced and readers[x] == 1)):
            column, shape = axis(x.shape[-1]), tuple(a.length for a in rows)
            place = given.get(x) or partial(_scratch(x.dtype, thread, 1, column.extent), as_index(0))
            value = read(x, (*reshaped(rows, shape, x.shape[:-1]), column))
            nest = nest_over(
                [column], place(column), transform(value, _scaling) if group.scores else value, site.target
            )
            nests += [nest] if nest else []
            places[x] = place
    return nests


def _scaling(e: Expr) -> Expr | None:
    """Multiplies scores where the graph divides them by a constant. That rounds far less than their sums do."""
    if e.op == "divide" and e.dtype == FLOAT32 and e.args[1].op == "const" and 1e-9 < const_value(e.args[1]) < 1e9:
        return e.args[0] * float(1 / const_value(e.args[1]))
    return None


def _scratch(dtype: DType, thread: Index, height: int, width: int) -> _Scratch:
    """A matrix for each thread. Its rows are an odd number of cache lines apart, so they do not compete for a set."""
    line = ALIGNMENT // dtype.itemsize
    pitch = (-(-width // line) | 1) * line if height * thread.extent > 1 else width
    shape = thread.extent, height, pitch
    buffer = Buffer("arena", dtype, math.prod(shape), is_scratch=True)
    return lambda *index: load(buffer, dtype, [affine(zip((thread, *index), dense_strides(shape), strict=True))])
