"""Where a pool's windows lie, and the maxima, means and gradients over them. Tensors here have their channels first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Tensor, require
from crosskern.optables.tensors import torch

_FORMATS = {2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
PerAxis = int | Sequence[int]


@dataclass(frozen=True)
class Slide:
    """A window's path along one axis."""

    extent: int
    size: int
    stride: int
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """`ceil_mode` adds a window, unless that would start beyond the input."""
        room = self.extent + self.before + self.after - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        last = -(-room // self.stride)
        return last if last * self.stride >= self.extent + self.before else last + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches beyond the input."""
        return max((self.count - 1) * self.stride + self.span - self.before - self.extent, 0)

    def same(self) -> "Slide":
        """With the padding that TensorFlow calls SAME."""
        needed = max((self.extent - 1) // self.stride * self.stride + self.span - self.extent, 0)
        return replace(self, before=needed // 2, after=needed - needed // 2)

    def cells(self, with_padding: bool = False) -> list[range]:
        """What each window covers of the input, or of the padded input."""
        low, high = (-self.before, self.extent + self.after) if with_padding else (0, self.extent)
        starts = (k * self.stride - self.before for k in range(self.count))
        return [range(max(start, low), min(start + self.size, high)) for start in starts]


@dataclass(frozen=True)
class Layout:
    """How a pool's tensors and attributes order their axes. The axis of samples is optional."""

    rank: int  # the number of spatial axes
    data_format: str
    stored_as: str = "ND"  # NC1HWC0 has the channels in blocks, whatever `data_format` says of the attributes

    def __post_init__(self) -> None:
        require(self.data_format in _FORMATS[self.rank], f"with the data_format {self.data_format!r}")

    @property
    def _is_blocked(self) -> bool:
        return self.stored_as == "NC1HWC0"

    @property
    def _channel_axis(self) -> int:
        return -1 if self._is_blocked or self.data_format.endswith("C") else -self.rank - 1

    def extents(self, shape: Sequence[int]) -> list[int]:
        ranks = (self.rank + 3,) if self._is_blocked else (self.rank + 1, self.rank + 2)
        if len(shape) not in ranks:
            raise InputError(f"the input must have {' or '.join(map(str, ranks))} axes, not the shape {list(shape)}")
        return list(shape[-self.rank - 1 : -1] if self._channel_axis == -1 else shape[-self.rank :])

    def check_pooled(self, shape: Sequence[int], counts: Sequence[int], *tensors: Tensor) -> None:
        """Checks that the tensors have the shape of the pool's result."""
        last = list(shape[-1:]) if self._channel_axis == -1 else []
        wanted = [*shape[: -self.rank - len(last)], *counts, *last]
        if unfit := [list(x.shape) for x in tensors if list(x.shape) != wanted]:
            raise InputError(f"pooling an input of shape {list(shape)} gives {wanted}, but the row has {unfit[0]}")

    def planes(self, x: Tensor) -> Tensor:
        x = x.movedim(self._channel_axis, -self.rank - 1)
        return x.flatten(0, 1) if self._is_blocked else x

    def restored(self, y: Tensor, shape: Sequence[int]) -> Tensor:
        """Undoes `planes`, for a result that comes from an input of this shape."""
        return (y.unflatten(0, shape[:2]) if self._is_blocked else y).movedim(-self.rank - 1, self._channel_axis)

    def per_axis(self, name: str, values: PerAxis) -> list[int]:
        """An attribute may have one value, one for each spatial axis, or also a 1 for the samples and the channels."""
        listed = [values] if isinstance(values, int) else list(values)
        if len(listed) == self.rank + 2:
            outer = [listed.pop(self.data_format.index("C")), listed.pop(0)]
            require(outer == [1, 1], f"with {name} other than 1 for the samples or the channels")
        if len(listed) not in (1, self.rank) or min(listed) < 1:
            raise InputError(f"{name} must have 1, {self.rank} or {self.rank + 2} positive numbers, not {values}")
        return listed * (self.rank // len(listed))

    def slides(
        self,
        shape: Sequence[int],
        ksize: PerAxis,
        strides: PerAxis,
        padding: str,
        pads: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> list[Slide]:
        """`pads` and `ceil_mode` count only where the padding is CALCULATED."""
        require(padding in ("VALID", "SAME", "CALCULATED"), f"with the padding {padding!r}")
        settings = map(self.per_axis, ("ksize", "strides", "dilation"), (ksize, strides, dilation))
        slides: list[Slide] = list(map(Slide, self.extents(shape), *settings))
        if padding == "SAME":
            slides = [slide.same() for slide in slides]
        elif padding == "CALCULATED":
            widths = zip(slides, self._widths(pads), strict=True)
            slides = [replace(slide, before=a, after=b, ceil_mode=ceil_mode) for slide, (a, b) in widths]
        if any(slide.count < 0 or max(slide.before, slide.after) >= slide.span for slide in slides):
            raise InputError(f"ksize {ksize} must be larger than the pads, and fit the padded input of {list(shape)}")
        return slides

    def same_or_valid(self, shape: Sequence[int], ksize: PerAxis, strides: PerAxis, padding: str) -> list[Slide]:
        """The windows of TensorFlow's operators, which have no `pads`."""
        require(padding != "CALCULATED", f"with the padding {padding!r}")
        return self.slides(shape, ksize, strides, padding)

    def whole(self, shape: Sequence[int]) -> list[Slide]:
        return self.slides(shape, self.extents(shape), 1, "VALID")

    def _widths(self, pads: PerAxis) -> Any:
        widths = np.atleast_1d(pads)
        if len(widths) not in (1, self.rank, 2 * self.rank) or widths.min() < 0:
            raise InputError(f"pads must have 1, {self.rank} or {2 * self.rank} numbers, none negative, not {pads}")
        return np.repeat(widths, 2 * self.rank // len(widths)).reshape(self.rank, 2).tolist()


def counts(slides: Sequence[Slide]) -> list[int]:
    return [slide.count for slide in slides]


def _pool(name: str, x: Tensor, slides: Sequence[Slide], *settings: Any, **keywords: Any) -> Any:
    function = getattr(torch.nn.functional, f"{name}_pool{len(slides)}d")
    return function(x, [s.size for s in slides], [s.stride for s in slides], *settings, **keywords)


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], value: float) -> Tensor:
    flat = [width for pair in reversed(widths) for width in pair]
    return torch.nn.functional.pad(x, flat, value=value) if any(flat) else x


def _nothing(x: Tensor, slides: Sequence[Slide]) -> Tensor | None:
    """The result if it is empty, which PyTorch's pools refuse."""
    shape = (*x.shape[: -len(slides)], *counts(slides))
    return None if math.prod(shape) else x.new_zeros(shape)


def maxima(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    if (empty := _nothing(x, slides)) is not None:
        return empty
    if x.dtype == torch.uint16:
        return maxima(x.int(), slides).to(x.dtype)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    padded = _padded(x, [(s.before, s.overhang) for s in slides], lowest)
    return _pool("max", padded, slides, dilation=[s.dilation for s in slides])


def maxima_and_places(x: Tensor, slides: Sequence[Slide]) -> tuple[Tensor, Tensor]:
    """The maxima of an image and where each is in its plane: the first of equal ones, but the last NaN."""
    if (empty := _nothing(x, slides)) is not None:
        return empty, empty.long()
    # Explicit padding would win a tie with -inf if it came first, so only what the pool's own lacks is added, last.
    extra = [max(s.overhang - s.before, 0) for s in slides]
    padded = _padded(x, [(0, width) for width in extra], -math.inf)
    settings = [s.before for s in slides], [s.dilation for s in slides]
    rows, columns = slides
    y, places = (
        part[..., : rows.count, : columns.count]
        for part in _pool("max", padded, slides, *settings, return_indices=True)
    )
    return y, places - places // padded.shape[-1] * extra[-1] if extra[-1] else places


def sums(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    if (empty := _nothing(x, slides)) is not None:
        return empty
    return _pool("avg", _padded(x, [(s.before, s.overhang) for s in slides], 0), slides, divisor_override=1)


def averaged(y: Tensor, windows: Sequence[Sequence[range]], divisor: int = 0) -> Tensor:
    """Divides by `divisor`, or else by the number of cells in each window."""
    if divisor:
        return y / divisor
    sizes = reduce(np.multiply.outer, (np.array([len(cells) for cells in axis]) for axis in windows))
    return y / torch.tensor(sizes, dtype=y.dtype)


def spread(y: Tensor, windows: Sequence[Sequence[range]], extents: Sequence[int]) -> Tensor:
    """Adds each value to all the cells of its window, an axis at a time. This is the gradient of `sums`."""
    for axis, (cells, extent) in enumerate(zip(windows, extents, strict=True), y.ndim - len(extents)):
        sources = torch.tensor([k for k, window in enumerate(cells) for _ in window], dtype=torch.int64)
        targets = torch.tensor([cell for window in cells for cell in window], dtype=torch.int64)
        zeros = y.new_zeros(*y.shape[:axis], extent, *y.shape[axis + 1 :])
        y = zeros.index_add(axis, targets, y.index_select(axis, sources))
    return y


def random_places(shape: Sequence[int], slides: Sequence[Slide], random: np.random.Generator) -> Tensor:
    """The place in its plane of some cell of each window."""
    places = np.zeros(shape, np.int64)
    for trailing, s in zip(reversed(range(len(slides))), slides, strict=True):
        starts = np.arange(s.count).reshape(s.count, *[1] * trailing) * s.stride - s.before
        first, last = np.maximum(-(starts // s.dilation), 0), (s.extent - 1 - starts) // s.dilation
        places = places * s.extent + starts + random.integers(first, np.minimum(last + 1, s.size), shape) * s.dilation
    return torch.from_numpy(places)


def scattered(grad: Tensor, places: Tensor, shape: Sequence[int], rank: int) -> Tensor:
    """Adds each value at its place, which counts through the last `rank` axes of the result."""
    zeros = grad.new_zeros(shape).flatten(-rank)
    return zeros.scatter_add(-1, places.long().flatten(-rank), grad.flatten(-rank)).reshape(shape)
