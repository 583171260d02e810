"""Arm's reference model for TOSA. It is a program, which reads and writes .npy files."""

import json
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
from tosa_tools.conformance.model_files import TosaFileType, find_tosa_file

from crosskern.arrays import encode_array, read_array
from crosskern.errors import EnvironmentFailure, GeneratedCodeError, InputError
from crosskern.importers import read_model
from crosskern.ir.dtypes import Array
from crosskern.runtimes.base import Runtime, RuntimeRequest
from crosskern.system.files import write_whole
from crosskern.system.scratch import Scratch

# By exit status.
_REFUSALS = {1: "TOSA does not define the result for these inputs", 2: "it finds the graph or its inputs invalid"}


class TosaReference(Runtime):
    """The program runs in this process's group, so the time limit on a run ends it too."""

    def __init__(self, request: RuntimeRequest) -> None:
        super().__init__(request)
        self.title = f"TOSA reference model {metadata.version('tosa-tools')}"
        self._program = find_tosa_file(TosaFileType.REF_MODEL, None, False)
        if not self._program.is_file():
            raise EnvironmentFailure(f"{self._program} is missing; reinstall tosa-tools")
        model = read_model(request.model)
        if {x.name for x in request.inputs} != set(model.inputs) or not set(request.outputs) <= set(model.outputs):
            raise InputError("it needs the model's own inputs, all of them, and gives only the model's own outputs")
        self._variables = list(model.states.values())
        self._state: list[Array] = []  # empty until a run has left one

    def run(self, *arrays: Array) -> list[Array]:
        outputs = list(dict.fromkeys(self.request.outputs))
        names = {"ifm": [x.name for x in self.request.inputs], "ofm": outputs, "variable": self._variables}
        files = {role: [f"{role}{n}.npy" for n in range(len(listed))] for role, listed in names.items()}
        description = {f"{role}_name": names[role] for role in names} | {f"{role}_file": files[role] for role in files}
        with Scratch() as folder:
            (folder / "model.tosa").symlink_to(self.request.model.resolve())
            (folder / "desc.json").write_text(json.dumps({"tosa_file": "model.tosa", **description}))
            for name, array in zip((*files["ifm"], *files["variable"]), (*arrays, *self._state), strict=False):
                write_whole(folder / name, encode_array(array))
            self._evaluate(folder)
            self._state = [np.array(read_array(folder / name)) for name in files["variable"]]
            return [np.array(read_array(folder / files["ofm"][outputs.index(name)])) for name in self.request.outputs]

    def _evaluate(self, folder: Path) -> None:
        resumes = f"--initialize_variable_tensor_from_numpy={int(bool(self._state))}"
        command = [self._program, "--test_desc", folder / "desc.json", "--tosa_level", "NONE", resumes]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        log = (done.stdout + done.stderr).decode(errors="replace")
        if done.returncode in _REFUSALS:
            raise InputError(f"tosa-ref cannot run {self.request.model}: {_REFUSALS[done.returncode]}", log)
        if done.returncode:
            raise GeneratedCodeError(f"tosa-ref ended with status {done.returncode}", log)
