"""Converters for the operators that behaved differently before opset 7."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from crosskern.importers.model import Converter, refuse_setting
from crosskern.ir.graph import Node
from crosskern.ops.basic import as_axis, reshape

_BINARY = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def _aligned(b: Node, a: Node, axis: int) -> Node:
    """Reshapes `b` so that its first axis lines up with that axis of `a`."""
    return b if b.size == 1 else reshape(b, (*b.shape, *[1] * (a.rank - as_axis(axis, a.rank) - b.rank)))


def _binary(later: Converter, a: Node, b: Node, *, broadcast: int = 0, axis: int | None = None) -> Any:
    return later(a, _aligned(b, a, axis) if broadcast and axis is not None else b)


def _prelu(later: Converter, x: Node, slope: Node) -> Any:
    return later(x, _aligned(slope, x, 1) if slope.rank == 1 < x.rank else slope)


def _gemm(
    later: Converter,
    *operands: Node,
    broadcast: int = 0,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    return later(*operands, alpha=alpha, beta=beta, transA=transA, transB=transB)


def _for_inference(is_test: int) -> None:
    if not is_test:
        refuse_setting("training mode is not supported; export the model for inference")


def _batch_normalization(
    later: Converter, *operands: Node, is_test: int = 0, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1
) -> Any:
    _for_inference(is_test)
    return later(*operands, output_count=1, epsilon=epsilon, spatial=spatial)


def _dropout(later: Converter, x: Node, *, is_test: int = 0, ratio: float = 0.5) -> Any:
    _for_inference(is_test)
    return x


def before_opset_7(converters: Mapping[str, Converter]) -> dict[str, Converter | None]:
    """Returns the converters for opset 6 and earlier, with None for the operators that are not supported there."""
    adapters: dict[str, Any] = dict.fromkeys(_BINARY, _binary)
    adapters |= {"BatchNormalization": _batch_normalization, "Dropout": _dropout, "Gemm": _gemm, "PRelu": _prelu}
    adapted: dict[str, Converter | None] = {op: partial(adapter, converters[op]) for op, adapter in adapters.items()}
    return adapted | dict.fromkeys(("GRU", "LSTM", "RNN", "Upsample"))
