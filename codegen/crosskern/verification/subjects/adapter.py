"""Verifies another generator's code, which the user's adapter calls."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from crosskern.arrays import TensorInfo
from crosskern.build.adapter import Adapter
from crosskern.build.sizes import Sizes
from crosskern.errors import CrosskernError, InputError, Stage
from crosskern.importers.model import Declared
from crosskern.ir.dtypes import FLOAT32, FLOAT64, Array, describe
from crosskern.network import generated_targets
from crosskern.network.adapted import Adapted, build_adapter
from crosskern.runners.adapter import AdapterRunner
from crosskern.runners.channel import Place
from crosskern.suites.fitting import Fitted, fits
from crosskern.suites.model import tensors_of
from crosskern.suites.rules import Tensors
from crosskern.suites.suite import Case, Suite, sequence_of
from crosskern.system.files import digest
from crosskern.targets import Target
from crosskern.verification.budget import Spending
from crosskern.verification.job import CodeJob, Dependencies
from crosskern.verification.results import Result
from crosskern.verification.run_options import RunOptions
from crosskern.verification.subjects.library import returning, tensors_of_files
from crosskern.verification.trial import Arrays, Trial, toolchain

_DESTINATION = "../adapter"  # on another machine, from the suite's copy
_UNKNOWN = Declared(None, None)
_UNMEASURED = "the code's heap and stack are measured only on the emulated Cortex-M boards"
_LEAK = (
    "the case passes as the first of a new program, so the code keeps something from one run to the next; "
    "if that is a state, clear all of it in crosskern_reset"
)


def adapter_targets(adapter: Adapter, names: Sequence[str], options: RunOptions) -> list[Target]:
    """Resolves target names. `all` is every one that the libraries suit."""
    board, own = options.board_choice, options.own_targets
    every = generated_targets(["all"], board, own=own) if "all" in names else []
    suitable = [target.name for target in every if adapter.suits(target)] or [adapter.target_name]
    chosen = generated_targets([x for name in names for x in (suitable if name == "all" else [name])], board, own=own)
    for target in chosen:
        if objection := adapter.objection(target):
            raise InputError(objection)
        if target.levels:
            raise InputError(f"{target.name} is for generated code; choose -t {target.levels[0].name}")
    return chosen


@dataclass(frozen=True, eq=False)
class AdapterJob(CodeJob):
    adapter: Adapter = field(kw_only=True)

    def open(self, suite: Suite) -> "_AdapterChecker":
        return _AdapterChecker(self, suite)

    @property
    def identity(self) -> tuple[object, ...]:
        """The libraries go by their names, since each shard may have built its own."""
        adapter, names = self.adapter, [path.name for path in self.adapter.libraries]
        return *super().identity, digest(adapter.root / adapter.source), names, adapter.flags, [*self.options.outputs]

    def dependencies(self, suite: Suite) -> Dependencies:
        own = Dependencies(self.adapter.root, self.adapter.paths, _DESTINATION)
        with suppress(InputError):  # a suite needs no model
            return replace(super().dependencies(suite), others=[own])
        return own

    def moved_to(self, folder: Path) -> "AdapterJob":
        return replace(self, folder=folder, adapter=replace(self.adapter, root=folder / _DESTINATION))


@dataclass(eq=False)
class _Subject:
    built: Adapted
    has_state: bool
    runner: AdapterRunner | None = None  # the last that was started
    checked: int = 0  # cases, by that runner

    def start(self, timeout: float, place: Place) -> AdapterRunner:
        self.runner, self.checked = self.built.start(timeout, place, self.has_state), 0
        return self.runner


class _AdapterChecker:
    """Cases whose tensors have the same types and shapes share a build."""

    def __init__(self, job: AdapterJob, suite: Suite) -> None:
        self._job = job
        self._tensors = returning(_tensors(job, suite), job.options.outputs, suite)
        self._has_state = bool(self._tensors.is_stateful) or any(map(sequence_of, suite.cases))
        self._trial = Trial(job, suite, self._tensors)
        self._trial.toolchain = toolchain(job.target)
        self._subjects: dict[object, _Subject | tuple[Stage, Exception]] = {}

    def ordered(self, cases: Sequence[Case]) -> Sequence[Case]:
        return cases

    def check(self, case: Case) -> Result:
        try:
            key = self._described(arrays := self._trial.read(case))
        except Exception as error:
            return self._trial.fault(case, "import", error)
        if key not in self._subjects:
            self.stop()  # nobody should wait for a board while this builds
            self._subjects[key] = self._build(*key)
        if isinstance(subject := self._subjects[key], tuple):
            return self._trial.fault(case, *subject)
        result = self._attempt(subject, case, arrays)
        if sequence_of(case):  # the trial itself has run its first steps again
            return result
        if result.passed and subject.checked == 1:
            # The case may be the only one, and code that is right only once must not pass.
            again = self._attempt(subject, case, arrays)
            result = replace(again, seconds=result.seconds + again.seconds)
        if subject.checked > 1 and any(not output.passed for output in result.outputs):
            self.stop()
            if (fresh := self._attempt(subject, case, arrays)).outputs and all(x.passed for x in fresh.outputs):
                return replace(result, message=_LEAK)
        return result

    def stop(self) -> None:
        self._trial.stop()

    def _described(self, arrays: Arrays) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
        tensors, (inputs, expected) = self._tensors, arrays
        taken = zip(tensors.inputs, inputs.arrays, strict=True)
        returned = ((tensors.outputs[position], expected[position]) for position in tensors.returned)
        return (
            tuple(_input(name, array, tensors.declared.get(name, _UNKNOWN)) for name, array in taken),
            tuple(_output(name, array, tensors.declared.get(name, _UNKNOWN), inputs) for name, array in returned),
        )

    def _build(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> _Subject | tuple[Stage, Exception]:
        job = self._job
        stage: Stage = "run"
        try:
            job.place().check(job.target)
            stage = "build"
            return _Subject(build_adapter(job.adapter, inputs, outputs, job.target), self._has_state)
        except Exception as error:
            return stage, error

    def _attempt(self, subject: _Subject, case: Case, arrays: Arrays) -> Result:
        result = self._trial.check(subject, case, arrays, subject.built.sizes)
        subject.checked += 1
        if not (result.outputs and result.sizes and subject.runner):
            return result
        try:
            report = subject.runner.report()
        except CrosskernError as error:
            self.stop()
            return self._trial.fault(case, "run", error)
        stack = report.stack if report.is_measured else None
        sizes = replace(result.sizes, arena=result.sizes.arena + report.heap, stack=stack)
        budget = tuple(_ram_spent(x.limit, sizes) if x.name == "max_arena" else x for x in result.budget)
        status = result.exit_status or int(any(spent.is_over for spent in budget))
        return replace(result, sizes=sizes, budget=budget, exit_status=status)


def _ram_spent(limit: float, sizes: Sizes) -> Spending:
    """Other people's code may keep its tensors in variables, on the heap or on the stack, so all three count."""
    if sizes.stack is None and sizes.arena <= limit:
        return Spending("max_arena", limit, None, _UNMEASURED)
    return Spending("max_arena", limit, sizes.arena + (sizes.stack or 0))


def _tensors(job: AdapterJob, suite: Suite) -> Tensors:
    """The model gives their names, and says which are quantised. One that crosskern cannot read is done without."""
    with suppress(InputError):
        return tensors_of(job.options.select(suite))
    if not (tensors := tensors_of_files(suite)).outputs:
        raise InputError(f"{suite.folder} has no expected outputs, so there is nothing to check")
    return tensors


def _input(name: str, array: Array, declared: Declared) -> TensorInfo:
    """The adapter would read the bytes of any other array as if they were the model's."""
    dtype = array.dtype if declared.dtype is None else declared.dtype
    shape = array.shape if declared.shape is None else declared.shape
    if dtype != array.dtype or not fits(array.shape, shape):
        stated = f"{dtype}[{', '.join(map(str, shape))}]"
        raise InputError(f"the input {name!r} is {stated}, but the case has {describe(array.dtype, array.shape)}")
    return TensorInfo(name, array.dtype, array.shape)


def _output(name: str, expected: Array, declared: Declared, inputs: Fitted) -> TensorInfo:
    """Its buffer is as the model declares it, even if the expected values were saved as doubles or without a batch."""
    is_batched = declared.shape is not None and fits((1, *expected.shape), declared.shape)
    shape = (1, *expected.shape) if is_batched else expected.shape
    dtype = FLOAT32 if expected.dtype == FLOAT64 and inputs.were_float64 else expected.dtype
    return TensorInfo(name, dtype if declared.dtype is None else declared.dtype, shape)
