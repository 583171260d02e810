"""The tensors of chosen calls as files: .npy, and if asked also what `msprobe compare` reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from crosskern.pytorch.dispatch.operators import resolve
from crosskern.pytorch.dispatch.records import Call, Finding, Place, Tensor
from crosskern.pytorch.dispatch.reference import Outputs
from crosskern.pytorch.dispatch.tensors import as_array, as_reals, statistics, tensors

SIDES = ("npu", "cpu")  # the first is the device's, whichever that is
_TENSORS = "dump_tensor_data"
_END = b"\n}}\n"


@dataclass(frozen=True)
class Dumps:
    folder: Path
    which: Literal["all", "failures"] | frozenset[str]
    for_msprobe: bool

    def write(self, finding: Finding, call: Call, actual: Outputs, expected: Outputs) -> dict[str, str]:
        """Returns what `Listing` takes, by side."""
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
            (self.folder / side).mkdir(exist_ok=True)
            for key, tensor in (inputs | outputs).items():
                np.save(self.folder / side / f"{place.name}_{key}.npy", as_array(tensor))
        shared = [key for key, x in actual.items() if x is not None and expected.get(key) is not None]
        if not (self.for_msprobe and shared):
            return {}
        return {
            side: _entry(self.folder / side, place, list(inputs.values()), [outputs[key] for key in shared])
            for side, outputs in sides.items()
        }


def _entry(folder: Path, place: Place, inputs: list[Tensor], outputs: list[Tensor]) -> str:
    name = f"Module.aten.{place.operator}.forward.{place.number}"
    saved = {
        role: [_saved(folder / _TENSORS / f"{name}.{role}.{n}.pt", tensor) for n, tensor in enumerate(given)]
        for role, given in (("input", inputs), ("output", outputs))
    }
    entry = {"input_args": saved["input"], "input_kwargs": {}, "output": saved["output"]}
    return f"{json.dumps(name)}: {json.dumps(entry)}"


def _saved(path: Path, tensor: Tensor) -> dict[str, Any]:
    torch.save(tensor.clone(), path)  # a view would bring all of its storage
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
        (folder / _TENSORS).mkdir(parents=True)
        head = {"task": "tensor", "level": "L0", "framework": "pytorch", "dump_data_dir": str(folder / _TENSORS)}
        self._path, self._separator = folder / "dump.json", "\n"
        self._path.write_bytes(json.dumps(head | {"data": {}}).removesuffix("}}").encode() + _END)

    def add(self, entry: str) -> None:
        with self._path.open("r+b") as file:
            file.seek(-len(_END), 2)
            file.write((self._separator + entry).encode() + _END)
        self._separator = ",\n"
