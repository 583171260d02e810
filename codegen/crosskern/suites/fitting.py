"""Adapts saved arrays to a model, when they have wider floats than the model or lack the batch axis."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from crosskern.errors import InputError
from crosskern.importers import Inputs, Selection
from crosskern.importers.model import Declared
from crosskern.ir.dtypes import FLOAT64, Array, DType, Shape

_UNKNOWN = Declared(None, None)
_NARROWER = {"float64": ("float32", "float16", "bfloat16"), "float32": ("float16", "bfloat16")}
_BATCH = re.compile(r"[nb]|bs|.*batch.*", re.IGNORECASE)  # an axis' name


@dataclass(frozen=True)
class Fitted:
    """A model's inputs after adaptation, with a record of what was changed."""

    arrays: list[Array]
    warnings: tuple[str, ...]  # one for each array whose values have changed
    were_float64: bool
    lacked_batch: bool

    def expected(self, name: str, saved: Array, actual: Array, declared: Declared | None) -> tuple[Array, str]:
        """Converts expected values to the form of the actual ones. Returns them, and a warning if they changed.

        A wrong type or shape must not excuse itself, so the model's file has to state that of `actual`. Where it
        is silent, the inputs must have been saved in the same manner. Otherwise `saved` stays as it is, and fails.
        """
        dtype, shape = (declared or _UNKNOWN).dtype, (declared or _UNKNOWN).shape
        if actual.shape == (1, *saved.shape) and (self.lacked_batch if shape is None else fits(actual.shape, shape)):
            saved = saved[np.newaxis]
        if saved.dtype == FLOAT64 and (self.were_float64 if dtype is None else dtype == actual.dtype):
            return _rounded(f"the expected output {name!r}", saved, actual.dtype)
        return saved, ""


def fit(names: Sequence[str], declared: Mapping[str, Declared], arrays: Sequence[Array]) -> Fitted:
    """Adapts inputs to the model's declared types and shapes. Any other mismatch is left for the model to refuse."""
    fitted, warnings = [], []
    for name, array in zip(names, arrays, strict=True):
        title, stated = f"the input {name!r}", declared.get(name, _UNKNOWN)
        dtype = array.dtype if stated.dtype is None else stated.dtype
        result, warning = _rounded(title, _batched(title, array, stated.shape), dtype)
        fitted.append(result)
        warnings.append(warning)
    pairs = list(zip(arrays, fitted, strict=True))
    were_float64 = any(was.dtype == FLOAT64 != now.dtype for was, now in pairs)
    return Fitted(fitted, tuple(filter(None, warnings)), were_float64, any(was.ndim < now.ndim for was, now in pairs))


def declarations(selection: Selection) -> dict[str, Declared]:
    """Returns the declared types and shapes of the selected inputs and outputs."""
    declared = selection.model.declared
    return {name: declared[name] for name in (*selection.inputs, *selection.outputs) if name in declared}


def fit_and_warn(selection: Selection, arrays: Sequence[Array], pins: Inputs | None = None) -> list[Array]:
    """Adapts inputs and logs the warnings, for the commands that have no result to put them in."""
    declared = declarations(selection)
    for name, shape in (pins or {}).items():
        if shape is not None and (name := selection.model.full_name(name)) in declared:
            declared[name] = replace(declared[name], shape=tuple(shape))
    fitted = fit(selection.inputs, declared, arrays)
    for warning in fitted.warnings:
        logging.getLogger("crosskern").warning("warning: %s", warning)
    return fitted.arrays


def fits(shape: Shape, stated: Sequence[int | str]) -> bool:
    return len(shape) == len(stated) and all(isinstance(n, str) or n == m for n, m in zip(stated, shape, strict=True))


def _batched(title: str, array: Array, stated: Sequence[int | str] | None) -> Array:
    if not stated or not fits((1, *array.shape), stated):
        return array
    readings = dict.fromkeys((*array.shape[:axis], 1, *array.shape[axis:]) for axis in range(len(stated)))
    possible = [list(shape) for shape in readings if fits(shape, stated)]
    # A sequence may have its steps first. An image has its batch there.
    if possible[1:] and len(stated) < 4 and isinstance(stated[0], str) and not _BATCH.fullmatch(stated[0]):
        raise InputError(
            f"{title} is [{', '.join(map(str, stated))}], so an array of shape {list(array.shape)} could mean "
            f"{' or '.join(map(str, possible))}; save it with all of its axes"
        )
    return array[np.newaxis]


def _rounded(title: str, array: Array, dtype: DType) -> tuple[Array, str]:
    if dtype == array.dtype or dtype.name not in _NARROWER.get(array.dtype.name, ()):
        return array, ""
    with np.errstate(all="ignore"):
        rounded = array.astype(dtype)
        changed = np.isfinite(array) & (rounded.astype(array.dtype) != array)
    if not changed.any():
        return rounded, ""
    errors = np.abs(rounded[changed].astype(array.dtype) - array[changed])
    if not np.isfinite(errors.max()):
        value = array[changed][errors.argmax()]
        raise InputError(f"{title} is {dtype}, which cannot hold the {value:g} that was saved for it; check the file")
    return rounded, (
        f"rounded: {title} was saved as {array.dtype}, and {len(errors)} of its {array.size} values change as {dtype}, "
        f"by at most {errors.max():.2g}; save it with .astype('{dtype}')"
    )
