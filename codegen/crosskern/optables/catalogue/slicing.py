"""Slices and padding."""

from collections.abc import Sequence

import numpy as np

from crosskern.optables.catalogue.entries import Function, Ints, Tensor, fused, require
from crosskern.optables.catalogue.positions import any_type, from_first, insist
from crosskern.optables.tensors import torch

Pads = list[tuple[int, int]]  # before and after, for each axis

# NumPy's names for the modes that repeat values.
_REPEATING = {"edge": "edge", "reflect": "reflect", "symmetric": "symmetric", "circular": "wrap"}


def _slice(x: Tensor, offsets: Ints, size: Ints) -> Tensor:
    insist(len(offsets) == len(size) == x.ndim, f"offsets and size need a value for each of the {x.ndim} axes")
    for axis, (start, count) in enumerate(zip(offsets, size, strict=True)):
        insist(start >= 0, f"the offset {start} is negative")
        x = x.narrow(axis, start, x.shape[axis] - start if count == -1 else count)
    return x.contiguous()


def _forwards(part: slice, extent: int) -> slice:
    """PyTorch has no negative steps. For one, this takes the same values from the reversed axis."""
    start, stop, step = part.indices(extent)
    return slice(start, stop, step) if step > 0 else slice(extent - 1 - start, extent - 1 - stop, -step)


def _sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    index = (*[slice(None)] * axis, _forwards(part, x.shape[axis]))
    return (x.flip(axis) if part.step < 0 else x)[index]


def _strided_slice(
    x: Tensor,
    begin: Ints,
    end: Ints,
    strides: Ints,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    insist(len(begin) == len(end) == len(strides), "begin, end and strides differ in length")
    insist(ellipsis_mask.bit_count() <= 1, "ellipsis_mask has more than one bit")
    axis = 0
    for n, (first, last, step) in enumerate(zip(begin, end, strides, strict=True)):
        bit = 1 << n
        if ellipsis_mask & bit:
            axis = max(axis, x.ndim - sum(not new_axis_mask >> later & 1 for later in range(n + 1, len(begin))))
        elif new_axis_mask & bit:
            x, axis = x.unsqueeze(axis), axis + 1
        elif shrink_axis_mask & bit:
            x = x.select(axis, first)
        else:
            part = slice(None if begin_mask & bit else first, None if end_mask & bit else last, step)
            x, axis = _sliced(x, axis, part), axis + 1
    return x.contiguous()


def _by_axis(x: Tensor, begin: Ints, end: Ints, axes: Ints | None, strides: Ints | None) -> list[list[int]]:
    """The beginnings, ends and strides for all axes. One that is not named is taken whole."""
    named = [from_first(axis, x.ndim) for axis in axes or range(x.ndim)]
    lists = [[0] * x.ndim, list(x.shape), [1] * x.ndim]
    for whole, given in zip(lists, (begin, end, strides or ()), strict=True):
        for axis, value in zip(named, given, strict=False):
            whole[axis] = value
    return lists


def _strided_slice_v2(
    x: Tensor,
    begin: Ints,
    end: Ints,
    axes: Ints | None = None,
    strides: Ints | None = None,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    return _strided_slice(
        x,
        *_by_axis(x, begin, end, axes, strides),
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )


def _strided_slice_v3(
    x: Tensor, begin: Ints, end: Ints, axes: Ints | None = None, strides: Ints | None = None
) -> Tensor:
    return _strided_slice_v2(x, begin, end, axes, strides)


def _strided_slice_assign_v2(
    var: Tensor, input_value: Tensor, begin: Ints, end: Ints, strides: Ints, axes: Ints | None = None
) -> Tensor:
    parts = list(map(slice, *_by_axis(var, begin, end, axes, strides)))
    backwards = [axis for axis, part in enumerate(parts) if part.step < 0]
    result = var.flip(backwards) if backwards else var.clone()
    result[tuple(map(_forwards, parts, var.shape))] = input_value
    return result.flip(backwards) if backwards else result


def _pads(x: Tensor, paddings: Ints, in_pairs: bool = True, may_be_fewer: bool = False) -> Pads:
    """Unless they are `in_pairs`, all that go before an axis come first. Fewer are those of the last axes."""
    count, odd = divmod(len(paddings), 2)
    is_enough = count == x.ndim or (may_be_fewer and count < x.ndim)
    insist(is_enough and not odd, f"paddings has {len(paddings)} values, and not 2 for each of the {x.ndim} axes")
    sides = (paddings[::2], paddings[1::2]) if in_pairs else (paddings[:count], paddings[count:])
    return [(0, 0)] * (x.ndim - count) + list(zip(*sides, strict=True))


def zero_padded(x: Tensor, pads: Sequence[Sequence[int]]) -> Tensor:
    """`pads` has a pair for each of the last axes. A negative one crops."""
    return torch.constant_pad_nd(x, [n for pair in reversed(pads) for n in pair])


def _constant_padded(x: Tensor, pads: Pads, value: Tensor | None) -> Tensor:
    if value is None:
        return zero_padded(x, pads)
    is_inside = zero_padded(torch.ones(x.shape, dtype=torch.bool), pads)
    return torch.where(is_inside, zero_padded(x, pads), value.reshape(-1)[0].to(x.dtype))


def _sources(extent: int, before: int, after: int, mode: str) -> Tensor:
    """The index that each value along a padded axis comes from. What is cropped can still be repeated."""
    require(mode in _REPEATING, f"with the mode {mode!r}")
    require(mode != "circular" or before * after >= 0, "with circular padding on one side and cropping on the other")
    most = {"reflect": max(extent - 1, 0), "symmetric": extent}.get(mode, max(before, after))
    insist(max(before, after) <= most, f"an axis of {extent} values has at most {most} to mirror")
    grown = np.pad(np.arange(extent), (max(before, 0), max(after, 0)), _REPEATING[mode])  # type: ignore[call-overload]
    return torch.tensor(grown[max(-before, 0) :][: extent + before + after].tolist(), dtype=torch.int64)


def _repeat_padded(x: Tensor, pads: Pads, mode: str) -> Tensor:
    for axis, (before, after) in enumerate(pads):
        sources = _sources(x.shape[axis], before, after, mode.lower())
        if before or after:
            x = x.index_select(axis, sources)
    return x


def _pad(x: Tensor, paddings: Ints) -> Tensor:
    return zero_padded(x, _pads(x, paddings))


def _pad_v2(x: Tensor, paddings: Ints, constant_values: Tensor) -> Tensor:
    return _constant_padded(x, _pads(x, paddings), constant_values)


def _mirror_pad(x: Tensor, paddings: Ints, *, mode: str) -> Tensor:
    require(mode.lower() in ("reflect", "symmetric"), f"with the mode {mode!r}")
    return _repeat_padded(x, _pads(x, paddings), mode)


def _pad_v3(
    x: Tensor,
    paddings: Ints,
    constant_values: Tensor | None = None,
    *,
    mode: str = "constant",
    paddings_contiguous: bool = True,
) -> Tensor:
    pads = _pads(x, paddings, paddings_contiguous, may_be_fewer=True)
    return _constant_padded(x, pads, constant_values) if mode.lower() == "constant" else _repeat_padded(x, pads, mode)


@fused
def _pad_v3_grad(x: Tensor, paddings: Ints, *, mode: str = "reflect", paddings_contiguous: bool = True) -> Tensor:
    pads = _pads(x, paddings, paddings_contiguous, may_be_fewer=True)
    if mode.lower() == "constant":
        return zero_padded(x, [(-before, -after) for before, after in pads])
    for axis, (before, after) in enumerate(pads):
        extent = x.shape[axis] - before - after
        zeros = x.new_zeros(*x.shape[:axis], extent, *x.shape[axis + 1 :])
        x = zeros.index_add(axis, _sources(extent, before, after, mode.lower()), x)
    return x


OPERATORS: dict[str, Function] = {
    "mirror_pad": any_type(_mirror_pad),
    "pad": _pad,
    "pad_v2": _pad_v2,
    "pad_v3": any_type(_pad_v3),
    "pad_v3_grad": _pad_v3_grad,
    "slice": _slice,
    "strided_slice": any_type(_strided_slice),
    "strided_slice_assign_v2": any_type(_strided_slice_assign_v2),
    "strided_slice_v2": any_type(_strided_slice_v2),
    "strided_slice_v3": any_type(_strided_slice_v3),
}
