"""Moving values between the batch, space and channels, and into and out of Ascend's blocked formats."""

import math
from collections.abc import Mapping, Sequence

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Declared, Function, Ints, Tensor, in_own_types, require
from crosskern.optables.catalogue.positions import insist
from crosskern.optables.catalogue.slicing import zero_padded
from crosskern.optables.cells import flattened

# The axes of the blocked formats. A small letter counts within a block of the axis that has the capital.
_BLOCKED = {"NC1HWC0": "N C H W c", "NDC1HWC0": "N D C H W c", "FRACTAL_Z": "CHW N n c", "FRACTAL_Z_3D": "DCHW N n c"}
_BLOCKED |= dict.fromkeys(("FRACTAL_NZ", "FRACTAL_NZ_C0_16", "FRACTAL_NZ_C0_32"), "B C N n c")
_CUBE = 16  # the rows of the cube unit's blocks


def _rearranged(x: Tensor, source: str, target: str, extents: Mapping[str, int]) -> Tensor:
    """Each word is an axis, which its letters divide with the outermost first."""
    letters = source.replace(" ", "")
    x = x.reshape([extents[a] for a in letters]).permute([letters.index(a) for a in target.replace(" ", "")])
    return x.reshape([math.prod(extents[a] for a in word) for word in target.split()]).contiguous()


def _depth_and_space(x: Tensor, mode: str, data_format: str) -> tuple[dict[str, int], str, str]:
    """The extents of an image, and its axes with the blocks among the channels and in space."""
    require(data_format in ("NHWC", "NCHW"), f"with the data_format {data_format}")
    require(mode in ("DCR", "CRD"), f"with the mode {mode}")
    insist(x.ndim == 4, f"an image has 4 axes, not {x.ndim}")
    axes = " ".join(data_format)
    deep = axes.replace("C", "hwC" if mode == "DCR" else "Chw")
    return dict(zip(data_format, x.shape, strict=True)), deep, axes.replace("H", "Hh").replace("W", "Ww")


def _depth_to_space(x: Tensor, *, block_size: int, mode: str = "DCR", data_format: str = "NHWC") -> Tensor:
    extents, deep, wide = _depth_and_space(x, mode, data_format)
    return _rearranged(x, deep, wide, extents | {"C": extents["C"] // block_size**2, "h": block_size, "w": block_size})


def _space_to_depth(x: Tensor, *, block_size: int, data_format: str = "NHWC") -> Tensor:
    extents, deep, wide = _depth_and_space(x, "DCR", data_format)
    extents |= {"H": extents["H"] // block_size, "W": extents["W"] // block_size, "h": block_size, "w": block_size}
    return _rearranged(x, wide, deep, extents)


def _space_padded(x: Tensor, pads: Ints, count: int) -> Tensor:
    """Pads the `count` axes after the first."""
    insist(len(pads) == 2 * count < 2 * x.ndim, f"{count} spatial axes need {2 * count} margins, and a batch axis")
    return zero_padded(x, [*zip(pads[::2], pads[1::2], strict=True), *[(0, 0)] * (x.ndim - 1 - count)])


def _space_to_batch_nd(x: Tensor, block_shape: Ints, paddings: Ints) -> Tensor:
    x = _space_padded(x, paddings, len(block_shape))
    for axis, block in reversed(list(enumerate(block_shape, 1))):
        x = x.unflatten(axis, (x.shape[axis] // block, block)).movedim(axis + 1, 0).flatten(0, 1)
    return x


def _batch_to_space_nd(x: Tensor, block_shape: Ints, crops: Ints) -> Tensor:
    for axis, block in enumerate(block_shape, 1):
        x = x.unflatten(0, (block, len(x) // block)).movedim(0, axis + 1).flatten(axis, axis + 1)
    return _space_padded(x, [-n for n in crops], len(block_shape))


def _repeated(values: Sequence[int] | int, count: int, name: str) -> list[int]:
    given = flattened(values)
    insist(given and count % len(given) == 0, f"{name} has {len(given)} values, and not {count}")
    return [n for n in given for _ in range(count // len(given))]


def _im2col(
    x: Tensor,
    *,
    ksizes: Sequence[int],
    strides: Sequence[int] = (1,),
    dilations: Sequence[int] = (1,),
    padding_mode: str = "CALCULATED",
    pads: Sequence[int] = (0,),
    declared: Declared,
) -> Tensor:
    require(padding_mode in ("CALCULATED", "SAME", "VALID"), f"with the padding_mode {padding_mode}")
    require(x.ndim == 4 and declared.formats[0] in ("ND", "NCHW", "NHWC"), "with anything but NCHW or NHWC images")
    is_last, margins = declared.formats[0] == "NHWC", _repeated(pads if padding_mode == "CALCULATED" else 0, 4, "pads")
    x = x.movedim(3, 1) if is_last else x
    windows = _repeated(ksizes, 2, "ksizes"), _repeated(strides, 2, "strides"), _repeated(dilations, 2, "dilations")
    for n, (size, stride, dilation) in enumerate(zip(*windows, strict=True)):
        span, margin = (size - 1) * dilation + 1, margins[2 * n : 2 * n + 2]
        if padding_mode == "SAME":
            lacking = max(span - (x.shape[2 + n] - 1) % stride - 1, 0)
            margin = [lacking // 2, lacking - lacking // 2]
        x = zero_padded(x, [margin, *[(0, 0)] * (x.ndim - 3 - n)]).unfold(2 + n, span, stride)[..., ::dilation]
    target = "N H W hwC" if is_last else "N Chw H W"
    return _rearranged(x, "NCHWhw", target, dict(zip("NCHWhw", x.shape, strict=True)))


@in_own_types
def _trans_data(
    src: Tensor,
    *,
    src_format: str,
    dst_format: str,
    src_subformat: int = 0,
    dst_subformat: int = 0,
    groups: int = 1,
    declared: Declared,
) -> Tensor:
    require(max(groups, src_subformat, dst_subformat) <= 1, "with groups")
    is_to_blocks = dst_format in _BLOCKED
    plain, blocked = (src_format, dst_format) if is_to_blocks else (dst_format, src_format)
    shape, stored = (src.shape, declared.shape()) if is_to_blocks else (declared.shape(), src.shape)
    if shape is None:
        raise InputError("only output_shapes can say how much of the blocks is padding; fill it in")
    axes, batch = _BLOCKED.get(blocked, ""), list(shape[:-2])
    if "B" in axes and plain in ("ND", "NCHW", "NHWC"):  # any tensor is a batch of matrices
        plain, extents = "BNC", dict(zip("BNC", (math.prod(batch), *(1, 1, *shape)[-2:]), strict=True))
    else:
        require(sorted(plain) == sorted(filter(str.isupper, axes)), f"from {src_format} to {dst_format}")
        insist(len(shape) == len(plain), f"a tensor in {plain} cannot have the shape {list(shape)}")
        extents = dict(zip(plain, shape, strict=True))
    usual = int(blocked[-2:]) if "_C0_" in blocked else 32 if src.element_size() == 1 else 16
    blocks = {"C": stored[-1] if stored else usual, "N": _CUBE if "n" in axes else 1}
    pads = [(0, -extents[a] % blocks.get(a, 1)) for a in plain]
    split = {a: -(-n // blocks.get(a, 1)) for a, n in extents.items()} | {a.lower(): n for a, n in blocks.items()}
    whole = " ".join(a + a.lower() if a.lower() in axes else a for a in plain)
    if not is_to_blocks:
        return zero_padded(_rearranged(src, axes, whole, split), [(0, -n) for _, n in pads]).reshape(shape)
    dst = _rearranged(zero_padded(src.reshape(list(extents.values())), pads), whole, axes, split)
    return dst.reshape(*batch, *dst.shape[1:]) if "B" in axes else dst


OPERATORS: dict[str, Function] = {
    "batch_to_space_nd": _batch_to_space_nd,
    "depth_to_space": _depth_to_space,
    "im2col": _im2col,
    "space_to_batch_nd": _space_to_batch_nd,
    "space_to_depth": _space_to_depth,
    "trans_data": _trans_data,
}
