"""Reads a picture file as the value of an input."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from crosskern.errors import InputError
from crosskern.inputs.samples import extremes
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.options import Given

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow would run other programs for some
_CHANNELS = (3, 1, 4)  # the likeliest first
_LUMA = np.array([0.299, 0.587, 0.114], FLOAT32)  # ITU-R BT.601


@dataclass(frozen=True)
class Preparation:
    resize: str = "stretch"  # or crop, pad or none
    scale: tuple[float, float] | None = None  # what black and white become
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    channels: str = "rgb"  # or bgr
    layout: str | None = None  # or nchw or nhwc


def preparation_of(values: Given) -> Preparation:
    """Reads the options for pictures. From Python, numbers may come as sequences in place of text."""
    scale, std = _numbers("--scale", values.get("scale"), ":"), _numbers("--std", values.get("std"), ",")
    if len(scale) not in (0, 2):
        raise InputError(f"--scale {values['scale']}: write what black and white become, such as 0:1, -1:1 or 0:255")
    if 0 in std:
        raise InputError(f"--std {values['std']}: nothing can be divided by 0")
    return Preparation(
        _choice("--resize", values.get("resize"), "stretch", "crop", "pad", "none") or Preparation.resize,
        (scale[0], scale[1]) if scale else None,
        _numbers("--mean", values.get("mean"), ","),
        std,
        _choice("--channels", values.get("channels"), "rgb", "bgr") or Preparation.channels,
        _choice("--layout", values.get("layout"), "nchw", "nhwc"),
    )


def _choice(flag: str, text: str | None, *allowed: str) -> str | None:
    if text is not None and str(text).lower() not in allowed:
        raise InputError(f"{flag} cannot be {text!r}; choose from {', '.join(allowed)}")
    return text and text.lower()


def _numbers(flag: str, given: Any, separator: str) -> tuple[float, ...]:
    if given is None:
        return ()
    try:
        numbers = tuple(map(float, given.split(separator) if isinstance(given, str) else np.ravel(given)))
    except (ValueError, TypeError):
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{flag} {given}: write finite numbers with {separator!r} between them")
    return numbers


def layout_of(slot: Slot, preparation: Preparation) -> str | None:
    """The input's layout, such as `nchw`, or None if it does not look like a picture."""
    if slot.shape is None:
        return preparation.layout
    if len(slot.shape) == 2:
        return "hw"
    if len(slot.shape) not in (3, 4):
        return None
    layouts = [layout[-len(slot.shape) :] for layout in ("nhwc", "nchw") if preparation.layout in (None, layout)]
    found = (x for count in _CHANNELS for x in layouts if slot.shape[x.index("c")] == count)
    given = [x for x in layouts if preparation.layout and isinstance(slot.shape[x.index("c")], str)]
    is_grey = len(slot.shape) == 3 and isinstance(slot.shape[0], str)
    return next(found, given[0] if given else "nhw" if is_grey else None)


def describe(slot: Slot, preparation: Preparation) -> str:
    black, white = _scale(slot, preparation)
    parts = [(layout_of(slot, preparation) or "").upper(), preparation.channels.upper(), f"{black:g} to {white:g}"]
    parts += [f"{key} {list(values)}" for key in ("mean", "std") if (values := getattr(preparation, key))]
    return ", ".join([*parts, f"resize {preparation.resize}"])


def read_picture(path: Path, slot: Slot, preparation: Preparation) -> Array:
    if not (layout := layout_of(slot, preparation)):
        raise InputError(f"input {slot} has no axis of 1, 3 or 4 channels for {path}; check --layout, or use --input")
    extents = {axis: n for axis, n in zip(layout, slot.shape or (), strict=False) if isinstance(n, int)}
    count = extents.get("c", 3) if "c" in layout else 1
    pixels = _with_channels(_decoded(path), count)
    height, width = (int(extents.get(axis, own)) for axis, own in zip("hw", pixels.shape[:2], strict=True))
    if (height, width) != pixels.shape[:2]:
        if preparation.resize == "none":
            size = f"{pixels.shape[1]} wide and {pixels.shape[0]} high"
            raise InputError(f"{path} is {size}, which input {slot} does not take; choose another --resize")
        pixels = _resized(pixels, height, width, preparation.resize)
    if preparation.channels == "bgr" and count > 1:
        pixels = pixels[..., [2, 1, 0, 3][:count]]
    values = _values(pixels, slot, preparation)
    values = values.transpose(2, 0, 1) if "chw" in layout else values if "c" in layout else values[..., 0]
    return np.ascontiguousarray(np.stack([values] * extents.get("n", 1)) if "n" in layout else values)


def _decoded(path: Path) -> Array:
    """Decodes a picture as upright RGBA values from 0 to 255."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path, formats=_FORMATS) as file:
            return _rgba(ImageOps.exif_transpose(file) or file)
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a .npy file, a .npz file or a picture ({', '.join(_FORMATS)})") from None
    except Exception as error:  # the decoders raise many kinds of error on damaged bytes
        raise InputError(f"cannot read the picture {path} ({error}); copy or save it again") from None


def _rgba(picture: "Image") -> Array:
    if not picture.mode.startswith(("I", "F")):
        return np.asarray(picture.convert("RGBA"), FLOAT32)
    grey, white = np.asarray(picture, FLOAT32), 1 if picture.mode == "F" else 65535  # converting would clip them
    if not 0 <= grey.min() <= grey.max() <= white:
        raise ValueError(f"its values are not within 0 to {white}")
    return np.dstack([*[grey * 255 / white] * 3, np.full_like(grey, 255)])


def _with_channels(rgba: Array, count: int) -> Array:
    if count == 4:
        return rgba
    opacity = rgba[..., 3:] / 255
    colours = rgba[..., :3] * opacity + 255 * (1 - opacity)
    if count == 3:
        return colours
    return colours[..., :1] if (colours == colours[..., :1]).all() else (colours @ _LUMA)[..., None]


def _resized(pixels: Array, height: int, width: int, how: str) -> Array:
    from PIL import Image, ImageOps

    size, method = (width, height), Image.Resampling.BILINEAR

    def plane(values: Array) -> Array:
        picture = Image.fromarray(np.ascontiguousarray(values))
        if how == "stretch":
            return np.asarray(picture.resize(size, method))
        return np.asarray(ImageOps.fit(picture, size, method) if how == "crop" else ImageOps.pad(picture, size, method))

    return np.dstack([plane(pixels[..., channel]) for channel in range(pixels.shape[2])])


def _scale(slot: Slot, preparation: Preparation) -> tuple[float, float]:
    if preparation.scale:
        return preparation.scale
    if slot.kind == "f" or preparation.mean or preparation.std:
        return 0, 1
    return extremes(slot.dtype) if slot.dtype.itemsize == 1 or slot.scale else (0, 255)


def _values(pixels: Array, slot: Slot, preparation: Preparation) -> Array:
    """Scales pixels to the input's type. For a quantised input, the user's scaling is in real values."""
    if any(len(given) not in (0, 1, pixels.shape[2]) for given in (preparation.mean, preparation.std)):
        raise InputError(f"input {slot} has {pixels.shape[2]} channel(s); give --mean and --std that many values")
    black, white = _scale(slot, preparation)
    values = black + pixels.astype(np.float64) * (white - black) / 255
    values = (values - (preparation.mean or 0)) / (preparation.std or 1)
    if slot.scale and (preparation.scale or preparation.mean or preparation.std):
        values = values / slot.scale + slot.zero_point
    return np.asarray(values if slot.kind == "f" else np.clip(np.rint(values), *extremes(slot.dtype)), slot.dtype)
