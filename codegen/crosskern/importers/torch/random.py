"""PyTorch's random operators."""

import math
from collections.abc import Sequence

from crosskern.importers.model import Converter
from crosskern.importers.torch.program import Meta
from crosskern.importers.torch.promotion import tensor
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT64, DType, Shape
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ops import random
from crosskern.ops.basic import Operand, apply, broadcast_shapes, cast, reshape
from crosskern.ops.checks import reject
from crosskern.ops.sorting import top_k


def _shape(x: Node | None, size: Sequence[int] | None, *parameters: Operand) -> Shape:
    if size is not None:
        return tuple(size)
    return x.shape if x else broadcast_shapes(*(p.shape for p in parameters if isinstance(p, Node)))


def _uniform(
    x: Node | None = None,
    size: Sequence[int] | None = None,
    start: float = 0.0,
    to: float = 1.0,
    dtype: DType | None = None,
    *,
    traced: Meta,
) -> Node:
    return random.uniform(_shape(x, size), traced.dtype, start, to)


def _normal(
    x: Node | None = None,
    size: Sequence[int] | None = None,
    mean: Operand = 0.0,
    std: Operand = 1.0,
    dtype: DType | None = None,
    *,
    traced: Meta,
) -> Node:
    reject(apply(lambda v: ~(v >= 0), tensor(std, FLOAT32)), "a standard deviation is negative")
    return random.normal(_shape(x, size, mean, std), traced.dtype, mean, std)


def _integers(
    high: Operand,
    low: int = 0,
    x: Node | None = None,
    size: Sequence[int] | None = None,
    dtype: DType | None = None,
    *,
    traced: Meta,
) -> Node:
    return cast(random.integers(_shape(x, size), tensor(low, INT64), tensor(high, INT64)), traced.dtype)


def _permutation(n: int, dtype: DType | None = None, *, traced: Meta) -> Node:
    return cast(top_k(random.uniform([n], FLOAT64), n, 0, False)[1], traced.dtype)


def _bernoulli(x: Node, p: Operand | None = None) -> Node:
    probability = x if p is None else p if isinstance(p, Node) else tensor(p, FLOAT32)
    reject(apply(lambda v: ~((v >= 0) & (v <= 1)), probability), "a probability is not within 0 to 1")
    return cast(random.bernoulli(x.shape, probability), x.dtype)


def _multinomial(x: Node, num_samples: int, replacement: bool = False) -> Node:
    weights = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    reject(apply("less", weights, 0), "a probability is negative")
    if replacement or num_samples == 1:
        drawn = random.categorical(weights, num_samples)
    else:
        drawn = random.distinct(weights, num_samples)
    return reshape(drawn, (*x.shape[:-1], num_samples))


def _geometric(x: Node, p: float) -> Node:
    rate = -math.log1p(-p) if p < 1 else math.inf
    return cast(apply(lambda v: call("floor", v / rate) + 1, random.exponential(x.shape, FLOAT64)), x.dtype)


def _cauchy(x: Node, median: float = 0.0, sigma: float = 1.0) -> Node:
    return apply(lambda v: call("tan", (v - 0.5) * math.pi) * sigma + median, random.uniform(x.shape, x.dtype))


CONVERTERS: dict[str, Converter] = {
    "bernoulli": _bernoulli,
    "bernoulli_": lambda x, p=0.5: _bernoulli(x, p),
    "cauchy": _cauchy,
    "exponential": lambda x, lambd=1.0: apply("divide", random.exponential(x.shape, x.dtype), lambd),
    "geometric": _geometric,
    "log_normal": lambda x, mean=1.0, std=2.0: apply("exp", random.normal(x.shape, x.dtype, mean, std)),
    "multinomial": _multinomial,
    "normal normal_functional randn randn_like": _normal,
    "rand rand_like uniform": _uniform,
    "randint randint_like": _integers,
    "randperm": _permutation,
}
