"""Verifies a shared library that somebody else built. The suite's model is never opened."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from crosskern.arrays import TensorInfo
from crosskern.build.elf import SharedLibrary
from crosskern.errors import InputError, Stage
from crosskern.importers.model import Declared
from crosskern.ir.sizes import is_open
from crosskern.runners.base import Runner
from crosskern.runners.channel import Place, retried
from crosskern.runners.loader import build_loader, start_library
from crosskern.suites.rules import Tensors
from crosskern.suites.suite import SETTINGS, Case, Suite
from crosskern.verification.abilities import Abilities
from crosskern.verification.job import CodeJob, Dependencies
from crosskern.verification.results import Result
from crosskern.verification.trial import Trial

_DESTINATION = "../library"  # on another machine, from the suite's copy


@dataclass(frozen=True, eq=False)
class LibraryJob(CodeJob):
    library: SharedLibrary = field(kw_only=True)

    def open(self, suite: Suite) -> "_LibraryChecker":
        return _LibraryChecker(self, suite)

    def fitness(self, machine: Abilities) -> int:
        if self.target.is_portable and not self.board:  # which means the worker's own kind of processor
            return int(self.target.name in machine.installed and machine.machine in self.library.architecture.machines)
        return super().fitness(machine)

    @property
    def has_levels(self) -> bool:
        """Such a library picks by the processor, whatever target was named."""
        return super().has_levels or bool(self.library.built_for and self.library.built_for.levels)

    @property
    def identity(self) -> tuple[object, ...]:
        return *super().identity, self.library.path.name, self.library.prefix, tuple(self.options.outputs)

    def dependencies(self, suite: Suite) -> Dependencies:
        return Dependencies(self.library.path.parent, [self.library.path], _DESTINATION)

    def moved_to(self, folder: Path) -> "LibraryJob":
        path = folder / _DESTINATION / self.library.path.name
        return replace(self, folder=folder, library=replace(self.library, path=path))


class _LibraryChecker:
    """Its results name no toolchain, since this machine's compiler built only the loader."""

    def __init__(self, job: LibraryJob, suite: Suite) -> None:
        self._job = job
        self._trial: Trial | None = None
        self._stage: Stage = "run"
        try:
            job.place().check(job.target)
            self._stage = "build"
            self._loader = build_loader(job.target)
            self._stage = "run"
            runner = retried(partial(self.start, job.options.timeout, job.place()))
            runner.close()  # it has told its tensors
        except Exception as error:
            self._error = error
        else:
            self._trial = Trial(job, suite, _match(job, suite, runner))

    def start(self, timeout: float, place: Place) -> Runner:
        return start_library(self._loader.runner, self._job.library, self._job.target, timeout, place)

    def ordered(self, cases: Sequence[Case]) -> Sequence[Case]:
        return cases

    def check(self, case: Case) -> Result:
        if self._trial:
            return self._trial.check(self, case)
        return self._job.fault(case.path.name, self._stage, self._error)

    def stop(self) -> None:
        if self._trial:
            self._trial.stop()


def _match(job: LibraryJob, suite: Suite, runner: Runner) -> Tensors:
    """Pairs the library's tensors with the suite's. An output of the suite is left out only if the user says so."""
    inputs = _names(suite.settings.inputs, runner.inputs, suite.cases[0].count("input"))
    outputs = _names(suite.settings.outputs, runner.outputs, suite.cases[0].count("output"))
    taken = zip(inputs, runner.inputs, strict=False)  # a library is not trusted about its outputs
    shapes = ((name, own.dtype, tuple(str(n) if is_open(n) else n for n in own.shape)) for name, own in taken)
    declared = {name: Declared(dtype, shape) for name, dtype, shape in shapes if name not in outputs}
    tensors = Tensors(inputs, outputs, range(len(outputs)), partial(_spelling, outputs), declared=declared)
    tensors = returning(tensors, job.options.outputs, suite)

    def differs(role: str, own: Sequence[TensorInfo], names: Sequence[str], mend: str) -> InputError:
        return InputError(
            f"{job.library.path} has {len(own)} {role}(s) ({', '.join(map(str, own))}), "
            f"but is to be checked with {len(names)} ({', '.join(names)}); {mend}"
        )

    if len(inputs) != len(runner.inputs):
        raise differs("input", runner.inputs, inputs, "check that the suite is for this library")
    if len(tensors.returned) != len(runner.outputs):
        mend = (
            f"say which of them it returns, as with --output {outputs[0]}, and the others go unchecked"
            if len(outputs) > len(runner.outputs)
            else f"each needs its expected values, and its place in {SETTINGS} or --output if those are used"
        )
        raise differs("output", runner.outputs, [outputs[position] for position in tensors.returned], mend)
    return tensors


def returning(tensors: Tensors, keys: Sequence[str], suite: Suite) -> Tensors:
    """Applies --output."""
    return replace(tensors, returned=[_position(tensors, key, suite) for key in keys]) if keys else tensors


def tensors_of_files(suite: Suite) -> Tensors:
    """Describes a suite's tensors without its model, and without help from the code."""
    inputs = _names(suite.settings.inputs, (), suite.cases[0].count("input"))
    outputs = _names(suite.settings.outputs, (), suite.cases[0].count("output"))
    return Tensors(inputs, outputs, range(len(outputs)), partial(_spelling, outputs))


def _names(chosen: Sequence[str], own: Sequence[TensorInfo], files: int | None) -> Sequence[str]:
    """Names a case's arrays as suite.toml does, or else as the library does, or else by position."""
    if chosen:
        return chosen
    return [tensor.name for tensor in own] if files in (None, len(own)) else [str(n) for n in range(files or 0)]


def _spelling(names: Sequence[str], typed: str) -> str:
    """TensorFlow's `:0` may be left out on either side."""
    return next((name for name in (typed, f"{typed}:0", typed.removesuffix(":0")) if name in names), typed)


def _position(tensors: Tensors, key: str, suite: Suite) -> int:
    if (position := tensors.position(key)) is None:
        raise InputError(
            f"--output {key}: the outputs of {suite.folder} are {', '.join(tensors.outputs) or 'missing'}; "
            f"give one of those or its position, or list it under `outputs` in {SETTINGS}"
        )
    return position
