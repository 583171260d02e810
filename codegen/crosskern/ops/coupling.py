"""The probabilities of classes from those of their pairs, by the second method of Wu, Lin and Weng (2004)."""

import numpy as np

from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Routine
from crosskern.ops.basic import apply, constant
from crosskern.ops.movement import matrix_transpose
from crosskern.ops.reductions import reduce
from crosskern.ops.routines import routine

_SWEEPS, _TOLERANCE = 100, 0.005  # LIBSVM's


def coupled(wins: Node) -> Node:
    """`wins[row, i, j]` is the probability of class i, given that it is i or j. The diagonal is 0."""
    rows, classes, _ = wins.shape
    losses = matrix_transpose(wins)
    squares = reduce("add", apply("multiply", losses, losses), [2])
    is_diagonal = constant(np.eye(classes, dtype=bool))
    q = apply(lambda own, s, win, loss: select(own, s, -win * loss), is_diagonal, squares, wins, losses)
    kind = Routine("couple", "coupling.h", (rows, classes), _couple, lambda _: 4 * classes, _error)
    return routine(kind, [q], (rows, classes), FLOAT32)


def _couple(rows: int, classes: int, q: Array) -> Array:
    p = np.full((rows, classes), 1 / classes)
    for _ in range(_SWEEPS):
        slopes = np.einsum("nij,nj->ni", q, p)
        is_far = (np.abs(slopes - np.vecdot(p, slopes)[:, None]) >= _TOLERANCE / classes).any(1)
        if not is_far.any():
            break
        for i in range(classes):
            slopes = np.einsum("nij,nj->ni", q, p)
            p[:, i] += np.where(is_far, (np.vecdot(p, slopes) - slopes[:, i]) / q[:, i, i], 0)
            p /= p.sum(1, keepdims=True)
    return p


def _error(q: Array) -> Array:
    return np.full(q.shape[:2], np.finfo(FLOAT32).eps)
