"""Picks the reader for a model file, and says what the file really is when that reader fails."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from crosskern.errors import InputError
from crosskern.importers.custom import offering
from crosskern.importers.external import model_file
from crosskern.importers.limits import TOO_DEEP, counting_layers
from crosskern.importers.model import Model
from crosskern.plugins import Plugin
from crosskern.system.files import LFS_POINTER

# By suffix: the format's name, and the module with its `read`, which is imported only when needed.
_FORMATS = {
    ".onnx": ("an ONNX model", "crosskern.importers.onnx"),
    ".pb": ("a TensorFlow GraphDef or SavedModel", "crosskern.importers.tensorflow"),
    ".tflite": ("a TFLite model", "crosskern.importers.tflite"),
    ".h5": ("a Keras model in HDF5", "crosskern.importers.keras"),
    ".keras": ("a Keras archive", "crosskern.importers.keras"),
    ".tosa": ("a TOSA graph", "crosskern.importers.tosa"),
    ".pt2": ("a PyTorch export", "crosskern.importers.torch"),
}
# The formats in general containers, with their leading bytes. Only the suffix tells what is inside.
_CONTAINERS = {".h5": b"\x89HDF", ".keras": b"PK\x03\x04", ".pt2": b"PK\x03\x04"}

# By leading bytes.
_SIGNATURES = {
    LFS_POINTER: "a Git LFS pointer, not the model itself; fetch it with `git lfs pull`",
    b"<": "a web page, not a model; download the raw file",
    b"PK\x03\x04": (
        "a zip archive; unpack it, or if it is a Keras model, rename it to end in .keras. "
        "A PyTorch model must be saved with torch.export.save, and end in .pt2"
    ),
    b"\x1f\x8b": "a gzip archive; unpack it",
    b"\x89HDF": "an HDF5 file; if it is a Keras model, rename it to end in .h5",
    b"\x93NUMPY": "a NumPy array, not a model",
    b"node {": "a GraphDef in text form; save it in binary form",
}


def read_model(path: Path, plugin: Plugin | None = None) -> Model:
    """Reads a model, whose layers may be custom operators: the plug-in's, or installed ones."""
    path = model_file(path)
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        reason = "it is a folder, and no SavedModel; name the model's file" if path.is_dir() else error.strerror
        raise InputError(f"cannot read the model {path}: {reason}") from None
    if not head:
        raise InputError(f"{path} is empty; copy or download it again")
    suffix = path.suffix.lower()
    for signature, what in _SIGNATURES.items():
        if _CONTAINERS.get(suffix) == signature:
            continue
        if head.startswith(signature) and not head.startswith(b"TFL3", 4):  # TFLite starts with an arbitrary offset
            raise InputError(f"{path} is {what}")
    with offering(plugin):
        if suffix in _FORMATS and (model := _read(suffix, path)):
            return replace(model, plugin=plugin) if plugin and plugin.has_operators else model
    for other, (name, _) in _FORMATS.items():
        if other not in (suffix, *_CONTAINERS) and _read(other, path):
            raise InputError(f"{path} is {name}; rename it to end in {other}")
    if suffix in _FORMATS:
        raise InputError(f"{path} is truncated, damaged or not {_FORMATS[suffix][0]}; copy or export it again")
    raise InputError(f"{path} is not a model in a known format ({', '.join(_FORMATS)})")


def _read(suffix: str, path: Path) -> Model | None:
    """Returns None if the file is not in that format. A reader's errors leave the path out, and get it here."""
    read: Callable[[Path], Model | None] = importlib.import_module(_FORMATS[suffix][1]).read
    try:
        with counting_layers():
            return read(path)
    except InputError as error:
        error.args = (f"{path}: {error}",)  # in place, which keeps its class and its cause
        raise
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # Readers take a valid file for granted, so this is how an invalid one shows.
        raise InputError(f"{path} is damaged ({error!r}); copy or export it again") from error
