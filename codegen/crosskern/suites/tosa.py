"""Reads a TOSA test's folder as a suite with one case. Its desc.json names the model and the arrays."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ConfigDict

from crosskern.arrays import read_array
from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.suites.settings import Mark, Refusal, Settings
from crosskern.system.validation import Table, parse

DESCRIPTION = "desc.json"
# Arm's runner marks each result with the module that made it. Any other's would prove nothing.
_REFERENCE = "tosa_tools.runner.tosa_refmodel_sut_run"


class _Description(Table):
    model_config = ConfigDict(extra="ignore")

    tosa_file: str
    ifm_name: list[str]
    ifm_file: list[str]
    ofm_name: list[str]
    ofm_file: list[str]
    expected_result_file: list[str] | None = None
    expected_failure: bool = False


def is_test(folder: Path) -> bool:
    """Whether the folder is meant as a TOSA test, valid or not."""
    path = folder / DESCRIPTION
    try:
        return b'"tosa_file"' in path.read_bytes() or any(folder.glob("[!.]*.[Tt][Oo][Ss][Aa]"))
    except OSError:
        return False


@dataclass(frozen=True)
class TosaCase:
    path: Path

    @cached_property
    def _test(self) -> _Description:
        try:
            values = json.loads(self.path.read_bytes())
        except (OSError, RecursionError, ValueError) as error:
            raise InputError(f"cannot read {self.path} as JSON ({error}); generate the test again") from None
        test = parse(_Description, values, self.path)
        for names, files in (test.ifm_name, test.ifm_file), (test.ofm_name, test.expected_result_file or test.ofm_file):
            if len(names) != len(files):
                raise InputError(f"{self.path} has the files {files} for the tensors {names}; give each tensor one")
        return test

    @property
    def model(self) -> Path:
        path = self.path.parent / self._test.tosa_file
        if path.suffix.lower() == ".json" and not (path := path.with_suffix(".tosa")).exists():
            raise InputError(f"{self.path} has its graph as JSON; convert it with: {self._command} --binary")
        return path

    def settings(self, own: Settings) -> Settings:
        """Merges desc.json into the settings of a suite.toml beside it."""
        changes: dict[str, object] = {"outputs": own.outputs or self._test.ofm_name}
        if self._test.expected_failure:
            changes["expected_refusal"] = Refusal(invalid=True)
            changes["skip"] = {"tosa-ref": Mark(reason="a negative test checks only the generator")} | own.skip
        changed: Settings = own.model_copy(update=changes)
        return changed

    def check(self, prefix: str) -> None:
        """A test keeps no digests of its files."""

    def count(self, role: str) -> int:
        return len(self._arrays(role))

    def read(self, role: str, names: Sequence[str], are_chosen: bool) -> list[Array]:
        files = self._arrays(role)
        if not set(names) & set(files) and len(names) == len(files):  # a prebuilt library has names of its own
            files = dict(zip(names, files.values(), strict=True))
        for name in names:
            if name not in files:
                raise InputError(f"{self.path} has no file for the {role} {name!r}, only for {list(files)}")
            if not files[name].exists():
                raise InputError(f"{files[name]} does not exist yet; have Arm's tools make it with: {self._command}")
        return [read_array(files[name]) for name in names]

    @property
    def files(self) -> list[Path]:
        """The files to copy with the case, apart from the model."""
        arrays = [path for role in ("input", "output") for path in self._arrays(role).values() if path.exists()]
        if outside := [path for path in (self.model, *arrays) if path.parent != self.path.parent]:
            raise InputError(f"{outside[0]} does not lie beside {DESCRIPTION}, so it cannot travel; move it there")
        return [self.path, *arrays]

    def _arrays(self, role: str) -> dict[str, Path]:
        test, folder = self._test, self.path.parent
        if role == "input":
            return {name: folder / file for name, file in zip(test.ifm_name, test.ifm_file, strict=True)}
        paths = [folder / file for file in test.expected_result_file or test.ofm_file]
        marked = [path.parent / f"{path.stem}.{_REFERENCE}{path.suffix}" for path in paths]
        return dict(zip(test.ofm_name, marked if all(map(Path.exists, marked)) else paths, strict=True))

    @property
    def _command(self) -> str:
        return shlex.join(["tosa_verif_run_tests", "-t", str(self.path.parent)])
