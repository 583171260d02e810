"""Dumps the tensors of chosen calls as .npy files, and optionally in the form that `msprobe compare` reads."""

import io
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from crosskern.arrays import encode_array
from crosskern.pytorch.dispatch.operators import resolve
from crosskern.pytorch.dispatch.records import Call, Finding, Place, Tensor
from crosskern.pytorch.dispatch.reference import Outputs
from crosskern.pytorch.dispatch.tensors import as_array, as_reals, statistics, tensors
from crosskern.system.files import remove_drafts, write_whole

SIDES = ("npu", "cpu")  # the first is the device's, whichever that is
_TENSORS = "dump_tensor_data"
_LISTING = "dump.json"
_END = b"\n}}\n"
_DUMP = re.compile(
    r"(npu\.)?\w+_\d+_(input(\.\d+)+|output(\.\w+)?(\.\d+)*)\.npy|"
    r"Module\.aten\.(npu\.)?\w+\.forward\.\d+\.(in|out)put\.\d+\.pt"
)


@dataclass(frozen=True)
class Dumps:
    folder: Path
    which: Literal["all", "failures"] | frozenset[str]
    for_msprobe: bool

    def write(self, finding: Finding, call: Call, actual: Outputs, expected: Outputs) -> dict[str, str]:
        """Dumps a call if it is chosen. Returns each side's entry for its `Listing`."""
        place = finding.place
        if isinstance(self.which, frozenset):
            is_chosen = place.operator in self.which
        else:
            is_chosen = self.which == "all" or finding.verdict == "failed"
        if not is_chosen:
            return {}
        inputs = tensors({"input": [call.arguments.get(x.name) for x in resolve(call.overload)._schema.arguments]})
        sides = dict(zip(SIDES, (tensors(actual), tensors(expected)), strict=True))
        for side, outputs in sides.items():
            for key, tensor in (inputs | outputs).items():
                write_whole(self.folder / side / f"{place.name}_{key}.npy", encode_array(as_array(tensor)))
        shared = [key for key, x in actual.items() if x is not None and expected.get(key) is not None]
        if not (self.for_msprobe and shared):
            return {}
        return {
            side: _entry(self.folder / side, place, list(inputs.values()), [outputs[key] for key in shared])
            for side, outputs in sides.items()
        }


def remove_dumps(side: Path) -> None:
    """Removes the files that have the names of dumps from one side's folder. Any others stay."""
    for folder in (side / _TENSORS, side):
        remove_drafts(folder)
        for path in folder.glob("*"):
            if _DUMP.fullmatch(path.name) or path == side / _LISTING:
                path.unlink()
        with suppress(OSError):
            folder.rmdir()


def _entry(folder: Path, place: Place, inputs: list[Tensor], outputs: list[Tensor]) -> str:
    name = f"Module.aten.{place.operator}.forward.{place.number}"
    saved = {
        role: [_saved(folder / _TENSORS / f"{name}.{role}.{n}.pt", tensor) for n, tensor in enumerate(given)]
        for role, given in (("input", inputs), ("output", outputs))
    }
    entry = {"input_args": saved["input"], "input_kwargs": {}, "output": saved["output"]}
    return f"{json.dumps(name)}: {json.dumps(entry)}"


def _saved(path: Path, tensor: Tensor) -> dict[str, Any]:
    torch.save(tensor.clone(), content := io.BytesIO())  # a view would bring all of its storage
    write_whole(path, content.getvalue())
    figures = statistics(tensor)
    return {
        "type": "torch.Tensor",
        "dtype": str(tensor.dtype),
        "shape": figures.shape,
        "Max": figures.max,
        "Min": figures.min,
        "Mean": figures.mean,
        "Norm": float(np.linalg.norm(as_reals(tensor).astype(np.float64).ravel())),
        "requires_grad": False,
        "data_name": path.name,
    }


class Listing:
    """One side's dump.json. It grows on disk, and is whole after each entry."""

    def __init__(self, folder: Path) -> None:
        (folder / _TENSORS).mkdir(parents=True, exist_ok=True)
        head = {"task": "tensor", "level": "L0", "framework": "pytorch", "dump_data_dir": str(folder / _TENSORS)}
        self._path, self._separator = folder / _LISTING, "\n"
        write_whole(self._path, json.dumps(head | {"data": {}}).removesuffix("}}").encode() + _END)

    def add(self, entry: str) -> None:
        end = self._path.stat().st_size - len(_END)
        try:
            self._end_with(end, (self._separator + entry).encode() + _END)
        except OSError:  # the disk is full, but the old end fits where it was
            self._end_with(end, _END)
            raise
        self._separator = ",\n"

    def _end_with(self, position: int, data: bytes) -> None:
        with self._path.open("r+b") as file:
            file.seek(position)
            file.write(data)
            file.truncate()
