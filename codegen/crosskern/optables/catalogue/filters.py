"""The geometry of a convolution: orders of axes, strides, dilations and padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Ints, Tensor, require
from crosskern.optables.catalogue.scales import real
from crosskern.optables.tensors import torch

F = torch.nn.functional


@dataclass(frozen=True)
class Window:
    """How a filter moves over images that are stored in the order `layout`."""

    layout: str
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[int, int]]
    groups: int

    @property
    def plain(self) -> str:
        return "NCHW" if len(self.layout) == 4 else "NCDHW"

    @property
    def filter_layout(self) -> str:
        """For a row that names none."""
        return self.plain if self.layout == self.plain else self.plain[2:] + "CN"

    def planar(self, x: Tensor, layout: str) -> Tensor:
        return x.permute([layout.index(axis) for axis in self.plain])

    def stored(self, y: Tensor, layout: str) -> Tensor:
        return y.permute([self.plain.index(axis) for axis in layout])

    def spans(self, kernel: Sequence[int]) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)]

    def fits(self, images: Sequence[int], filters: Sequence[int], outputs: Sequence[int]) -> bool:
        steps = zip(images[2:], self.pads, self.spans(filters[2:]), self.strides, strict=True)
        extents = [(n + sum(pads) - span) // stride + 1 for n, pads, span, stride in steps]
        return [images[0], filters[0], *extents] == list(outputs) and images[1] == filters[1] * self.groups


def layout_of(declared: Sequence[str], n: int, default: str) -> str:
    name = declared[n] if n < len(declared) and declared[n] != "ND" else default
    require(sorted(name) == sorted(default) and set(name) in (set("NCHW"), set("NCDHW")), f"with the format {name}")
    return name


def spatial(values: Sequence[int], layout: str, idle: int = 1) -> list[int]:
    if len(values) != len(layout) or any(values[layout.index(axis)] != idle for axis in "NC"):
        raise InputError(f"{list(values)} needs a number for each axis of {layout}, with {idle} for N and C")
    return [values[layout.index(axis)] for axis in "DHW" if axis in layout]


def window_of(layout: str, strides: Ints, pads: Ints | None, dilations: Ints | None, groups: int) -> Window:
    pads = pads or [0] * 2 * (len(layout) - 2)
    if len(pads) != 2 * (len(layout) - 2):
        raise InputError(f"pads needs two numbers for each spatial axis of {layout}, not {list(pads)}")
    require(min(pads) >= 0, "with negative pads")
    pairs = list(zip(pads[::2], pads[1::2], strict=True))
    return Window(layout, spatial(strides, layout), spatial(dilations or [1] * len(layout), layout), pairs, groups)


def pads_for(window: Window, mode: str, x: Tensor, filters: Tensor) -> list[tuple[int, int]]:
    require(mode in ("SPECIFIC", "VALID", "SAME", "SAME_UPPER", "SAME_LOWER"), f"with the pad_mode {mode!r}")
    if mode == "SPECIFIC":
        return window.pads
    steps = zip(x.shape[2:], window.strides, window.spans(filters.shape[2:]), strict=True)
    totals = [0 if mode == "VALID" else span - (n - 1) % stride - 1 for n, stride, span in steps]
    require(mode == "SAME" or min(totals) >= 0, f"with {mode} where that would crop the input")
    pads = [(max(n, 0) // 2, (max(n, 0) + 1) // 2) for n in totals]
    return [(after, before) for before, after in pads] if mode == "SAME_LOWER" else pads


def padded(x: Tensor, pads: Sequence[tuple[int, int]], value: int = 0) -> Tensor:
    return F.pad(x, [n for pair in reversed(pads) for n in pair], value=value) if any(map(any, pads)) else x


def working(dtype: Any, *tensors: Tensor) -> list[Tensor]:
    """A device gets a row's own 16-bit type. The CPU's kernels would round partial sums to it, as CANN's do not."""
    is_own = tensors[0].device.type != "cpu" and dtype in (torch.float16, torch.bfloat16)
    is_own = is_own and all(x is None or x.dtype == dtype for x in tensors)
    return [x if x is None or is_own else real(x) for x in tensors]
