"""ONNX's random operators."""

from collections.abc import Sequence

from crosskern.importers.model import Converter, choice
from crosskern.importers.onnx.values import element_type
from crosskern.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from crosskern.ir.graph import Node
from crosskern.ops import random
from crosskern.ops.basic import apply, broadcast, cast, constant, known, reshape
from crosskern.ops.checks import reject
from crosskern.ops.control import branched
from crosskern.ops.precision import widened


def _type(dtype: int | None, like: Node) -> DType:
    return like.dtype if dtype is None else element_type(dtype)


def _normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Node:
    return random.normal(shape, element_type(dtype), mean, scale, seed)


def _normal_like(
    x: Node, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Node:
    return random.normal(x.shape, _type(dtype, x), mean, scale, seed)


def _uniform(
    *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Node:
    return random.uniform(shape, element_type(dtype), low, high, seed)


def _uniform_like(
    x: Node, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Node:
    return random.uniform(x.shape, _type(dtype, x), low, high, seed)


def _bernoulli(x: Node, *, dtype: int | None = None, seed: float | None = None) -> Node:
    return cast(random.bernoulli(x.shape, x, seed), _type(dtype, x))


def _multinomial(logits: Node, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Node:
    return cast(random.from_logits(logits, sample_size, seed), choice("dtype", dtype, {6: INT32, 7: INT64}))


def _dropout(
    x: Node,
    share: Node | None = None,
    training: Node | None = None,
    *,
    opset: int,
    ratio: float = 0,
    seed: int | None = None,
) -> list[Node]:
    """Before opset 12, the ratio is an attribute and there is no training mode."""
    dropped = widened(reshape(share, ())) if share else constant(0.5, FLOAT32)

    def unchanged() -> list[Node]:
        return [x, broadcast(constant(True, BOOL if opset >= 10 else x.dtype), x.shape)]

    def thinned() -> list[Node]:
        reject(apply(lambda r: ~((r >= 0) & (r < 1)), dropped), "its ratio is not at least 0 and below 1")
        return random.dropout(x, dropped, seed)

    if not training or (dropped.is_static and not known(dropped, "ratio")):
        return unchanged()
    return branched(training, thinned, unchanged)


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal_like,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform_like,
}
