"""TOSA's rules for each operator's operands and attributes. A rule returns the shape that the results must have.

It takes the operands as the file declares them, `out` for the first result, and the attributes. Only constants have
data.
"""

from collections.abc import Callable, Sequence
from typing import Any

from crosskern.importers.tosa.schema import DTYPES, InvalidGraph, Tensor, decode
from crosskern.ir.dtypes import Array, Shape


class NotConstant(Exception):
    """The rest of a rule needs a value that only a run has."""


def demand(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidGraph(fault)


def _ranks(*pairs: tuple[Tensor, int]) -> None:
    for x, rank in pairs:
        demand(x.rank == rank, f"{x.name!r} must have rank {rank}, but is {x}")


def _shaped(x: Tensor, *shapes: Shape) -> None:
    demand(x.shape in shapes, f"{x.name!r} must have shape {' or '.join(str(list(s)) for s in shapes)}, but is {x}")


def _ints(x: Tensor, count: int) -> list[int]:
    _shaped(x, (count,))
    if count and not x.data.size:
        raise NotConstant
    return [int(value) for value in x.stored]


def _axis(x: Tensor, axis: int) -> None:
    demand(0 <= axis < x.rank, f"{x} has no axis {axis}")


def _at_least(name: str, values: Sequence[int], count: int, lowest: int) -> None:
    demand(len(values) == count, f"{name} must have {count} values, but is {list(values)}")
    demand(min(values, default=lowest) >= lowest, f"{name} must be at least {lowest}, but is {list(values)}")


def _zero_points(*points: Tensor, is_unsigned: bool = False) -> None:
    for point in points:
        _shaped(point, (1,))
        if point.data.size and point.type != "int8" and point.type in DTYPES:
            value = point.stored.item()
            is_middle = is_unsigned and point.type == "int16" and value == -(2**15)
            demand(value == 0 or is_middle, f"the zero point {point.name!r} cannot be {value} for {point.type}")


def _accumulator(acc_type: str, x: Tensor, out: Tensor, is_pool: bool = False) -> None:
    narrow = {"fp16": ("fp16", "fp32"), "fp8e4m3": ("fp16",), "fp8e5m2": ("fp16",), "bf16": ("fp32",)}
    allowed = narrow.get(x.type, ("int32" if is_pool and x.type != "fp32" else out.type,))
    demand(acc_type in allowed, f"{x.type} cannot be summed in {acc_type}")


def _positions(extents: Shape, kernel: Shape, stride: Shape, pad: Shape, dilation: Shape) -> Shape:
    count = len(extents)
    for name, values in {"kernel": kernel, "stride": stride, "dilation": dilation}.items():
        _at_least(name, values, count, 1)
    _at_least("pad", pad, 2 * count, 0)
    spans = [n - 1 + pad[2 * a] + pad[2 * a + 1] - (kernel[a] - 1) * dilation[a] for a, n in enumerate(extents)]
    return _steps(spans, stride)


def _steps(spans: Sequence[int], strides: Sequence[int]) -> Shape:
    pairs = list(zip(spans, strides, strict=True))
    demand(not any(span % step for span, step in pairs), f"steps of {list(strides)} do not divide {list(spans)}")
    return tuple(span // step + 1 for span, step in pairs)


def _pool(x: Tensor, *points: Tensor, out: Tensor, kernel: Shape, stride: Shape, pad: Shape, **rest: str) -> Shape:
    _ranks((x, 4))
    _zero_points(*points)
    if points:
        _accumulator(rest["acc_type"], x, out, is_pool=True)
    positions = _positions(x.shape[1:3], kernel, stride, pad, (1, 1))
    demand(all(n < kernel[a // 2] for a, n in enumerate(pad)), f"pad {list(pad)} must be below kernel {list(kernel)}")
    return (x.shape[0], *positions, x.shape[3])


def _layer(x: Tensor, bias: Tensor, points: Sequence[Tensor], depth: int, outputs: int) -> None:
    _zero_points(*points)
    demand(x.shape[-1] == depth, f"its weights are for {depth} channels, but its input is {x}")
    _shaped(bias, (outputs,), (1,))


def _conv(rank: int, is_depthwise: bool = False) -> Callable[..., Shape]:
    def rule(x: Tensor, w: Tensor, bias: Tensor, *points: Tensor, out: Tensor, acc_type: str, **window: Shape) -> Shape:
        _ranks((x, rank), (w, rank))
        _accumulator(acc_type, x, out)
        kernel, depth = (w.shape[:2], w.shape[2]) if is_depthwise else (w.shape[1:-1], w.shape[-1])
        outputs = depth * w.shape[3] if is_depthwise else w.shape[0]
        _layer(x, bias, points, depth, outputs)
        return (x.shape[0], *_positions(x.shape[1:-1], kernel, **window), outputs)

    return rule


def _transpose_conv(
    x: Tensor, w: Tensor, bias: Tensor, *points: Tensor, out: Tensor, out_pad: Shape, stride: Shape, acc_type: str
) -> Shape:
    _ranks((x, 4), (w, 4))
    _accumulator(acc_type, x, out)
    _layer(x, bias, points, w.shape[3], w.shape[0])
    _at_least("stride", stride, 2, 1)
    demand(len(out_pad) == 4, f"out_pad must have 4 values, but is {list(out_pad)}")
    demand(
        all(-n < w.shape[1 + a // 2] for a, n in enumerate(out_pad)), f"out_pad {list(out_pad)} crops a whole kernel"
    )
    space = ((x.shape[1 + a] - 1) * stride[a] + sum(out_pad[2 * a : 2 * a + 2]) + w.shape[1 + a] for a in range(2))
    return (x.shape[0], *space, w.shape[0])


def _matmul(a: Tensor, b: Tensor, *points: Tensor, **_: Any) -> Shape:
    _ranks((a, 3), (b, 3))
    _zero_points(*points)
    _shaped(b, (a.shape[0], a.shape[2], b.shape[2]))
    return (*a.shape[:2], b.shape[2])


def _fourier(real: Tensor, imaginary: Tensor | None = None, **_: Any) -> Shape:
    _ranks((real, 3))
    demand(not any(n & n - 1 for n in real.shape[1:]), f"the height and width of {real} must be powers of two")
    if imaginary:
        _shaped(imaginary, real.shape)
    return real.shape if imaginary else (*real.shape[:2], real.shape[2] // 2 + 1)


def _broadcast(*operands: Tensor, **_: Any) -> Shape:
    listed = " and ".join(map(str, operands))
    demand(len({x.rank for x in operands}) == 1, f"{listed} must have one rank")
    columns = [set(extents) - {1} for extents in zip(*(x.shape for x in operands), strict=True)]
    demand(all(len(column) < 2 for column in columns), f"{listed} do not broadcast")
    return tuple(max(column, default=1) for column in columns)


def _mul(a: Tensor, b: Tensor, shift: Tensor, **_: Any) -> Shape:
    _shaped(shift, (1,))
    return _broadcast(a, b)


def _negate(x: Tensor, *points: Tensor, **_: Any) -> Shape:
    _zero_points(*points)
    return x.shape


def _table(x: Tensor, table: Tensor, **_: Any) -> Shape:
    _ranks((table, 1))
    return x.shape


def _clamp(x: Tensor, *, min_val: Array, max_val: Array, **_: Any) -> Shape:
    if x.type in DTYPES:
        low, high = (decode(bound, x.type, 1).item() for bound in (min_val, max_val))
        demand(low <= high, f"{low} to {high} is no range")
    return x.shape


def _argmax(x: Tensor, *, axis: int, **_: Any) -> Shape:
    _axis(x, axis)
    return (*x.shape[:axis], *x.shape[axis + 1 :])


def _reduce(x: Tensor, *, axis: int, **_: Any) -> Shape:
    _axis(x, axis)
    return (*x.shape[:axis], 1, *x.shape[axis + 1 :])


def _reverse(x: Tensor, *, axis: int, **_: Any) -> Shape:
    _axis(x, axis)
    return x.shape


def _concat(first: Tensor, *others: Tensor, axis: int, **_: Any) -> Shape:
    _axis(first, axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in others:
        _ranks((x, first.rank))
        _shaped(x, (*before, x.shape[axis], *after))
    return (*before, sum(x.shape[axis] for x in (first, *others)), *after)


def _has_axes(x: Tensor) -> None:
    demand(x.rank, f"{x.name!r} must have at least one axis")


def _pad(x: Tensor, padding: Tensor, fill: Tensor, **_: Any) -> Shape:
    _has_axes(x)
    _shaped(fill, (1,))
    _at_least("padding", widths := _ints(padding, 2 * x.rank), 2 * x.rank, 0)
    return tuple(n + widths[2 * a] + widths[2 * a + 1] for a, n in enumerate(x.shape))


def _reshape(x: Tensor, shape: Tensor, *, out: Tensor) -> Shape:
    demand(x.size == out.size, f"{x} cannot become {out}")
    return tuple(stated if n == -1 else n for n, stated in zip(_ints(shape, out.rank), out.shape, strict=True))


def _slice(x: Tensor, start: Tensor, size: Tensor, **_: Any) -> Shape:
    _has_axes(x)
    _at_least("start", starts := _ints(start, x.rank), x.rank, 0)
    _at_least("size", sizes := _ints(size, x.rank), x.rank, 1)
    demand(all(starts[a] + sizes[a] <= n for a, n in enumerate(x.shape)), f"{sizes} values from {starts} leave {x}")
    return tuple(sizes)


def _tile(x: Tensor, multiples: Tensor, **_: Any) -> Shape:
    _has_axes(x)
    return tuple(n * count for n, count in zip(x.shape, _ints(multiples, x.rank), strict=True))


def _transpose(x: Tensor, *, perms: Shape, **_: Any) -> Shape:
    _has_axes(x)
    demand(sorted(perms) == list(range(x.rank)), f"{list(perms)} is not an order of {x.rank} axes")
    return tuple(x.shape[axis] for axis in perms)


def _gather(x: Tensor, indices: Tensor, **_: Any) -> Shape:
    _ranks((x, 3), (indices, 2))
    _shaped(indices, (x.shape[0], indices.shape[1]))
    return (*indices.shape, x.shape[2])


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, **_: Any) -> Shape:
    _shaped(updates, _gather(x, indices))
    return x.shape


def _resize(x: Tensor, scale: Tensor, offset: Tensor, border: Tensor, *, out: Tensor, mode: str) -> Shape:
    _ranks((x, 4), (out, 4))
    widens = mode == "BILINEAR" and x.type.startswith("int")
    demand(mode != "unknown" and widens == (x.type != out.type), f"mode {mode} does not make {out.type} of {x.type}")
    demand(max(*x.shape[1:3], *out.shape[1:3]) < 2**14, f"its images must be below {2**14} in height and width")
    _at_least("scale", ratios := _ints(scale, 4), 4, 1)
    spans = []
    for extent, up, down, first, last in zip(
        x.shape[1:3], ratios[::2], ratios[1::2], _ints(offset, 2), _ints(border, 2), strict=True
    ):
        demand(up <= 2**11 and down < 16 * up, f"a scale of {up}/{down} is out of range")
        demand(-up <= first < 16 * up, f"an offset of {first}/{up} is out of range")
        demand(-16 * up <= last < up, f"a border of {last}/{up} is out of range")
        spans.append((extent - 1) * up - first + last)
    return (x.shape[0], *_steps(spans, ratios[1::2]), x.shape[3])


def _rescale(
    x: Tensor,
    multiplier: Tensor,
    shift: Tensor,
    input_zp: Tensor,
    output_zp: Tensor,
    *,
    out: Tensor,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
) -> Shape:
    _zero_points(input_zp, is_unsigned=input_unsigned)
    _zero_points(output_zp, is_unsigned=output_unsigned)
    demand(multiplier.type == ("int32" if scale32 else "int16"), f"scale32={scale32} does not fit {multiplier}")
    demand(not (scale32 and x.type == "int48"), "int48 needs a 16-bit multiplier")
    demand(rounding_mode != "unknown", "it has no rounding mode")
    demand(scale32 or rounding_mode != "DOUBLE_ROUND", "DOUBLE_ROUND needs a 32-bit multiplier")
    demand(not (input_unsigned and output_unsigned), "only one of its sides can be unsigned")
    is_narrow = {x.type, out.type} <= {"int8", "int16"}
    demand(is_narrow or not (input_unsigned or output_unsigned), f"from {x.type} to {out.type} nothing is unsigned")
    if per_channel:
        _has_axes(x)
    for factor in (multiplier, shift):
        _shaped(factor, x.shape[-1:] if per_channel else (1,))
    return x.shape


def _constant(*, out: Tensor) -> Shape:
    if out.type in DTYPES:
        decode(out.data, out.type, out.size)
    return out.shape


_RULES: dict[str, Callable[..., Shape]] = {
    "ARGMAX": _argmax,
    "CLAMP": _clamp,
    "CONCAT": _concat,
    "CONV2D": _conv(4),
    "CONV3D": _conv(5),
    "DEPTHWISE_CONV2D": _conv(4, is_depthwise=True),
    "GATHER": _gather,
    "MATMUL": _matmul,
    "MUL": _mul,
    "NEGATE": _negate,
    "PAD": _pad,
    "RESCALE": _rescale,
    "RESHAPE": _reshape,
    "RESIZE": _resize,
    "REVERSE": _reverse,
    "SCATTER": _scatter,
    "SLICE": _slice,
    "TABLE": _table,
    "TILE": _tile,
    "TRANSPOSE": _transpose,
    "TRANSPOSE_CONV2D": _transpose_conv,
    **dict.fromkeys(("AVG_POOL2D", "MAX_POOL2D"), _pool),
    **dict.fromkeys(("CONST", "CONST_SHAPE"), _constant),
    **dict.fromkeys(("FFT2D", "RFFT2D"), _fourier),
    **{f"REDUCE_{name}": _reduce for name in ("ALL", "ANY", "MAX", "MIN", "PRODUCT", "SUM")},
}


def rule_for(operator: str) -> Callable[..., Shape]:
    return _RULES.get(operator, _broadcast)
