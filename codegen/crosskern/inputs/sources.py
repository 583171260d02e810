"""Reads the user's files as the values of inputs, case by case."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from crosskern.arrays import TensorInfo, as_inputs, read_archive, read_array
from crosskern.errors import InputError
from crosskern.importers import Model
from crosskern.inputs import pictures
from crosskern.inputs.pictures import Preparation
from crosskern.inputs.samples import extremes
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import Array
from crosskern.system.text import natural_key

_ARRAYS = (".npy", ".pb")


@dataclass(frozen=True)
class Given:
    """An input's value in one case. It is read when it is needed, since there may be thousands."""

    origin: str
    read: Callable[[], Array]
    is_picture: bool = False


def find_slot(key: str, slots: Sequence[Slot], model: Model) -> Slot | None:
    """Finds an input by its name or its position."""
    by_position = {f"{prefix}{n}": slot for n, slot in enumerate(slots) for prefix in ("", "arr_", "input_")}
    return next((slot for slot in slots if slot.name in (key, model.full_name(key))), by_position.get(key))


def split_name(argument: str, slots: Sequence[Slot], model: Model) -> tuple[Slot | None, str]:
    """Splits `NAME=REST` or `REST` into the input and the rest. Either part may hold an equals sign."""
    for equals in re.finditer("=", argument):
        if slot := find_slot(argument[: equals.start()], slots, model):
            return slot, argument[equals.end() :]
    return None, argument


def gather(
    arguments: Sequence[str], slots: Sequence[Slot], model: Model, preparation: Preparation
) -> dict[str, list[Given]]:
    """Maps each input that has files to its values: one for each case, or one for all cases."""
    named = [(None, text) if Path(text).exists() else split_name(text, slots, model) for text in arguments]
    files = [(slot, file) for slot, text in named for file in _files(Path(text).expanduser(), slots)]
    if len(files) == len(slots) and all(not slot and file.suffix.lower() in _ARRAYS for slot, file in files):
        files = [(slot, file) for slot, (_, file) in zip(slots, files, strict=True)]  # in order, as `run` takes them
    given: dict[str, list[Given]] = defaultdict(list)
    for slot, file in files:
        for owner, value in _values(file, slot, slots, model, preparation):
            given[owner.name].append(value)
    if len({len(values) for values in given.values()} - {1}) > 1:
        counts = ", ".join(f"{len(values)} for {name!r}" for name, values in given.items())
        raise InputError(f"the files hold cases in different numbers ({counts}); give each input as many, or one")
    return dict(given)


def _files(path: Path, slots: Sequence[Slot]) -> list[Path]:
    if not path.exists():
        names = f"; the inputs are {', '.join(repr(slot.name) for slot in slots)}" if "=" in str(path) else ""
        raise InputError(f"{path} does not exist{names}")
    if not path.is_dir():
        return [path]
    suffixes = (".npy", ".npz", *pictures.SUFFIXES)
    files = [file for file in path.iterdir() if file.suffix.lower() in suffixes and not file.name.startswith(".")]
    if not files:
        raise InputError(f"{path} holds no .npy file, .npz file or picture; name the folder that does")
    return sorted(files, key=lambda file: natural_key(file.name))


def _values(
    file: Path, slot: Slot | None, slots: Sequence[Slot], model: Model, preparation: Preparation
) -> Iterator[tuple[Slot, Given]]:
    if file.suffix.lower() == ".npz":
        members = read_archive(file, in_memory=True)  # thousands of mappings would use up the descriptors
        only = slot or (slots[0] if len(slots) == 1 else None)
        owners = {key: owner for key in members if (owner := find_slot(key, slots, model)) and slot in (None, owner)}
        if only and (len(members) == 1 or (not slot and all(re.fullmatch(r"arr_\d+", key) for key in members))):
            owners = dict.fromkeys(members, only)
        elif not owners or (owners.keys() != members.keys() and len(owners) < (1 if slot else len(slots))):
            wanted = ", ".join(repr(one.name) for one in slots)
            raise InputError(f"{file} holds {', '.join(members) or 'nothing'}; name its arrays as the inputs: {wanted}")
        for key, owner in owners.items():
            yield from ((owner, case) for case in _cases(members[key], owner, f"{file}:{key}"))
    elif file.suffix.lower() in _ARRAYS:
        taker, array = slot or _only(slots, slots, file), read_array(file)
        if taker.takes(array.shape):  # it need not stay open
            yield taker, Given(str(file), lambda: _as_input_type(read_array(file), taker, str(file)))
        else:
            yield from ((taker, case) for case in _cases(np.array(array), taker, str(file)))
    else:
        likely = [one for one in slots if len(one.shape or ()) > 2 and pictures.layout_of(one, preparation)]
        owner = slot or _only(likely or slots, slots, file)
        yield owner, Given(str(file), partial(pictures.read_picture, file, owner, preparation), is_picture=True)


def _only(likely: Sequence[Slot], slots: Sequence[Slot], file: Path) -> Slot:
    if len(likely) != 1:
        names = ", ".join(repr(slot.name) for slot in slots) or "none"
        raise InputError(f"say which input {file} is for, as NAME={file}; the inputs are {names}")
    return likely[0]


def _cases(array: Array, slot: Slot, origin: str) -> list[Given]:
    """Takes an array as one case, or as a stack of cases along its first axis. A batch axis of 1 may be left out."""
    for shape in (array.shape, (1, *array.shape)):
        if slot.takes(shape):
            return [Given(origin, partial(_as_input_type, np.reshape(array, shape), slot, origin))]
    for shape in (array.shape[1:], (1, *array.shape[1:])):
        if array.ndim and len(array) and slot.takes(shape):
            parts = {f"{origin}[{n}]": x for n, x in enumerate(array)}
            return [Given(name, partial(_as_input_type, np.reshape(x, shape), slot, name)) for name, x in parts.items()]
    raise InputError(f"{origin} has the shape {list(array.shape)}, which input {slot} does not take; reshape it")


@cache
def _warn_once(warning: str) -> None:
    """Logs a warning once, however many cases cause it."""
    logging.getLogger("crosskern").warning("warning: %s", warning)


def _as_input_type(array: Array, slot: Slot, origin: str) -> Array:
    """Converts to the input's type. Floats may be rounded, so that the suite holds what the runtime really got."""
    if array.dtype.kind == slot.kind == "f":
        finite = array[np.isfinite(array)]
        if not finite.size or float(np.abs(finite).max()) <= extremes(slot.dtype)[1]:
            array, saved = array.astype(slot.dtype), array
            if not np.array_equal(array.astype(saved.dtype), saved, equal_nan=True):
                _warn_once(f"rounded: values for the input {slot.name!r} are {saved.dtype}, and change as {slot.dtype}")
    try:
        return np.array(as_inputs([TensorInfo(slot.name, slot.dtype, array.shape)], [array])[0])
    except InputError as error:
        codes = f", after dividing by its scale {slot.scale:.9g}, adding {slot.zero_point} and rounding"
        raise InputError(f"{origin}: {error}{codes if slot.scale else ''}") from None
