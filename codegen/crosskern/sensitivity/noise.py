"""Adds random errors of the size that rounding causes in a correct implementation."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from crosskern.ir import kinds
from crosskern.ir.c_calls import CCall
from crosskern.ir.dtypes import FLOAT32, INT32, Array, DType, carrier
from crosskern.ir.evaluate import Disturb, node_value
from crosskern.ir.graph import Node
from crosskern.ir.sizes import highest
from crosskern.sensitivity.bounds import APPROXIMATE, ARITHMETIC, operations

_SQUASHING = {"tanh", "erf", "erfc"}  # runtimes approximate them, and the sigmoid, to an absolute error


def is_continuous(dtype: DType) -> bool:
    """Floats of one byte are so coarse that they count as codes."""
    return carrier(dtype).kind == "f" and dtype.itemsize > 1


def _terms(node: Node) -> int:
    """The most terms in the node's sum, or 0 if it has none."""
    match node.kind:
        case kinds.Conv():
            return math.prod(node.operands[1].shape[:-1])
        case kinds.MatMul():
            return highest(node.operands[0].shape[-1])
        case kinds.Pool("add", window):
            return math.prod(window.size)
        case kinds.Reduce("add" | "multiply"):
            return node.operands[0].capacity // node.capacity
    sums = (e for e in operations(node) if e.op == "reduce" and e.value in ("add", "multiply"))
    return max((e.args[1].extent for e in sums), default=0)  # type: ignore[attr-defined]


def is_inexact(node: Node) -> bool:
    """Whether implementations of its very formula differ: by the order of a sum, or by an approximation."""
    if node.is_static or not node.size or not is_continuous(node.dtype):
        return False
    if isinstance(node.kind, kinds.Routine):
        return node.kind.error is not None or any(isinstance(x.kind, CCall) for x in (node, *node.operands))
    is_approximate = any(e.op in APPROXIMATE for e in operations(node))
    return is_approximate or _terms(node) > 1 or isinstance(node.kind, kinds.Dequantize)


def has_rounding_error(node: Node) -> bool:
    """Whether implementations differ once they are free to rearrange its formula."""
    if node.is_static or not node.size or not is_continuous(node.dtype):
        return False
    is_narrowed = node.dtype.itemsize == 2 and any(x.dtype != node.dtype for x in node.operands)
    return is_narrowed or is_inexact(node) or _terms(node) > 0 or any(e.op in ARITHMETIC for e in operations(node))


class Noise:
    """A source of rounding errors. Outside loops it sizes each node's error once, from its first operands."""

    def __init__(self) -> None:
        self._first: dict[Node, tuple[Array, Array]] = {}  # a value, and its standard deviation

    def draw(self, seed: tuple[int, ...], gain: float = 1.0) -> Disturb:
        """The same seed with the opposite gain gives the opposite errors."""
        random = np.random.default_rng(seed)

        def disturb(node: Node, operands: list[Array], value: Array) -> Array:
            if not (value.size and has_rounding_error(node)):
                return value
            if node not in self._first or node.loops:
                self._first[node] = value, np.nan_to_num(_deviation(node, operands, value), posinf=0)
            first, deviation = self._first[node]
            # Without a sum, code gives equal results for equal operands, which may decide the first of two maxima.
            draws = random.standard_normal(value.shape, FLOAT32) if _terms(node) > 1 else 2 * scrambled(first, random)
            errors = gain * deviation * draws
            return np.asarray(value.astype(errors.dtype, copy=False) + errors).astype(node.dtype, copy=False)

        return disturb


def scrambled(values: Array, random: np.random.Generator) -> Array:
    """Hashes values to the range -1 to 1. Equal values get equal results, and zeros get 0."""
    bits = np.asarray(values.astype(FLOAT32) + FLOAT32.type(0)).view(INT32)
    factor = random.integers(1 << 29, 1 << 31, dtype=INT32) | 1
    return np.asarray((bits ^ (bits >> 15)) * factor / 2**31, FLOAT32)


def _deviation(node: Node, operands: list[Array], value: Array) -> Array:
    """The standard deviation of each element's error. Zeros that come from zeros have none."""
    if isinstance(node.kind, kinds.Routine) and node.kind.error:
        return np.asarray(node.kind.error(*operands), carrier(node.dtype)).reshape(value.shape)
    unit = float(ml_dtypes.finfo(node.dtype).eps) / 2
    size, names = np.abs(value.astype(carrier(node.dtype), copy=False)), {e.op for e in operations(node)}
    if names & _SQUASHING or {"exp", "divide"} <= names:
        size = size + 1
    if names & APPROXIMATE:
        return np.asarray(2 * unit * size * math.sqrt(max(_terms(node), 1)))
    if (terms := _terms(node)) < 2:  # a whole number is a code or a count, which a cast is about to truncate
        return np.asarray(unit * size * (size != np.rint(size)))
    # Each addition rounds a partial sum. Those stray as far as a random walk of the terms, even if the total is small.
    if isinstance(node.kind, kinds.Arithmetic) and getattr(node.kind, "op", "add") == "add":
        size = np.hypot(
            size,
            np.sqrt(node_value(replace(node, shape=value.shape), [np.square(x, dtype=np.float64) for x in operands])),
        )
    return np.asarray(unit * math.sqrt(terms) / 2 * size, carrier(node.dtype))
