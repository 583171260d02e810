"""One step of each of ONNX's optimisers. After the rate and the step's number, the operands come role by role."""

from collections.abc import Callable, Sequence

from crosskern.errors import InputError
from crosskern.importers.model import Converter, choice
from crosskern.ir.dtypes import FLOAT64
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast


def _for_each(update: Callable[..., Sequence[Node]], tensors: Sequence[Node], roles: int, decay: float) -> list[Node]:
    """Gives `update` each tensor, its gradient with the weight decay, and its moments. The results go role by role."""
    count, rest = divmod(len(tensors), roles)
    if rest or not count:
        raise InputError(f"it needs {roles} operands for each tensor, but has {len(tensors)} in all")
    groups = (tensors[n::count] for n in range(count))
    results = [update(x, apply(lambda v, g: decay * v + g, x, gradient), *moments) for x, gradient, *moments in groups]
    return [x for role in zip(*results, strict=True) for x in role]


def _descended(x: Node, rate: Node, direction: Node) -> Node:
    return apply(lambda v, r, d: v - r * d, x, cast(rate, x.dtype), direction)


def _adagrad(
    rate: Node,
    step: Node,
    *tensors: Node,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Node]:
    rate = apply(lambda r, t: r / (1 + t * decay_factor), rate, cast(step, rate.dtype))

    def update(x: Node, gradient: Node, squares: Node) -> list[Node]:
        squares = apply(lambda h, g: h + g * g, squares, gradient)
        return [_descended(x, rate, apply(lambda g, h: g / (call("sqrt", h) + epsilon), gradient, squares)), squares]

    return _for_each(update, tensors, 3, norm_coefficient)


def _adam(
    rate: Node,
    step: Node,
    *tensors: Node,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Node]:
    step = cast(step, FLOAT64)  # since the powers are near 1 at first
    first, second = (apply("subtract", 1, apply("pow", decay, step)) for decay in (alpha, beta))
    rate = apply(lambda r, t, a, b: select(t > 0, r * call("sqrt", b) / a, r), cast(rate, FLOAT64), step, first, second)

    def update(x: Node, gradient: Node, mean: Node, squares: Node) -> list[Node]:
        mean = apply(lambda v, g: alpha * v + (1 - alpha) * g, mean, gradient)
        squares = apply(lambda h, g: beta * h + (1 - beta) * (g * g), squares, gradient)
        x = _descended(x, rate, apply(lambda v, h: v / (call("sqrt", h) + epsilon), mean, squares))
        return [apply("multiply", x, 1 - norm_coefficient_post), mean, squares]

    return _for_each(update, tensors, 4, norm_coefficient)


def _momentum(
    rate: Node, step: Node, *tensors: Node, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Node]:
    looks_ahead = choice("mode", mode, {"standard": False, "nesterov": True})

    def update(x: Node, gradient: Node, speed: Node) -> list[Node]:
        speed = apply(lambda v, g, t: alpha * v + select(t > 0, beta * g, g), speed, gradient, step)
        direction = apply(lambda g, v: g + alpha * v, gradient, speed) if looks_ahead else speed
        return [_descended(x, rate, direction), speed]

    return _for_each(update, tensors, 3, norm_coefficient)


CONVERTERS: dict[str, Converter] = {
    "ai.onnx.preview.training.Adagrad": _adagrad,
    "ai.onnx.preview.training.Adam": _adam,
    "ai.onnx.preview.training.Momentum": _momentum,
}
