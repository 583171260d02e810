"""The user's files as the values of inputs, case by case."""

import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from crosskern.arrays import TensorInfo, as_inputs, parse_array, read_array
from crosskern.errors import InputError
from crosskern.importers import Model
from crosskern.inputs import pictures
from crosskern.inputs.pictures import Preparation
from crosskern.inputs.samples import extremes
from crosskern.inputs.slots import Slot
from crosskern.ir.dtypes import Array

_ARRAYS = (".npy", ".pb")


@dataclass(frozen=True)
class Given:
    """An input's value in one case. It is read when it is needed, since there may be thousands."""

    origin: str
    read: Callable[[], Array]
    is_picture: bool = False


def find_slot(key: str, slots: Sequence[Slot], model: Model) -> Slot | None:
    """By name, or by position."""
    by_position = {f"{prefix}{n}": slot for n, slot in enumerate(slots) for prefix in ("", "arr_", "input_")}
    return next((slot for slot in slots if slot.name in (key, model.full_name(key))), by_position.get(key))


def split_name(argument: str, slots: Sequence[Slot], model: Model) -> tuple[Slot | None, str]:
    """Of `NAME=REST` or `REST`. Either part may hold an equals sign."""
    for equals in re.finditer("=", argument):
        if slot := find_slot(argument[: equals.start()], slots, model):
            return slot, argument[equals.end() :]
    return None, argument


def gather(
    arguments: Sequence[str], slots: Sequence[Slot], model: Model, preparation: Preparation
) -> dict[str, list[Given]]:
    """For each input that has files: its value in every case, or one value for all."""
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
        names = f"; the inputs are {', '.join(repr(slot.name) for slot in slots)}" * ("=" in str(path))
        raise InputError(f"{path} does not exist{names}")
    if not path.is_dir():
        return [path]
    suffixes = (".npy", ".npz", *pictures.SUFFIXES)
    files = [file for file in path.iterdir() if file.suffix.lower() in suffixes and not file.name.startswith(".")]
    if not files:
        raise InputError(f"{path} holds no .npy file, .npz file or picture; name the folder that does")
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name), file.name))


def _values(
    file: Path, slot: Slot | None, slots: Sequence[Slot], model: Model, preparation: Preparation
) -> Iterator[tuple[Slot, Given]]:
    if file.suffix.lower() == ".npz":
        members = _members(file)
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
            yield taker, Given(str(file), lambda: _typed(read_array(file), taker, str(file)))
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


def _members(file: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(file) as archive:
            return {
                name.removesuffix(".npy"): parse_array(archive.read(name), f"{file}:{name}")
                for name in archive.namelist()
                if not name.startswith("__MACOSX")
            }
    except InputError:
        raise
    except Exception as error:  # the decompressors raise many kinds of error on damaged bytes
        raise InputError(f"{file} is truncated, damaged or not a .npz file ({error}); save it again") from None


def _cases(array: Array, slot: Slot, origin: str) -> list[Given]:
    """One value, perhaps without its batch axis; or several along the first axis, with or without theirs."""
    for is_stack, batch in ((False, ()), (False, (1,)), (True, ()), (True, (1,))):
        if array.shape[:is_stack] != (0,) and array.ndim >= is_stack:
            shape = (*batch, *array.shape[is_stack:])
            if slot.takes(shape):
                parts = {f"{origin}[{n}]": x for n, x in enumerate(array)} if is_stack else {origin: array}
                return [Given(name, partial(_typed, np.reshape(x, shape), slot, name)) for name, x in parts.items()]
    raise InputError(f"{origin} has the shape {list(array.shape)}, which input {slot} does not take; reshape it")


@cache
def _announce(warning: str) -> None:
    """Once, however many cases there are."""
    logging.getLogger("crosskern").warning("warning: %s", warning)


def _typed(array: Array, slot: Slot, origin: str) -> Array:
    """Floats are rounded to a narrower float type: the suite holds what the runtime really got."""
    if array.dtype.kind == slot.kind == "f":
        finite = array[np.isfinite(array)]
        if not finite.size or float(np.abs(finite).max()) <= extremes(slot.dtype)[1]:
            array, saved = array.astype(slot.dtype), array
            if not np.array_equal(array.astype(saved.dtype), saved, equal_nan=True):
                _announce(f"rounded: values for the input {slot.name!r} are {saved.dtype}, and change as {slot.dtype}")
    try:
        return np.array(as_inputs([TensorInfo(slot.name, slot.dtype, array.shape)], [array])[0])
    except InputError as error:
        codes = f", after dividing by its scale {slot.scale:.9g}, adding {slot.zero_point} and rounding"
        raise InputError(f"{origin}: {error}{codes * bool(slot.scale)}") from None
