"""Verifies the runners of an export. It needs neither a compiler nor the model."""

import shutil
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crosskern.arrays import TensorInfo
from crosskern.boards.choice import BoardChoice
from crosskern.build.host import resolve_targets
from crosskern.compare.overrides import Overrides
from crosskern.errors import InputError
from crosskern.importers.model import Declared
from crosskern.ir.dtypes import Array
from crosskern.options.switches import NO_SWITCHES
from crosskern.runners.channel import Place, Program
from crosskern.runners.process import ProcessRunner
from crosskern.suites.export_manifest import Build, ExportedSuite, Manifest, Part, Settled, pins_file
from crosskern.suites.rules import Tensors
from crosskern.suites.suite import SETTINGS, Case, Suite
from crosskern.suites.tolerance_file import TOLERANCES
from crosskern.system.files import digest
from crosskern.system.scratch import Scratch
from crosskern.targets import Target
from crosskern.verification.checker import ShapedChecker
from crosskern.verification.job import Job
from crosskern.verification.pinning import Pin, read_pins
from crosskern.verification.results import Result


@dataclass(frozen=True)
class ExportJob(Job):
    target: Target
    record: ExportedSuite
    part: Part

    def settled(self, case: str) -> Result | None:
        if not (known := self.part.settled.get(case)):
            return None
        result = self.result(case, known.stage, known.exit_status, message=known.message, log=known.log)
        return replace(result, expectation="refusal" if known.is_refusal else "pass", toolchain=self.part.toolchain)


def export_jobs(
    name: str,
    folder: Path,
    manifest: Manifest,
    names: Sequence[str] | None,
    flags: Overrides,
    timeout: float,
    board: BoardChoice | None,
) -> Iterator[ExportJob]:
    """By default, and for `all`, on every target that it holds and that the board takes."""
    record = manifest.suites[folder.resolve().name]
    held = list(dict.fromkeys(part.target for part in record.parts))
    every = [target.name for target in resolve_targets(held) if not board or any(b.takes(target) for b in board.boards)]
    if board and not any(b.targets for b in board.boards) and len(held) > 1 and names in (None, ["all"]):
        every = [target.name for target in board.targets(["all"]) if target.name in held]
    wanted = [one for given in names or ["all"] for one in ((every or held) if given == "all" else [given])]
    flags, damage = manifest.tolerance.under(flags), _damage(folder, record)
    for target in (board.targets if board else resolve_targets)(wanted):
        lack = f"{folder} was exported for {', '.join(held)}; export it again with -t {target.name}"
        parts = [part for part in record.parts if part.target == target.name and not damage]
        for part in parts or [_refused(target, damage or lack)]:
            yield ExportJob(
                name, folder, target, flags, part.switches, timeout, board, record, part, variant=part.variant
            )


def _refused(target: Target, message: str) -> Part:
    return Part(target.name, "", NO_SWITCHES, "", (), {"": Settled("import", 2, message, "", False)})


def _damage(folder: Path, record: ExportedSuite) -> str:
    """What was lost on the way must not go unnoticed, nor a damaged file be taken for wrong code."""
    added = [path.name for path in folder.glob("*") if path.name.lower() in (SETTINGS, TOLERANCES)]
    for name in (*record.files, *added):
        with suppress(OSError):
            if digest(folder / name) == record.files.get(name):
                continue
        mend = "copy it again, or delete it and export again"
        return f"{folder / name} is missing or has changed since it was exported; {mend}"
    return ""


class _Runnable:
    def __init__(self, target: Target, folder: Path, build: Build) -> None:
        self._scratch = Scratch()  # an archive may have lost the right to run
        self._program = Program(target, shutil.copyfile(folder / build.runner, self._scratch.path / "runner"))
        self._program.executable.chmod(0o755)
        self.build, self.offload, self.sizes = build, build.offload, build.sizes
        self._tensors = [
            [TensorInfo(name, np.dtype(dtype), shape) for name, dtype, shape in tensors]
            for tensors in (build.inputs, build.outputs)
        ]

    def start(self, timeout: float, place: Place) -> ProcessRunner:
        return ProcessRunner(place.open(self._program, timeout), self._tensors[0], self._tensors[1])


def _takes(build: Build, inputs: Sequence[Array]) -> bool:
    return [shape for *_, shape in build.inputs] == [array.shape for array in inputs] and all(
        inputs[n].astype(build.inputs[n][1]).tobytes().hex() == value for n, value in build.bound.items()
    )


class ExportChecker(ShapedChecker[_Runnable]):
    def __init__(self, job: ExportJob, suite: Suite) -> None:
        record, self._export = job.record, job
        names = record.inputs, record.outputs, range(len(record.outputs))
        declared = {name: Declared(np.dtype(t) if t else None, shape) for name, (t, shape) in record.declared.items()}
        tensors = Tensors(*names, lambda key: record.aliases.get(key, key), record.steps, False, declared)
        super().__init__(job, suite, tensors)
        self.trial.toolchain = job.part.toolchain

    def check(self, case: Case) -> Result:
        return self._export.settled(case.path.name) or super().check(case)

    def pins(self, ready: _Runnable, case: Case, inputs: Sequence[Array]) -> list[Pin]:
        name = pins_file(ready.build, case.path.name)
        return read_pins(self._job.folder / name) if name in self._export.record.files else []

    def _key(self, inputs: Sequence[Array]) -> Hashable:
        return next((n for n, build in enumerate(self._export.part.builds) if _takes(build, inputs)), None)

    def _prepare(self, inputs: Sequence[Array]) -> _Runnable:
        for build in self._export.part.builds:
            if _takes(build, inputs):
                return _Runnable(self._export.target, self._job.folder, build)
        raise InputError(f"{self._job.folder} holds no runner for inputs of this case's shapes; export it again")
