"""Chooses and names the files in which a case keeps each layer's values."""

import json
import re
from collections.abc import Callable, Sequence

from crosskern.errors import GeneratedCodeError, InputError
from crosskern.importers import Selection

NAMES = "layers/names.json"
_LONGEST = 200  # characters of a tensor's name, in a file's


def layer_tensors(selection: Selection) -> list[str]:
    """Lists the tensors that depend on the inputs and are used, in the model's order."""
    model = selection.model
    used = {
        *selection.outputs,
        *selection.updates.values(),
        *(name for layer in selection.layers for name in layer.inputs),
    }
    varying = {*selection.inputs, *selection.state, *model.states}
    for layer in selection.layers:
        if varying.intersection(layer.inputs):
            varying.update(filter(None, layer.outputs))
    wanted = (used & varying).difference(selection.inputs, selection.state, model.states)
    names = dict.fromkeys(name for layer in model.layers for name in layer.outputs if name in wanted)
    return [name for name in names if not model.positions or name in model.positions]


def obtainable(names: Sequence[str], fetch: Callable[[Sequence[str]], object]) -> list[str]:
    """Finds by bisection the tensors that the runtime returns: not strings, sequences or branches not taken."""
    try:
        if names:
            fetch(names)
    except (InputError, GeneratedCodeError):
        half = len(names) // 2
        return obtainable(names[:half], fetch) + obtainable(names[half:], fetch) if half else []
    return list(names)


def file_names(tensors: Sequence[str]) -> dict[str, str]:
    """Maps a file name for each tensor to the tensor's name."""
    width = max(3, len(str(len(tensors) - 1)))
    return {f"{n:0{width}}_{file_stem(name)}.npy": name for n, name in enumerate(tensors)}


def file_stem(tensor: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", tensor)[:_LONGEST]


def encode_names(names: dict[str, str]) -> bytes:
    return f"{json.dumps(names, indent=1)}\n".encode()
