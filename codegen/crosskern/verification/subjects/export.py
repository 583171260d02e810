"""Verifies the runners of an export. It needs neither a compiler nor the model."""

import shutil
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from crosskern.arrays import TensorInfo
from crosskern.build.host import native_among, resolve_targets
from crosskern.build.target_file import change_since
from crosskern.errors import InputError
from crosskern.importers.model import Declared
from crosskern.ir.dtypes import Array
from crosskern.runners.channel import Place, Program
from crosskern.runners.dims import extent_from
from crosskern.runners.process import ProcessRunner
from crosskern.suites.export_manifest import Build, ExportedSuite, Manifest, Part, Settled, pins_file
from crosskern.suites.fitting import fits
from crosskern.suites.rules import Tensors
from crosskern.suites.suite import SETTINGS, Case, Suite
from crosskern.suites.tolerance_file import TOLERANCES
from crosskern.system.files import digest
from crosskern.system.scratch import Scratch
from crosskern.targets import NAMED, Target
from crosskern.verification.abilities import Abilities
from crosskern.verification.checker import ShapedChecker
from crosskern.verification.expected_refusal import check_refusal
from crosskern.verification.job import CodeJob, Dependencies
from crosskern.verification.pinning import Pin, read_pins
from crosskern.verification.results import Result
from crosskern.verification.run_options import RunOptions


@dataclass(frozen=True, eq=False)
class ExportJob(CodeJob):
    record: ExportedSuite = field(kw_only=True)
    part: Part = field(kw_only=True)

    checks_generator = True

    def open(self, suite: Suite) -> "_ExportChecker":
        return _ExportChecker(self, suite)

    def fitness(self, machine: Abilities) -> int:
        """On a board it needs no compiler."""
        return int(bool(machine.reached(self.board, self.target.name))) if self.board else super().fitness(machine)

    def dependencies(self, suite: Suite) -> Dependencies:
        return Dependencies(self.folder, [self.folder / name for name in self.record.files])

    def run(self) -> list[Result]:
        return [settled] if (settled := self.settled("")) else super().run()

    def is_whole(self, suite: Suite) -> bool:
        return bool(self.settled("")) or super().is_whole(suite)

    def check_whole(self, suite: Suite) -> Result:
        return self.settled("") or self.skipped(suite, "") or check_refusal(self, suite)

    def settled(self, case: str) -> Result | None:
        """The result that the export holds for a case, if it needs no run. The empty name is the whole suite."""
        if not (known := self.part.settled.get(case)):
            return None
        result = self.result(case, known.stage, known.exit_status, message=known.message, log=known.log)
        return replace(result, expectation="refusal" if known.is_refusal else "pass", toolchain=self.part.toolchain)


def export_jobs(
    name: str, folder: Path, manifest: Manifest, names: Sequence[str] | None, options: RunOptions
) -> Iterator[ExportJob]:
    """By default, and for `all`, there is a job for each target that the export holds and the board takes."""
    board = options.board_choice
    record = manifest.suites[folder.resolve().name]
    held = list(dict.fromkeys(part.target for part in record.parts))
    resolve = partial(resolve_targets, own=options.own_targets)
    if unknown := [name for name in held if name not in (*NAMED, *options.own_targets)]:
        raise InputError(f"{folder} was exported for {unknown[0]}; give the --target-file that has it")
    every = [target.name for target in resolve(held) if not board or any(b.takes(target) for b in board.boards)]
    if board and not any(b.targets for b in board.boards) and len(held) > 1 and names in (None, ["all"]):
        own = board.targets(["all"])
        kinds = {target.architecture for target in own}
        every = [t.name for t in resolve(held) if t in own or (t.levels and t.architecture in kinds)]
    meanings = {"all": every or held}
    if "native" in (names or ()):  # the best that the export holds, which need not be the best that would run
        best = [t.name for t in board.targets(["all"]) if t.name in held] if board else [native_among(held).name]
        meanings["native"] = best[-1:] or ["native"]
    wanted = [one for given in names or ["all"] for one in meanings.get(given, [given])]
    tolerance, damage = manifest.tolerance.under(options.tolerance), _damage(folder, record)
    for target in board.targets(wanted, options.own_targets) if board else resolve(wanted):
        lack = f"{folder} was exported for {', '.join(held)}; export it again with -t {target.name}"
        parts = [part for part in record.parts if part.target == target.name and not damage]
        if parts and (change := change_since(parts[0].settings, target)):
            parts, lack = [], f"{folder} {change}; export it again"
        for part in parts or [_refused(target, damage or lack)]:
            given = replace(options, tolerance=tolerance, switches=part.given_switches)
            yield ExportJob(name, folder, target, given, variant=part.variant, record=record, part=part)


def _refused(target: Target, message: str) -> Part:
    return Part(target.name, "", (), "", (), {"": Settled("import", 2, message, "", False)})


def _damage(folder: Path, record: ExportedSuite) -> str:
    """Says which file is missing or changed, if any, so that damage is neither missed nor taken for wrong code."""
    added = [path.name for path in folder.glob("*") if path.name.lower() in (SETTINGS, TOLERANCES)]
    for name in (*record.files, *added):
        with suppress(OSError):
            if digest(folder / name) == record.files.get(name):
                continue
        mend = "copy it again, or delete it and export again"
        return f"{folder / name} is missing or has changed since it was exported; {mend}"
    return ""


def level_pins_file(build: Build, case: Case, level: str) -> str:
    """Each level of a runner stores the ties in places of its own. `level` is empty if it has only one."""
    return pins_file(replace(build, runner=f"{build.runner}-{level}") if level else build, case.path.name)


class _Runnable:
    def __init__(self, target: Target, folder: Path, build: Build) -> None:
        self._scratch = Scratch()  # an archive may have lost the right to run
        self._program = Program(target, shutil.copyfile(folder / build.runner, self._scratch.path / "runner"))
        self._program.executable.chmod(0o755)
        self.build, self.offload, self.sizes = build, build.offload, build.sizes
        dims: dict[str, int] = {}
        self._tensors = [
            [TensorInfo(name, np.dtype(t), tuple(extent_from(n, dims) for n in shape)) for name, t, shape in tensors]
            for tensors in (build.inputs, build.outputs)
        ]

    def start(self, timeout: float, place: Place) -> ProcessRunner:
        return ProcessRunner(place.open(self._program, timeout), self._tensors[0], self._tensors[1])


def _takes(build: Build, inputs: Sequence[Array]) -> bool:
    shapes = (shape for *_, shape in build.inputs)
    return all(fits(x.shape, shape) for x, shape in zip(inputs, shapes, strict=True)) and all(
        inputs[n].astype(build.inputs[n][1]).tobytes().hex() == value for n, value in build.bound.items()
    )


class _ExportChecker(ShapedChecker[_Runnable]):
    def __init__(self, job: ExportJob, suite: Suite) -> None:
        record, self._export = job.record, job
        names = record.inputs, record.outputs, range(len(record.outputs))
        declared = {name: Declared(np.dtype(t) if t else None, shape) for name, (t, shape) in record.declared.items()}
        tensors = Tensors(*names, lambda key: record.aliases.get(key, key), record.steps, False, declared)
        super().__init__(job, suite, replace(tensors, is_stateful=record.is_stateful))
        self.trial.toolchain = job.part.toolchain

    def check(self, case: Case) -> Result:
        return self._export.settled(case.path.name) or super().check(case)

    def pins(self, ready: _Runnable, case: Case, inputs: Sequence[Array], level: str) -> list[Pin]:
        name = level_pins_file(ready.build, case, level)
        return read_pins(self._job.folder / name) if name in self._export.record.files else []

    def _key(self, inputs: Sequence[Array]) -> Hashable:
        return next((n for n, build in enumerate(self._export.part.builds) if _takes(build, inputs)), None)

    def _prepare(self, inputs: Sequence[Array]) -> _Runnable:
        for build in self._export.part.builds:
            if _takes(build, inputs):
                return _Runnable(self._export.target, self._job.folder, build)
        raise InputError(f"{self._job.folder} holds no runner for inputs of this case's shapes; export it again")
