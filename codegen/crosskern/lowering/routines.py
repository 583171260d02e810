"""Calls a routine, which takes and gives dense tensors."""

import math
from collections.abc import Sequence

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import DType, Shape
from crosskern.ir.expr import Expr, const, load
from crosskern.ir.index import as_index, axis, dense_strides
from crosskern.lowering.memory import Buffer, View, dense, scratch
from crosskern.lowering.plan import Call, Nest


def is_dense(view: View) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(view.shape, view.strides, dense_strides(view.shape), strict=True))


def dense_scratch(shape: Shape, dtype: DType) -> View:
    """Its strides follow its open extents, so that it has no gaps."""
    return dense(scratch(shape, dtype).buffer, shape)


def routine_nest(kind: kinds.Routine, operands: Sequence[View], result: View, lanes: int) -> Nest:
    if kind.work:
        words = max(-(-kind.work(lanes) // 8), 1)
        operands = [*operands, dense(Buffer("arena", np.dtype(np.uint64), words, is_scratch=True), (words,))]
    call = Call(kind.name, kind.header, (*map(as_index, kind.sizes), *map(_every_element, operands)))
    return Nest((), _every_element(result), const(0, result.buffer.dtype), routine=call)


def _every_element(view: View) -> Expr:
    count = math.prod(view.shape)
    return view.buffer.at(axis(count) + view.offset) if count else load(view.buffer, view.buffer.dtype, [as_index(0)])
