"""Saves and loads prepared data: a folder for each case in ops-test-kit's layout, with our checksums beside it."""

import hashlib
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from crosskern.arrays import encode_array
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array, DType, Shape, describe
from crosskern.optables import cells
from crosskern.optables.data import Data
from crosskern.optables.rows import PLAIN, Row, Tensor
from crosskern.system.files import is_litter, write_whole
from crosskern.system.outputs import Kind, by_checksum, by_signature, check_replaceable, is_replaceable
from crosskern.system.scratch import drafted_folder
from crosskern.system.validation import check_version

FORMAT_VERSION = 1
_FILE = re.compile(
    r"(input|scalar|golden)_(0|[1-9]\d*)_(\w+?)(?:__shape_(scalar|\d+(?:x\d+)*))?\.(bin|npy|pt)", re.ASCII
)
_RECORD = by_signature(
    "a list of checksums from this crosskern", rb'\{\s*"format_version": %d,\s*"row":' % FORMAT_VERSION
)
_ADVICE = "copy the data again, or delete it and prepare the row again"


@dataclass(frozen=True)
class _Record:
    format_version: int
    row: dict[str, str]
    seed: int
    reference: str
    is_typed: bool
    warnings: tuple[str, ...]
    read_only: tuple[int, ...]
    sha256: dict[str, str]


_READER = TypeAdapter(_Record)


def folder_name(case: str) -> str:
    """Names a case's folder as ops-test-kit does: an unsafe name is cleaned, and gets a digest of itself."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", case).strip("._") or "case"
    return case if safe == case and len(case) <= 120 else f"{safe[:96]}-{_digest(case.encode())[:12]}"


def _record_path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}+checksums.json")  # no case's folder has a plus in its name


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _fingerprint(row: Row) -> dict[str, str]:
    """Everything that determines a row's data, however its cells are spelled. Tolerances are not part of it."""

    def tensors(group: Sequence[Tensor | None], *names: str) -> list[Any]:
        return [x and [str(x.dtype) if name == "dtype" else getattr(x, name) for name in names] for x in group]

    def plain(value: Any) -> Any:
        return [*map(plain, value)] if cells.is_sequence(value) else value

    def ranges(group: Sequence[Tensor | None]) -> list[Any]:
        return [x and [int(n) if n % 1 == 0 else n for n in (x.low, x.high, *x.required)] for x in group]

    parts: dict[str, Any] = {
        "operator": row.operator,
        "golden_api": row.golden_api,
        "shapes": (row.layout, tensors(row.tensors, "shape")),
        "dtypes": tensors(row.tensors, "dtype"),
        "views": tensors(row.tensors, "storage", "strides", "offset"),
        "input_data_ranges": ranges(row.tensors),
        "scalars": (row.scalar_layout, tensors(row.scalars, "dtype"), ranges(row.scalars)),
        "attributes": sorted(row.attributes.items()),
        "outputs": (row.outs, row.changed, [(x.shape, str(x.dtype), x.is_absent) for x in row.outputs]),
    }
    if formats := [(n, x.format) for n, x in enumerate((*row.tensors, *row.outputs)) if x and x.format not in PLAIN]:
        parts["shapes"] = (parts["shapes"], formats)
    return {name: repr(plain(value)) for name, value in parts.items()}


def check(root: Path, cases: Iterable[str]) -> None:
    """Refuses to prepare these cases over data that `save` did not write, such as ops-test-kit's."""
    for folder in (root / folder_name(case) for case in cases):
        check_replaceable("--prepare", [_record_path(folder)], _RECORD)
        check_replaceable("--prepare", _data_files(folder), _saved_in(folder))


def discard(root: Path, case: str) -> None:
    """Removes what `save` wrote, unless other data is there. The checksums say what is ours, so they go last."""
    folder = root / folder_name(case)
    files, kind = _data_files(folder), _saved_in(folder)
    if not (is_replaceable(_record_path(folder), _RECORD) and all(is_replaceable(path, kind) for path in files)):
        return
    if folder.is_symlink():
        if files or not folder.exists():
            folder.unlink()
    elif folder.is_dir():
        for path in [*files, *(x for x in folder.iterdir() if is_litter(x) and not x.is_dir())]:
            path.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
    _record_path(folder).unlink(missing_ok=True)


def save(root: Path, row: Row, data: Data, seed: int, suffix: str) -> None:
    """Writes the checksums, and then the case's folder in one atomic step."""
    check(root, [row.name])
    discard(root, row.name)
    if (folder := root / folder_name(row.name)).exists():
        raise InputError(f"{folder} holds something other than prepared data; move it, or choose another folder")
    digests = {}
    with drafted_folder(folder) as draft:
        for name, content in _files(data, suffix):
            (draft / name).write_bytes(content)
            digests[name] = _digest(content)
        facts = data.reference, data.is_typed, data.warnings, data.read_only
        record = _Record(FORMAT_VERSION, _fingerprint(row), seed, *facts, digests)
        write_whole(_record_path(folder), json.dumps(asdict(record), indent=1) + "\n")


def _data_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _FILE.fullmatch(path.name))


def _saved_in(folder: Path) -> Kind:
    checksums = {}
    with suppress(OSError, ValueError):
        checksums = _READER.validate_json(_record_path(folder).read_bytes()).sha256
    return by_checksum("was not prepared by crosskern, or has been changed", folder, checksums.items())


def _files(data: Data, suffix: str) -> Iterator[tuple[str, bytes]]:
    for role, arrays in (("input", data.storages), ("scalar", data.scalars), ("golden", data.expected)):
        for n, x in enumerate(arrays):
            if x is None:
                yield f"{role}_{n}_none.{suffix}", b""
            elif suffix == "bin":
                shape = f"__shape_{'x'.join(map(str, x.shape)) or 'scalar'}" if role == "golden" else ""
                yield f"{role}_{n}_{x.dtype.name}{shape}.bin", x.tobytes()
            else:
                is_nameless = x.dtype.type.__module__ == "ml_dtypes"  # the .npy format cannot name it
                stored = np.array(x.view(f"V{x.itemsize}") if is_nameless else x, order="C")
                yield f"{role}_{n}_{x.dtype.name}.npy", encode_array(stored)


def load(roots: Sequence[Path], row: Row) -> Data:
    """Loads a row's data from the first root that has its folder, even if that folder is damaged."""
    folders = [root / folder_name(row.name) for root in roots]
    if not (folder := next(filter(os.path.lexists, folders), None)):
        raise InputError(f"there is no prepared data for {row.name!r} in {', '.join(map(str, roots))}; prepare it")
    try:
        files = {path.name: path for path in sorted(folder.iterdir()) if not is_litter(path)}
        if strays := [name for name, path in files.items() if not (_FILE.fullmatch(name) and path.is_file())]:
            raise InputError(f"{folder} holds {strays[0]!r}, which is no file of data; remove it")
        contents = {name: path.read_bytes() for name, path in files.items()}
        record = _checked_record(folder, row, contents)
        storages, scalars, expected = _arrays(row, contents)
    except (ValueError, OSError) as error:
        raise InputError(f"{folder} is damaged: {getattr(error, 'strerror', error)}; {_ADVICE}") from None
    if record:
        facts = f"{record.reference}, replayed", record.is_typed, record.warnings, record.read_only
        return Data(storages, scalars, expected, *facts)
    unchecked = "the data has no checksums, so changed values or a changed row could go unnoticed"
    return Data(storages, scalars, expected, "replayed", is_typed=False, warnings=(unchecked,))


def _checked_record(folder: Path, row: Row, contents: dict[str, bytes]) -> _Record | None:
    """Verifies the row and the files against the stored record. Data from ops-test-kit has none."""
    if not os.path.lexists(path := _record_path(folder)):
        return None
    try:
        stored = json.loads(path.read_bytes())
        check_version(stored["format_version"], FORMAT_VERSION, path)
        record = _READER.validate_python(stored)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged; {_ADVICE}") from None
    if changed := [name for name, value in _fingerprint(row).items() if record.row.get(name) != value]:
        raise InputError(f"the row has changed since {folder} was prepared, in its {changed[0]}; prepare it again")
    for name in sorted({*record.sha256, *contents}):
        if name not in contents or record.sha256.get(name) != _digest(contents[name]):
            raise ValueError(f"{name} {'does not have its checksum' if name in contents else 'is missing'}")
    return record


def _arrays(row: Row, contents: dict[str, bytes]) -> tuple[list[Any], list[Any], tuple[Any, ...]]:
    """Reads the .bin files, or the .npy files if there are none. A .pt file is a pickle, and is never opened."""
    suffix = ".bin" if any(name.endswith(".bin") for name in contents) else ".npy"
    roles: dict[str, dict[int, re.Match[str]]] = {"input": {}, "scalar": {}, "golden": {}}
    for match in filter(None, (_FILE.fullmatch(name) for name in contents if name.endswith(suffix))):
        if roles[match[1]].setdefault(int(match[2]), match) is not match:
            raise ValueError(f"it has two files for {match[1]} {match[2]}")
    if not any(match[3] != "none" for match in roles["golden"].values()):
        raise ValueError("it has no expected output in a .bin or .npy file")

    def read(role: str, tensors: Sequence[Tensor | None] | None) -> list[Any]:
        found = roles[role]
        count = len(found if tensors is None else tensors)
        if odd := sorted(found.keys() ^ set(range(count))):
            raise ValueError(f"{role} {odd[0]} {'is not in the row' if odd[0] in found else 'is missing'}")
        arrays = [_array(found[n], contents[found[n][0]], tensors[n] if tensors else None) for n in range(count)]
        for n, (x, tensor) in enumerate(zip(arrays, tensors or (), strict=False)):
            has = "none" if x is None else describe(x.dtype, x.shape)
            if has != (wanted := describe(tensor.dtype, tensor.storage) if tensor else "none"):
                raise ValueError(f"{found[n][0]} is {has}, but the row has {wanted}")
        return arrays

    # Later releases of ops-test-kit leave out the tensors that are only written.
    outs = set(row.positions(row.outs)) if len(roles["input"]) < len(row.tensors) else set()
    rest = iter(read("input", [x for n, x in enumerate(row.tensors) if n not in outs]))
    storages = [np.ones(x.storage, x.dtype) if x and n in outs else next(rest) for n, x in enumerate(row.tensors)]
    return storages, read("scalar", row.scalars), tuple(read("golden", None))


def _array(name: re.Match[str], content: bytes, tensor: Tensor | None) -> Array | None:
    if name[3] == "none":
        if content:
            raise ValueError(f"{name[0]} is not empty")
        return None
    dtype = cells.dtype(name[3])
    if name[5] == "npy":
        return _parse_npy(name[0], content, dtype, tensor)
    if not (tensor or name[4]):
        raise ValueError(f"{name[0]} has no shape in its name, or is not in the row")
    shape: Shape = tensor.storage if tensor else tuple(map(int, re.findall(r"\d+", name[4])))
    if len(content) != (size := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{name[0]} has {len(content)} bytes, and not the {size} of {describe(dtype, shape)}")
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _parse_npy(name: str, content: bytes, dtype: DType, tensor: Tensor | None) -> Array:
    try:
        array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # it raises many kinds on damaged bytes
        raise ValueError(f"{name} cannot be read ({error})") from None
    if array.dtype not in (dtype, np.dtype(f"V{dtype.itemsize}")):
        raise ValueError(f"{name} holds {array.dtype}")
    is_scalar = tensor and not tensor.storage and array.size == 1  # which ops-test-kit gives one axis
    return np.array(array.view(dtype).reshape(()) if is_scalar else array.view(dtype), order="C")
