"""Draws seeded values for an input."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from crosskern.errors import InputError
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import Array, DType, Shape, carrier, limits

DEFAULT_CASES = 4
_SPECIAL_SHARE = 1 / 32


@dataclass(frozen=True)
class Recipe:
    low: float
    high: float  # it is included
    reason: str = ""  # for this range; empty if it is only the default
    is_mask: bool = False  # ones and then zeros along the last axis, as for a padded sequence
    special: tuple[float, ...] = ()
    is_guess: bool = False  # nothing states this range of floats, so outliers may leave it

    def __str__(self) -> str:
        low, high = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in (self.low, self.high))
        text = f"always {low}" if self.low == self.high else f"seeded, {low} to {high}"
        if self.reason:
            text += f" ({self.reason})"
        if self.special:
            text += f", with {', '.join(map(str, self.special))}"
        return text


def extremes(dtype: DType) -> tuple[float, float]:
    if carrier(dtype).kind == "f":
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    lowest, highest = limits(dtype)
    return int(lowest), int(highest)


def parse_value(text: str, slot: Slot) -> float:
    """Parses a number that the input can hold, or a word for one, such as `max`."""
    (lowest, highest), word = extremes(slot.dtype), text.strip().lower()
    words = {"min": lowest, "max": highest, "false": 0, "true": 1}
    if slot.kind == "f":
        words["subnormal"] = float(ml_dtypes.finfo(slot.dtype).smallest_subnormal)
    try:
        is_integer = slot.kind != "f" and word.lstrip("+-").isdigit()
        value = words[word] if word in words else int(word) if is_integer else float(word)
    except ValueError:
        raise InputError(f"{text!r} is no value for input {slot}; write a number, or {', '.join(words)}") from None
    if slot.kind == "f" and (lowest <= value <= highest or not math.isfinite(value)):
        return value
    if lowest <= value <= highest and value == int(value):
        return int(value)
    raise InputError(f"input {slot} cannot hold {text}; it takes {lowest} to {highest}")


def sample(slot: Slot, shape: Shape, recipe: Recipe, seed: int, case: int, draw: int, has_special: bool) -> Array:
    """Draws one input's values for one case, independently of every other input and case."""
    random = np.random.default_rng([seed, case, draw, zlib.crc32(slot.name.encode(errors="replace"))])
    values: Array
    if recipe.is_mask and shape:
        lengths = random.integers(shape[-1] // 2, max(shape[-1], 1), (*shape[:-1], 1)) if case else shape[-1]
        values = np.broadcast_to(np.arange(shape[-1]) <= lengths, shape)
    elif slot.kind != "f" and (len(shape) < 2 or recipe.high - recipe.low > 2**32 or not case):
        wide = np.uint64 if slot.kind == "u" else np.int64
        values = random.integers(int(recipe.low), int(recipe.high), shape, wide, endpoint=True)
    else:
        share = _patches(random, shape) if case and len(shape) > 1 else random.random(shape)
        if slot.kind == "f":
            values = np.clip(recipe.low * (1 - share) + recipe.high * share, recipe.low, recipe.high)
        else:
            steps = np.minimum(share * (recipe.high - recipe.low + 1), recipe.high - recipe.low)
            values = steps.astype(np.uint64 if slot.kind == "u" else np.int64) + int(recipe.low)
    array = np.array(values, slot.dtype, order="C")
    if has_special and recipe.special:
        _sprinkle(random, array, np.roll(np.array(recipe.special, slot.dtype), -(case // 2)))
    return array


def _patches(random: np.random.Generator, shape: Sequence[int]) -> Array:
    """Draws noise over coarse blocks, from 0 to 1. To a trained network, all plain white noise looks alike."""
    counts = [min(extent, int(random.integers(2, 9))) or 1 for extent in shape]
    blocks = random.random(counts) ** random.choice([0.5, 1, 2])
    for axis, (count, extent) in enumerate(zip(counts, shape, strict=True)):
        blocks = blocks.take(np.arange(extent) * count // max(extent, 1), axis)
    noise = random.uniform(0.1, 0.5)
    return np.asarray(blocks * (1 - noise) + random.random(shape) * noise)


def _sprinkle(random: np.random.Generator, array: Array, special: Array) -> None:
    count = min(array.size, max(special.size, int(array.size * _SPECIAL_SHARE)))
    array.reshape(-1)[random.choice(array.size, count, replace=False)] = np.resize(special, count)
